"""What `run_into` hands to a launcher, on the CPU. The stand-ins insist on the launchers' own forms."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cutlass_ops.ops import dual_mm, merged_mm, mm, quantize, rms_norm
from tests import layer
from tests.helpers import BF16, E4M3, FP16, case_name, restride

M, N, K = 5, 136, 144
KINDS = [{}, *(dict(a=E4M3, scales=scales) for scales in ("tensor", "matrix", "row", "block"))]


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


def dual_launches(inputs, **where):
    """Checks the result, and returns the shape of each launch's output."""
    shapes = []

    def launch(out, a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1, activation, fast_accum, blockwise=False):
        *groups, m, n = out.shape
        k = a.shape[-1]
        assert len(groups) <= 1
        assert out.stride(-1) == 1
        assert (a.shape, b0.shape, b1.shape) == ((*groups, m, k), (*groups, k, n), (*groups, k, n))
        assert [memory(x) for x in (a, b0, b1)] == [memory(inputs[name]) for name in ("a", "b0", "b1")]
        assert len({bias.dtype for bias in (bias0, bias1) if bias is not None}) <= 1
        assert fast_accum == inputs.get("fast_accum", False)

        def matrix(vector, size, dim):
            assert vector is None or vector.shape == (*groups, size)
            return None if vector is None else vector.unsqueeze(dim)

        if blockwise:
            assert scale_a.shape == (*groups, m, -(-k // 128))
            assert scale_b0.shape == scale_b1.shape == (*groups, -(-k // 128), -(-n // 128))
            scales = scale_a, scale_b0, scale_b1
        else:
            scales = matrix(scale_a, m, -1), matrix(scale_b0, n, -2), matrix(scale_b1, n, -2)
        biases = matrix(bias0, n, -2), matrix(bias1, n, -2)
        out.copy_(dual_mm.reference(a, b0, b1, *scales, *biases, activation, out.dtype))
        shapes.append(tuple(out.shape))

    layer.check_dual(inputs, layer.launching(dual_mm.run_into, launch), **where)
    return shapes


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


def test_mm_has_a_bias_of_one_dimension():
    def launch(out, a, b, bias, activation, residual):
        assert bias.shape == (N,)
        out.copy_(mm.reference(a, b, bias, activation, residual))

    inputs = layer.mm_inputs(M, N, K, "cpu", bias=BF16, activation="relu", residual=BF16)
    for bias in (inputs["bias"], inputs["bias"][None]):
        layer.check_mm(inputs | dict(bias=bias), layer.launching(mm.run_into, launch))


@pytest.mark.parametrize("view", [dict, *layer.VIEWS])
@pytest.mark.parametrize(
    "options",
    [
        dict(biases=()),
        dict(a=E4M3, scales_b=("row", "tensor"), biases=(BF16, None, FP16)),
        dict(a=E4M3, scale_a="tensor", fast_accum=True),
    ],
    ids=case_name,
)
def test_merged_mm_has_whole_vectors_for_each_member(options, view):
    ns = (N, 3, 1, 0)
    inputs = view(layer.merged_inputs(M, ns, K, "cpu", **options))
    inputs["biases"] = [bias if bias is None else bias[None] for bias in inputs.get("biases", [])]

    def launch(out, a, bs, scale_a, scales_b, biases, fast_accum):
        assert bs is inputs["bs"]
        assert fast_accum == options.get("fast_accum", False)
        assert scale_a is None or scale_a.shape == (M,)
        for vectors in (scales_b, biases):
            assert all(vector is None or vector.shape == (n,) for vector, n in zip(vectors, ns, strict=True))
        assert len({bias.dtype for bias in biases if bias is not None}) <= 1
        out.copy_(merged_mm.reference(a, bs, scale_a, [] if scale_a is None else scales_b, biases))

    layer.check_merged(inputs, layer.launching(merged_mm.run_into, launch))


@pytest.mark.parametrize("shape", [(K,), (M, K), (2, 3, K), (2, 3, 0)], ids=case_name)
@pytest.mark.parametrize("view", [dict, layer.sliced])
def test_quantize_and_rms_norm_have_matrices(view, shape):
    def launch_quantize(q, scale, x, granularity, norm_weight, eps, zero_scale):
        assert q.ndim == scale.ndim == x.ndim == 2
        assert q.is_contiguous() and scale.is_contiguous()
        values, scales = quantize.reference(x, q.dtype, granularity, norm_weight, eps, zero_scale)
        assert scale.shape == (scales.shape or (1, 1))
        q.copy_(values), scale.copy_(scales)

    def launch_norm(out, x, weight, eps):
        assert out.ndim == x.ndim == 2
        out.copy_(rms_norm.reference(x, weight, eps))

    for options in (dict(granularity="tensor"), dict(granularity="block"), dict(norm_weight=BF16, eps=0.5)):
        inputs = view(layer.quantize_inputs(shape, "cpu", **options))
        layer.check_quantize(inputs, run=layer.launching(quantize.run_into, launch_quantize))
    inputs = view(layer.rms_norm_inputs(shape, "cpu", eps=0.5))
    layer.check_rms_norm(inputs, layer.launching(rms_norm.run_into, launch_norm))
