"""`mixed_mm` against float64."""

import pytest
import torch

import cutlass_ops
from cutlass_ops.ops.operator import OPERATORS
from tests.card import FAMILY
from tests.grouped import scratch_bytes
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    INT8,
    INT32,
    ROWS,
    assert_differs,
    assert_matches,
    assert_passes_opcheck,
    assert_refused,
    assert_replays_follow,
    blank,
    case_name,
    poison,
    restride,
    reversed_strides,
    same_bits,
)
from tests.mixed import (
    FORMATS,
    INT16,
    check_mixed,
    exact_weight,
    integer_range,
    mixed_inputs,
    mixed_oracle,
    op_arguments,
    public_arguments,
)

run_into = OPERATORS["mixed_mm"].run_into

N, K = 272, 384
few_and_many_rows = pytest.mark.parametrize("m", [7, 300], ids="m={}".format)
every_format = pytest.mark.parametrize("options", FORMATS, ids=case_name)
GROUPED_4, GROUPED_8, CHANNEL_4, CHANNEL_8 = FORMATS[1], FORMATS[9], FORMATS[3], FORMATS[7]
both_widths = pytest.mark.parametrize("options", [GROUPED_4, CHANNEL_8], ids=["4-bits", "8-bits"])


@few_and_many_rows
@every_format
def test_matches_float64(device, m, options):
    inputs = mixed_inputs(m, N, K, device, **options)
    out = cutlass_ops.mixed_mm(**public_arguments(inputs))
    assert out.is_contiguous()
    assert same_bits(out, check_mixed(inputs))


@both_widths
@pytest.mark.parametrize("m", ROWS, ids="m={}".format)
def test_any_number_of_rows(device, m, options):
    check_mixed(mixed_inputs(m, N, K, device, integers=True, **options))


@every_format
def test_the_identity_picks_out_every_weight(device, options):
    inputs = mixed_inputs(K, N, K, device, integers=True, **options)
    inputs["a"] = torch.eye(K, dtype=inputs["a"].dtype, device=device)
    out = check_mixed(inputs)
    if options.get("zeros") != FP32 and "bias" not in options:
        assert torch.equal(out.double(), exact_weight(inputs["q"], inputs["scales"], inputs.get("zeros")))


@few_and_many_rows
@every_format
def test_the_largest_activations_integers_and_zero_points(device, m, options):
    """Columns pair each end of the integers with each end of the zero points. The activations do not cancel."""
    inputs = mixed_inputs(m, N, K, device, integers=True, **options)
    low, high = integer_range(options["bits"], options.get("signed", True))
    inputs["q"][:, 0::2], inputs["q"][:, 1::2] = low, high
    if "zeros" in inputs:
        inputs["zeros"][:] = torch.tensor([low, low, high + 1, high + 1]).repeat(N // 4)
    inputs["a"].fill_(65504 if inputs["a"].dtype == FP16 else 2.0**100)[1::2] *= -1
    inputs["scales"].fill_(2.0 ** -(9 + options["bits"]))
    assert check_mixed(inputs).isfinite().all()


@few_and_many_rows
@pytest.mark.parametrize("options", [FORMATS[5], FORMATS[13]], ids=case_name)
def test_channel_scales_may_lie_outside_the_range_of_fp16(device, m, options):
    for activations, scales in ((2.0**-22, 2.0**24), (2.0**13, 2.0**-20)):
        inputs = mixed_inputs(m, N, K, device, integers=True, **options)
        check_mixed(inputs | dict(a=inputs["a"] * activations, scales=inputs["scales"] * scales))


@few_and_many_rows
@pytest.mark.parametrize(
    "options, n, k",
    [
        *((options, n, k) for options in (GROUPED_4, GROUPED_8) for n, k in [(1, 32), (250, 160), (N, 1376)]),
        *((options, n, k) for options in (CHANNEL_4, CHANNEL_8) for n, k in [(1, 1), (131, 77), (N, 1368), (N, 0)]),
        (GROUPED_4, 0, K),
    ],
    ids=case_name,
)
def test_any_size(device, m, options, n, k):
    check_mixed(mixed_inputs(m, n, k, device, **options))


@both_widths
@pytest.mark.parametrize("m", [0, 7], ids="m={}".format)
def test_a_long_sum_for_few_columns(device, m, options):
    check_mixed(mixed_inputs(m, 128, 8192, device, integers=True, **options))


@few_and_many_rows
@pytest.mark.parametrize("options", [GROUPED_4, CHANNEL_4, GROUPED_8], ids=case_name)
@pytest.mark.parametrize(
    "view",
    [
        restride,
        reversed_strides,
        lambda x: restride(x, offset=1),
        lambda x: restride(x, [2 * step for step in x.stride()]),
    ],
    ids=["dense", "transposed", "unaligned", "spread"],
)
def test_any_layout(device, m, options, view):
    """NaN lies all around each tensor, and K ends inside a block."""

    def run(out, **arguments):
        run_into(out, **{name: view(x) if torch.is_tensor(x) else x for name, x in arguments.items()})

    check_mixed(mixed_inputs(m, N, 416, device, **options), run)


@few_and_many_rows
@pytest.mark.parametrize("strides, offset", [((N + 8, 1), 0), ((N + 1, 1), 1)], ids=["aligned", "unaligned"])
def test_output_view(device, m, strides, offset):
    check_mixed(mixed_inputs(m, N, K, device, **GROUPED_4), out_strides=strides, out_offset=offset)


@few_and_many_rows
def test_nan_stays_in_its_row_or_column(device, m):
    inputs = mixed_inputs(m, N, K, device, **GROUPED_4)
    inputs["a"] = poison(inputs["a"], torch.arange(m, device=device)[:, None] == 3)
    inputs["scales"][5, 17] = torch.nan
    expected = torch.zeros(m, N, dtype=torch.bool, device=device)
    expected[3] = expected[:, 17] = True
    assert torch.equal(cutlass_ops.mixed_mm(**public_arguments(inputs)).isnan(), expected)


@pytest.mark.parametrize("name", ["q", "scales", "zeros"])
def test_the_oracle_notices_two_rows_swapped(name):
    inputs = mixed_inputs(7, N, K, "cpu", **GROUPED_4)
    expected = mixed_oracle(**inputs)
    inputs[name][[0, 1]] = inputs[name][[1, 0]]
    assert_differs(cutlass_ops.mixed_mm(**public_arguments(inputs)), expected)


@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 3), (2, 0)], ids=case_name)
def test_any_leading_dimensions(device, leading):
    inputs = mixed_inputs(torch.Size(leading).numel(), N, K, device, **CHANNEL_4)
    arguments = public_arguments(inputs) | dict(a=inputs["a"].view(*leading, K), bias=inputs["bias"][None])
    out = cutlass_ops.mixed_mm(**arguments)
    assert out.shape == (*leading, N)
    assert_matches(out.view(-1, N), mixed_oracle(**inputs))


@pytest.mark.parametrize("options", [CHANNEL_4, CHANNEL_8], ids=["4-bits", "8-bits"])
def test_opcheck(device, options):
    inputs = op_arguments(mixed_inputs(7, N, K, device, **options))
    assert_passes_opcheck(torch.ops.cutlass_ops.mixed_mm.default, inputs)


@both_widths
def test_traces_once_for_any_number_of_rows(options):
    torch.compiler.reset()
    compiled = torch.compile(cutlass_ops.mixed_mm, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (7, 2, 300):
            arguments = public_arguments(mixed_inputs(m, N, K, "cpu", seed=m, **options))
            assert same_bits(compiled(**arguments), cutlass_ops.mixed_mm(**arguments))


def test_autocast_changes_nothing_and_a_gradient_is_refused(device):
    arguments = public_arguments(mixed_inputs(7, N, K, device, **GROUPED_4))
    expected = cutlass_ops.mixed_mm(**arguments)
    arguments["a"].requires_grad_()
    with torch.autocast(device, FP16):
        out = cutlass_ops.mixed_mm(**arguments)
    assert same_bits(out.detach(), expected)
    with pytest.raises(RuntimeError, match="mixed_mm has no backward"):
        out.sum().backward()


@pytest.mark.gpu
@few_and_many_rows
@both_widths
@pytest.mark.parametrize("family", [FAMILY, "reference"])
def test_a_graph_sees_new_activations_and_a_loaded_weight(cuda, m, options, family, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
    assert_replays_follow(
        cutlass_ops.mixed_mm, lambda seed: public_arguments(mixed_inputs(m, N, K, cuda, seed=seed, **options))
    )


@pytest.mark.gpu
@both_widths
def test_the_weight_is_never_widened_or_copied(cuda, options):
    arguments = public_arguments(mixed_inputs(7, 4096, 4096, cuda, **options))
    cutlass_ops.mixed_mm(**arguments)
    assert scratch_bytes(lambda: cutlass_ops.mixed_mm(**arguments)) < arguments["weight"].data.nbytes // 2


def refusals(*cases):
    return pytest.mark.parametrize("error, change", cases, ids=[case_name(change) for _, change in cases])


@refusals(
    (TypeError, dict(a=None)),
    (TypeError, dict(a=blank(FP32, 4, 64))),
    (ValueError, dict(a=blank(BF16))),
    (ValueError, dict(a=blank(BF16, 4, 96))),
    (TypeError, dict(weight=blank(INT8, 64, 8))),
    (ValueError, dict(weight=cutlass_ops.MixedLinear(64, 8, device="meta").weight)),
    (TypeError, dict(bias=0.5)),
    (TypeError, dict(bias=blank(INT32, 8))),
    (ValueError, dict(bias=blank(BF16, 4, 8))),
    (ValueError, dict(activation="swish")),
    (TypeError, dict(activation=True)),
)
def test_bad_input(error, change):
    arguments = public_arguments(mixed_inputs(4, 8, 64, "cpu", **GROUPED_4)) | change
    assert_refused(cutlass_ops.mixed_mm, arguments, next(iter(change)), error)


@refusals(
    (ValueError, dict(a=blank(BF16, 1, 4, 64))),
    (TypeError, dict(data=blank(INT8, 8, 64))),
    (ValueError, dict(data=blank(INT32, 1, 2, 256))),
    (TypeError, dict(data=blank(INT8, 8, 64), bits=8)),
    (ValueError, dict(data=blank(torch.uint8, 64, 8), bits=8)),
    (ValueError, dict(scales=blank(BF16, 4, 8))),
    (ValueError, dict(scales=blank(BF16, 2, 8).to("meta"))),
    (TypeError, dict(zeros=blank(INT32, 2, 8))),
    (ValueError, dict(zeros=blank(INT16, 1, 8))),
    (ValueError, dict(bits=2)),
)
def test_bad_input_to_the_op(error, change):
    arguments = op_arguments(mixed_inputs(4, 8, 64, "cpu", **GROUPED_4)) | change
    assert_refused(torch.ops.cutlass_ops.mixed_mm, arguments, next(iter(change)), error)
