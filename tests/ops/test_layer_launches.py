"""What the ops of a dense layer ask of a launcher, on the CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_ops
from cutlass_ops.kernels.gemm.epilogue.bias import Bias
from cutlass_ops.ops.dual_mm import DualMm
from tests import layer
from tests.helpers import BF16, E4M3, FP16, case_name, restride
from tests.kernels.dry_run import launches_on

M, N, K = 5, 136, 144
KINDS = [{}, *(dict(a=E4M3, scales=scales) for scales in ("tensor", "matrix", "row", "block"))]


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


def dual_launches(inputs, **where):
    """Checks the result, which the reference computes from the requests, and returns the shape of each one's output."""
    out = layer.check_dual(inputs, **where)
    requests = list(DualMm(**inputs).requests(out))
    for request in requests:
        *groups, m, n = request.out.shape
        k, operands = request.a.shape[-1], [request.a, *(weight.data for weight in request.weights)]
        assert len(groups) <= 1 and (request.out.stride(-1) == 1 or n == 1)
        assert [x.shape for x in operands] == [(*groups, m, k), (*groups, k, n), (*groups, k, n)]
        assert list(map(memory, operands)) == [memory(inputs[name]) for name in ("a", "b0", "b1")]
        assert request.fast_accum == inputs.get("fast_accum", False)
    return [tuple(request.out.shape) for request in requests]


@pytest.mark.parametrize(
    "m, batches, launches",
    [
        (M, ((), (), ()), [(M, N)]),
        (M, ((1,), (1, 1), ()), [(M, N)]),
        (M, ((2, 3), (), (1,)), [(6 * M, N)]),
        (1, ((2, 3), (), ()), [(6, N)]),
        (1, ((3,), (3,), ()), [(3, 1, N)]),
        (M, ((), (3,), ()), [(3, M, N)]),
        (M, ((2, 3), (2, 3), ()), [(6, M, N)]),
        (M, ((2, 3), (2, 1), (2, 1)), [(2, 3 * M, N)]),
        (M, ((2, 3), (3,), (3,)), [(3, M, N)] * 2),
        (M, ((4, 1), (3,), ()), [(4, M, N)] * 3),
        (M, ((0,), (), ()), []),
    ],
    ids=case_name,
)
@pytest.mark.parametrize("kind", [{}, dict(a=E4M3), dict(a=E4M3, scales="block")], ids=case_name)
def test_dual_mm_takes_the_fewest_dimensions_and_launches(kind, m, batches, launches):
    assert dual_launches(layer.dual_inputs(m, N, K, "cpu", batches=batches, **kind)) == launches


def test_dual_mm_keeps_a_batch_that_no_view_can_fold():
    inputs = layer.dual_inputs(M, N, K, "cpu", a=E4M3, batches=((3,), (), ()), fast_accum=True)
    assert dual_launches(inputs | dict(a=restride(inputs["a"], (K, 3 * K, 1)))) == [(3, M, N)]
    assert dual_launches(inputs | dict(scale_a=inputs["scale_a"][0])) == [(3, M, N)]
    assert dual_launches(inputs | dict(bias0=inputs["bias0"] * torch.rand(3, 1, 1))) == [(3, M, N)]
    assert dual_launches(inputs | dict(b0=inputs["b0"].expand(3, K, N), scale_a=torch.ones(1, 1, 1, 1))) == [(3 * M, N)]


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_dual_mm_with_any_broadcast(data):
    def one_of(*options):
        return data.draw(st.sampled_from(options))

    full = data.draw(st.lists(st.integers(2, 3), max_size=3))
    batches = [tuple(one_of(size, 1) for size in full[one_of(0, 0, 1, 3) :]) for _ in range(3)]
    inputs = layer.dual_inputs(
        one_of(1, M), N, one_of(16, K), "cpu", batches=batches, widths=(one_of(N, 1), one_of(N, 1)),
        layout="-".join(one_of("row", "column") for _ in range(3)), biases=(one_of(BF16, None), one_of(BF16, FP16)),
        **one_of(*KINDS),
    )  # fmt: skip
    assert dual_launches(one_of(dict, *layer.VIEWS)(inputs), out_padding=one_of(0, 3), out_offset=one_of(0, 1))


@pytest.mark.parametrize("view", [dict, *layer.VIEWS])
def test_merged_mm_takes_four_weights_a_launch_and_one_dtype_of_bias(view):
    ns = (N, 8, 0, 16, 24, 32)
    inputs = view(layer.merged_inputs(M, ns, K, "cpu", a=E4M3, scales_b=("row", "tensor"), biases=(BF16, None, FP16)))

    with launches_on() as launches:
        out = cutlass_ops.merged_mm(**inputs)

    first, second = (launch.arguments[0] for launch in launches)
    assert (first.widths, second.widths) == ((N, 8, 16, 24), (32,))
    assert (first.out.address, second.out.address) == (out.data_ptr(), out[:, -32:].data_ptr())
    assert launches[0].spec.epilogue.terms[-1] == Bias(torch.float32)
    assert [bool(weight.operands[-1].address) for weight in first.weights] == [True, False, True, False]


@pytest.mark.parametrize("shape", [(K,), (M, K), (2, 3, K)], ids=case_name)
@pytest.mark.parametrize("view", [dict, layer.sliced])
def test_quantize_and_rms_norm_take_their_rows_as_a_matrix(view, shape):
    inputs = view(layer.rms_norm_inputs(shape, "cpu", eps=0.5))
    is_a_view = view is dict or len(shape) < 3

    with launches_on() as launches:
        cutlass_ops.rms_norm(**inputs)
        cutlass_ops.quantize(inputs["x"], granularity="block", norm_weight=inputs["weight"], eps=0.5)

    for _, arguments in launches:
        assert (arguments.m, arguments.k, arguments.eps) == (inputs["x"].numel() // K, K, 0.5)
        assert (arguments.x.address == inputs["x"].data_ptr()) == is_a_view
    assert len(launches) == 2
