"""Blockwise FP8 scales in `scaled_mm` and `grouped_mm`."""

import pytest
import torch

import cutlass_ops
from tests.grouped import BLOCKWISE, FEW, FUSED, MANY, check_grouped, check_list, grouped_inputs, list_inputs
from tests.helpers import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    ROWS,
    assert_passes_opcheck,
    assert_refused,
    assert_replays_follow,
    blank,
    case_name,
    check_scaled_mm,
    restride,
    reversed_strides,
    same_bits,
    scaled_mm_inputs,
)

N, K = 272, 528  # A gated half is 136 wide, so the second one starts inside a block.
few_and_many_rows = pytest.mark.parametrize("m", [7, 300], ids="m={}".format)
few_and_many_in_groups = pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
GATED = dict(bias=BF16, activation="silu", gated=True)
LAYOUTS = {
    "dense": restride,
    "transposed": reversed_strides,
    "unaligned": lambda x: restride(x, offset=1),
    "spread": lambda x: restride(x, [3 * step for step in x.stride()]),
    "broadcast": lambda x: x[:1].expand_as(x),
}
every_layout = pytest.mark.parametrize("view", LAYOUTS.values(), ids=LAYOUTS)


def block_inputs(m, n, k, device, **options):
    return scaled_mm_inputs(m, n, k, device, scale_a="block", scale_b="block", **options)


def list_shapes(sizes):
    """The fourth group is a single block, whose scales could also be rowwise."""
    return list(zip(sizes, (272, 64, 528, 96, 256), (400, 1040, 16, 128, 256), strict=False))


def with_scales(view, inputs):
    def each(scale):
        return [view(x) for x in scale] if isinstance(scale, list) else view(scale)

    return inputs | {name: each(inputs[name]) for name in ("scale_a", "scale_b")}


# scaled_mm


@pytest.mark.parametrize("m", ROWS, ids="m={}".format)
def test_matches_float64(device, m):
    inputs = block_inputs(m, N, K, device)
    assert same_bits(check_scaled_mm(inputs), cutlass_ops.scaled_mm(**inputs))


@few_and_many_rows
@pytest.mark.parametrize(
    "options",
    [
        dict(out_dtype=FP32, integers=True),
        dict(a=E5M2, out_dtype=FP16, bias=FP32, activation="silu", residual=BF16),
        dict(b=E5M2, out_dtype=E4M3, out_scale=0.02),
    ],
    ids=case_name,
)
def test_options(device, m, options):
    check_scaled_mm(block_inputs(m, N, K, device, **options))


@pytest.mark.parametrize(
    "shape",
    [
        *((7, 250, 1368), (300, 131, 129), (1, 1, 129), (7, N, 100), (300, 64, K), (7, 128, 8192), (2, 2, 256)),
        *((7, N, 0), (0, N, K), (7, 0, K)),
    ],
    ids=case_name,
)
def test_any_size(device, shape):
    check_scaled_mm(block_inputs(*shape, device, integers=True))


@few_and_many_rows
@every_layout
def test_scales_in_any_layout(device, m, view):
    """NaN lies all around them, so that one read past an edge shows."""
    check_scaled_mm(with_scales(view, block_inputs(m, N, K, device, integers=True)))


@few_and_many_rows
def test_extreme_values_and_scales(device, m):
    inputs = block_inputs(m, N, K, device, out_dtype=FP32)
    info = torch.finfo(E4M3)
    for name in "ab":
        values = inputs[name].float().sign() * info.max
        (values if name == "a" else values.T)[::2] *= info.smallest_normal / 8 / info.max  # the least subnormal
        inputs[name] = values.to(E4M3)
    # A kernel that divided one block's scale by the next would meet 0 / 0, or overflow.
    inputs["scale_a"] *= torch.tensor([2.0**60, 0, 2.0**-70, -1, 0], device=device)
    inputs["scale_b"] *= torch.tensor([2.0**-60, 1, 2.0**70, 1, 0], device=device)[:, None]
    check_scaled_mm(inputs)


@few_and_many_rows
def test_a_nan_scale_reaches_only_its_row_or_its_columns(device, m):
    inputs = block_inputs(m, N, K, device)
    inputs["scale_a"][3, 4] = inputs["scale_b"][2, 1] = torch.nan
    expected = torch.zeros(m, N, dtype=torch.bool, device=device)
    expected[3] = expected[:, 128:256] = True
    assert torch.equal(cutlass_ops.scaled_mm(**inputs).isnan(), expected)


def test_opcheck(device):
    assert_passes_opcheck(torch.ops.cutlass_ops.scaled_mm.default, block_inputs(7, N, K, device))


# grouped_mm


@few_and_many_in_groups
@pytest.mark.parametrize(
    "form, options", [("2Dx3D", {}), ("2Dx3D", FUSED), ("3Dx3D", {}), ("3Dx3D", GATED)], ids=case_name
)
def test_stacked_groups(device, form, options, sizes):
    inputs = grouped_inputs(form, sizes, device, **BLOCKWISE, **options)
    assert same_bits(check_grouped(inputs), cutlass_ops.grouped_mm(**inputs))


@few_and_many_in_groups
@pytest.mark.parametrize("n, k", [(512, 256), (384, 1368), (64, 128), (250, 77), (272, 0)], ids=str)
def test_stacked_groups_of_any_size(device, sizes, n, k):
    check_grouped(grouped_inputs("2Dx3D", sizes, device, n=n, k=k, integers=True, **BLOCKWISE, **FUSED))


@pytest.mark.parametrize("form", ["2Dx3D", "3Dx3D"])
@pytest.mark.parametrize("sizes", [(7,), (1, 0)], ids=case_name)
def test_one_stacked_scale_may_be_a_single_value(device, form, sizes):
    check_grouped(grouped_inputs(form, sizes, device, tail=0, n=64, k=128, **BLOCKWISE))


@few_and_many_in_groups
@every_layout
def test_stacked_scales_in_any_layout(device, sizes, view):
    check_grouped(with_scales(view, grouped_inputs("2Dx3D", sizes, device, integers=True, **BLOCKWISE, **FUSED)))


@few_and_many_in_groups
def test_a_gather_out_of_range_reads_no_scale(device, sizes):
    inputs = with_scales(restride, grouped_inputs("2Dx3D", sizes, device, **BLOCKWISE, **FUSED))
    inputs["gather"][:4] = torch.tensor([-1, len(inputs["a"]), 2**40, -(2**31)])
    check_grouped(inputs)


@few_and_many_in_groups
@pytest.mark.parametrize("options", [{}, GATED], ids=["plain", "gated"])
def test_lists(device, options, sizes):
    inputs = list_inputs(list_shapes(sizes), device, **BLOCKWISE, **options)
    assert same_bits(tuple(check_list(inputs)), tuple(cutlass_ops.grouped_mm(**inputs)))


@few_and_many_in_groups
@every_layout
def test_listed_scales_in_any_layout(device, sizes, view):
    check_list(with_scales(view, list_inputs(list_shapes(sizes), device, integers=True, **BLOCKWISE)))


# All three


CALLS = {
    "scaled_mm": (cutlass_ops.scaled_mm, lambda device, **options: block_inputs(7, N, K, device, **options)),
    "stacked": (
        cutlass_ops.grouped_mm,
        lambda device, **options: grouped_inputs("2Dx3D", FEW, device, **BLOCKWISE, **FUSED, **options),
    ),
    "list": (
        cutlass_ops.grouped_mm,
        lambda device, **options: list_inputs(list_shapes(FEW), device, **BLOCKWISE, **options),
    ),
}
every_call = pytest.mark.parametrize("function, make", CALLS.values(), ids=CALLS)


@pytest.mark.gpu
@every_call
def test_a_graph_sees_new_values(cuda, function, make):
    assert_replays_follow(function, lambda seed: make(cuda, seed=seed))


@every_call
def test_fast_accum_is_refused(function, make):
    assert_refused(function, make("cpu", fast_accum=True), "fast_accum", ValueError, "blockwise")


@pytest.mark.parametrize(
    "call, name, shape, cause",
    [
        ("scaled_mm", "scale_a", (7, 4), "[M, K/128] = [7, 5]"),
        ("scaled_mm", "scale_a", (5, 7), "[M, K/128] = [7, 5]"),
        ("scaled_mm", "scale_a", (7, 1), "do not mix"),
        ("scaled_mm", "scale_a", (), "do not mix"),
        ("scaled_mm", "scale_b", (3, 5), "[K/128, N/128] = [5, 3]"),
        ("scaled_mm", "scale_b", (1, N), "do not mix"),
        ("stacked", "scale_a", (32, 4), "[M, K/128] = [12, 4]"),
        ("stacked", "scale_a", (12,), "do not mix"),
        ("stacked", "scale_b", (4, 3), "[G, K/128, N/128] = [7, 4, 3]"),
        ("stacked", "scale_b", (7, 4, 2), "[G, K/128, N/128] = [7, 4, 3]"),
        ("stacked", "scale_b", (7, N), "do not mix"),
        ("list", "scale_a[2]", (7,), "do not mix"),
        ("list", "scale_b[3]", (1, 96), "do not mix"),
        ("list", "scale_b[0]", (3, 4), "[K/128, N/128] = [4, 3]"),
    ],
    ids=case_name,
)
def test_a_scale_of_the_wrong_shape(call, name, shape, cause):
    function, make = CALLS[call]
    inputs = make("cpu")
    holder, key = (inputs[name[:-3]], int(name[-2])) if call == "list" else (inputs, name)
    holder[key] = blank(FP32, *shape)
    assert_refused(function, inputs, name, ValueError, cause)


@pytest.mark.parametrize("form, shape_a, shape_b", [("3Dx2D", (7, 136, 4), (4, 1)), ("2Dx2D", (136, 1), (1, 3))])
def test_the_other_forms_are_refused(form, shape_a, shape_b):
    inputs = grouped_inputs(form, FEW, "cpu", a=E4M3)
    inputs |= dict(scale_a=blank(FP32, *shape_a), scale_b=blank(FP32, *shape_b))
    assert_refused(cutlass_ops.grouped_mm, inputs, "scale_a", ValueError, "blockwise scales need a 3D b")
