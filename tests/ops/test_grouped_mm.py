"""`grouped_mm` on stacked groups: its forms, layouts and offsets."""

import math
import random

import pytest
import torch

import cutlass_ops
from tests.card import FAMILY, on_hopper_tensor_cores
from tests.grouped import (
    FEW,
    FORMS,
    FUSED,
    LAYOUTS,
    MANY,
    K,
    N,
    check_grouped,
    ends,
    grouped_inputs,
    grouped_oracle,
    output_shape,
    scratch_bytes,
    spans,
)
from tests.helpers import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    assert_differs,
    assert_matches,
    bits,
    capture,
    case_name,
    poison,
    restride,
    same_bits,
)

few_and_many_rows = pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
every_form = pytest.mark.parametrize("form", FORMS)
forms_with_offsets = pytest.mark.parametrize("form", ["2Dx3D", "3Dx2D", "2Dx2D"])
both_widths = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=case_name)
plain_and_fused = pytest.mark.parametrize("options", [{}, FUSED], ids=["plain", "fused"])
INT32_MAX = 2**31 - 1


@few_and_many_rows
@both_widths
@pytest.mark.parametrize("layout", LAYOUTS)
@every_form
def test_matches_float64(device, form, layout, dtype, sizes):
    inputs = grouped_inputs(form, sizes, device, a=dtype, layout=layout)
    guarded = check_grouped(inputs)
    out = cutlass_ops.grouped_mm(**inputs)
    assert out.is_contiguous()
    assert same_bits(out, guarded)


@few_and_many_rows
@pytest.mark.parametrize(
    "form, options",
    [
        ("2Dx3D", dict(a=FP16)),
        ("2Dx3D", dict(out_dtype=FP32)),
        ("2Dx3D", dict(a=E4M3, fast_accum=True)),
        ("2Dx3D", dict(a=E5M2, b=E4M3, out_dtype=FP16)),
        ("2Dx2D", dict(a=E4M3, b=E5M2, fast_accum=True, out_dtype=FP32)),
    ],
    ids=case_name,
)
def test_other_dtypes_and_modes(device, form, options, sizes):
    inputs = grouped_inputs(form, sizes, device, **options)
    assert same_bits(cutlass_ops.grouped_mm(**inputs), check_grouped(inputs))


@every_form
def test_agrees_with_torch(form):
    inputs = grouped_inputs(form, (16, 32, 0, 48), "cpu", tail=0)
    stock = torch._grouped_mm(inputs["a"], inputs["b"], inputs.get("offs"))
    assert_matches(stock, grouped_oracle(**inputs))


@both_widths
@forms_with_offsets
@pytest.mark.parametrize(
    "sizes, tail",
    [((0, 16, 0, 16, 0), 0), ((1, 130, 0, 65), 0), ((0, 0, 0), 48), ((0, 0, 0), 1200), ((3, 1), 1004), ((777,), 7)],
    ids=case_name,
)
def test_empty_and_unaligned_groups(device, form, dtype, sizes, tail):
    check_grouped(grouped_inputs(form, sizes, device, a=dtype, tail=tail, integers=True))


@both_widths
@plain_and_fused
def test_one_expert_may_get_nearly_every_row(device, dtype, options):
    sizes = [0] * 40 + [1, 333, 2] + [0] * 21
    check_grouped(grouped_inputs("2Dx3D", sizes, device, a=dtype, n=96, k=144, **options))


@both_widths
def test_every_group_size_around_the_tiles(device, dtype):
    sizes = [size + step for size in (8, 16, 32, 64, 128, 192, 256) for step in (-1, 0, 1)]
    check_grouped(grouped_inputs("2Dx3D", sizes, device, a=dtype, integers=True))


@pytest.mark.parametrize(
    "form, largest", [("2Dx3D", 4), ("2Dx3D", 400), ("3Dx3D", 4), ("3Dx2D", 4), ("2Dx2D", 4)], ids=case_name
)
def test_1024_groups(device, form, largest):
    rng = random.Random(0)
    sizes = [rng.randint(0, largest) for _ in range(1023)] + [largest]
    check_grouped(grouped_inputs(form, sizes, device, a=E4M3, m=16, n=16, k=16, integers=True))


@few_and_many_rows
@both_widths
@every_form
@pytest.mark.parametrize("m, n, k", [(1, 1, 1), (17, 250, 1368)], ids=str)
def test_any_size(device, form, dtype, sizes, m, n, k):
    check_grouped(grouped_inputs(form, sizes, device, a=dtype, tail=2, m=m, n=n, k=k, integers=True))


@both_widths
@every_form
@pytest.mark.parametrize(
    "sizes, change",
    [((), dict(tail=0)), ((), dict(tail=16)), ((0, 0), dict(tail=0)), (FEW, dict(m=0, n=0)), (FEW, dict(k=0))],
    ids=["no-groups", "no-groups-but-a-tail", "nothing-to-cut", "empty-result", "k=0"],
)
def test_zero_sizes(device, form, dtype, sizes, change):
    inputs = grouped_inputs(form, sizes, device, a=dtype, **change)
    assert same_bits(cutlass_ops.grouped_mm(**inputs), check_grouped(inputs))


@few_and_many_rows
@forms_with_offsets
@pytest.mark.parametrize(
    "spoil",
    [
        lambda offs: offs.flip(0),
        lambda offs: offs.roll(2),
        lambda offs: offs * 2,
        lambda offs: offs - offs[3],
        lambda offs: offs.index_fill(0, torch.tensor(3), INT32_MAX),
        lambda offs: offs.index_fill(0, torch.tensor([0, 4]), -INT32_MAX - 1),
    ],
    ids=["falling", "rolled", "overrunning", "negative", "largest", "smallest"],
)
def test_bad_offsets_are_read_as_their_clamped_running_maximum(device, form, sizes, spoil):
    check_grouped(grouped_inputs(form, sizes, device) | {"offs": spoil(ends(sizes)).to(device)})


def test_a_falling_offset_is_seen_from_any_distance(device):
    inputs = grouped_inputs("2Dx3D", [1] * 300, device, n=16, k=16)
    inputs["offs"][5] = 290
    check_grouped(inputs)


def _outside(inputs, extent, group):
    """For every position that the offsets cut, whether it lies outside that group."""
    outside = torch.ones(extent, dtype=torch.bool)
    outside[list(spans(inputs["offs"], extent))[group]] = False
    return outside.to(inputs["offs"].device)


@few_and_many_rows
@pytest.mark.parametrize("dtype, layout", [(BF16, LAYOUTS[0]), (BF16, LAYOUTS[3]), (E4M3, LAYOUTS[0])], ids=case_name)
@every_form
def test_nan_in_every_other_group_and_in_the_tail_does_not_leak(device, form, dtype, layout, sizes):
    clean = 3  # It starts and ends off every alignment.
    inputs = grouped_inputs(form, sizes, device, a=dtype, layout=layout)
    others = (torch.arange(len(sizes), device=device) != clean).view(-1, 1, 1)
    cut_dims = {"2Dx3D": dict(a=0), "3Dx3D": {}, "3Dx2D": dict(b=1), "2Dx2D": dict(a=1, b=0)}[form]
    for name in "ab":
        dim = cut_dims.get(name)
        where = others if dim is None else _outside(inputs, inputs[name].shape[dim], clean).unsqueeze(1 - dim)
        inputs[name] = poison(inputs[name], where)
    out = check_grouped(inputs)
    assert out.isnan().any()
    assert out.nan_to_num().any()


@few_and_many_rows
@both_widths
@plain_and_fused
def test_unused_experts_and_rows_past_the_last_offset_may_hold_nan(device, dtype, options, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, a=dtype, **options)
    unused = torch.tensor(sizes, device=device) == 0
    is_tail = torch.arange(output_shape(inputs)[0], device=device) >= sum(sizes)
    unread = is_tail
    if "gather" in inputs:
        inputs["gather"] = inputs["gather"].clamp(min=1).masked_fill(is_tail, 0)
        unread = torch.arange(len(inputs["a"]), device=device) == 0
    masks = dict(a=unread, scale_a=unread, b=unused, scale_b=unused, bias=unused, row_weight=is_tail)
    for name in masks.keys() & inputs.keys():
        inputs[name] = poison(inputs[name], masks[name].view(-1, *[1] * (inputs[name].ndim - 1)))
    out = check_grouped(inputs)
    assert out.isfinite().all()
    assert not out[is_tail].any()


@few_and_many_rows
@pytest.mark.parametrize("form", ["3Dx2D", "2Dx2D"])
def test_scales_that_no_group_uses_may_hold_nan(device, form, sizes):
    inputs = grouped_inputs(form, sizes, device, a=E4M3)
    unused = torch.tensor(sizes, device=device) == 0
    inputs["scale_a"].view(len(sizes), -1)[unused] = math.nan
    if form == "2Dx2D":
        inputs["scale_b"].view(len(sizes), -1)[unused] = math.nan
    else:
        inputs["scale_b"][sum(sizes) :] = math.nan
    assert check_grouped(inputs).isfinite().all()


@pytest.mark.parametrize("size", [16, 256], ids="m=n={}".format)
@pytest.mark.parametrize("form", ["3Dx3D", "2Dx2D"])
def test_row_and_column_scales_are_not_swapped(device, form, size):
    inputs = grouped_inputs(form, [size] * 3, device, a=E4M3, m=size, n=size)
    swapped = inputs | {"scale_a": inputs["scale_b"], "scale_b": inputs["scale_a"]}
    assert_differs(check_grouped(inputs), grouped_oracle(**swapped))


@every_form
@pytest.mark.parametrize("name, shape", [("scale_a", ()), ("scale_b", (1, 1, 1))], ids=case_name)
def test_one_scale_may_serve_for_all(device, form, name, shape):
    inputs = grouped_inputs(form, FEW, device, a=E4M3) | {name: torch.full(shape, 0.3, device=device)}
    assert_matches(cutlass_ops.grouped_mm(**inputs), grouped_oracle(**inputs))


def test_scales_along_k_may_come_as_a_row_for_each_group(device):
    inputs = grouped_inputs("2Dx2D", FEW, device, a=E4M3)
    by_group = {name: inputs[name].view(len(FEW), -1) for name in ("scale_a", "scale_b")}
    assert same_bits(cutlass_ops.grouped_mm(**inputs | by_group), check_grouped(inputs))


def _padded(x, extra):
    """The innermost dimension stays dense, and every other stride grows."""
    strides, step = [0] * x.ndim, 1
    for dim in sorted(range(x.ndim), key=x.stride):
        strides[dim], step = step, step * x.shape[dim] + extra
    return restride(x, strides)


VIEWS = {
    "padded": lambda x: _padded(x, 16),
    "odd-strides": lambda x: _padded(x, 3),
    "every-other": lambda x: restride(x, [2 * stride for stride in x.stride()]),
    "misaligned": lambda x: restride(x, offset=1),
    "reversed-dimensions": lambda x: restride(x, torch.empty(x.shape[::-1], device="meta").stride()[::-1]),
    "broadcast": lambda x: x[-1:].expand_as(x),
}


@few_and_many_rows
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("form, options", [("2Dx3D", FUSED), *((form, {}) for form in FORMS)], ids=["fused", *FORMS])
def test_any_tensor_may_be_a_view(device, form, options, view, sizes):
    inputs = grouped_inputs(form, sizes, device, a=E4M3, m=48, n=96, k=144, integers=True, **options)
    for name in [name for name, value in inputs.items() if torch.is_tensor(value)]:
        check_grouped(inputs | {name: VIEWS[view](inputs[name])})
    check_grouped(inputs)


@few_and_many_rows
@pytest.mark.parametrize("view", ["padded", "odd-strides", "misaligned", "broadcast"])
@pytest.mark.parametrize("form, layout", [("2Dx3D", "row-row"), ("2Dx2D", "column-row")], ids=case_name)
def test_the_operands_of_a_backward_pass_may_be_views(device, form, layout, view, sizes):
    inputs = grouped_inputs(form, sizes, device, layout=layout)
    check_grouped(inputs | {name: VIEWS[view](inputs[name]) for name in "ab"})


@few_and_many_rows
@every_form
@pytest.mark.parametrize("padding, offset", [(8, 0), (1, 0), (0, 1)], ids=["padded", "odd", "misaligned"])
def test_output_view(device, form, padding, offset, sizes):
    inputs = grouped_inputs(form, sizes, device, a=E4M3)
    *outer, width = output_shape(inputs)
    strides = torch.empty(*outer, width + padding, device="meta").stride()
    check_grouped(inputs, out_strides=strides, out_offset=offset)


def _ones_after_256(rows, device):
    a, b = torch.ones(2 * rows, 16384), torch.ones(2, 64, 16384)
    a[..., 0] = b[..., 0] = 256
    one = torch.ones(())
    inputs = dict(a=a.to(E4M3), b=b.to(E4M3).mT, offs=ends([rows, rows]), scale_a=one, scale_b=one)
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@pytest.mark.parametrize("rows", [7, 300])
def test_exact_accumulation_keeps_small_terms(device, rows):
    out = cutlass_ops.grouped_mm(**_ones_after_256(rows, device), out_dtype=FP32)
    assert (out - 81919).abs().max() <= 128


@pytest.mark.gpu
@on_hopper_tensor_cores
def test_fast_accum_changes_the_result(cuda):
    inputs = _ones_after_256(300, cuda)
    assert (cutlass_ops.grouped_mm(**inputs, fast_accum=True) < cutlass_ops.grouped_mm(**inputs)).all()


@few_and_many_rows
@pytest.mark.parametrize("name, options", [("a", {}), ("a", FUSED), ("b", {})], ids=["a", "gathered-a", "b"])
def test_input_offsets_past_2_to_the_31(device, name, options, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, a=E4M3, integers=True, **options)
    tensor = inputs[name]
    stride = math.ceil(2**31 / (len(tensor) * 0.75) / 16) * 16
    spread = torch.empty_strided(tensor.shape, (stride, *tensor.stride()[1:]), dtype=E4M3, device=device)
    check_grouped(inputs | {name: spread.copy_(tensor)})


@pytest.mark.gpu
def test_output_past_2_to_the_31(cuda):
    period, repeats, n = 20, 1640, 32768
    inputs = grouped_inputs("2Dx3D", [period] * 2, cuda, a=E4M3, tail=0, n=n, k=32, integers=True)
    tiled = {
        name: bits(inputs[name]).unflatten(0, (2, period)).repeat_interleave(repeats, 0).flatten(0, 1)
        for name in ("a", "scale_a")
    }
    tiled = {name: tensor.view(inputs[name].dtype) for name, tensor in tiled.items()}
    out = cutlass_ops.grouped_mm(**inputs | tiled | {"offs": inputs["offs"] * repeats}).view(2, repeats, period, n)
    assert_matches(out.amin(1).flatten(0, 1), grouped_oracle(**inputs))
    assert_matches(out.amax(1).flatten(0, 1), grouped_oracle(**inputs))


@pytest.mark.gpu
@few_and_many_rows
@pytest.mark.parametrize("family", [FAMILY, "reference"])
@pytest.mark.parametrize(
    "form, options",
    [("2Dx3D", dict(a=E4M3)), ("2Dx3D", FUSED), ("3Dx2D", {}), ("2Dx2D", dict(layout="column-row"))],
    ids=["fp8", "fused", "3Dx2D", "2Dx2D"],
)
def test_a_graph_is_replayed_on_new_offsets(cuda, form, options, family, sizes, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
    inputs = grouped_inputs(form, sizes, cuda, **options)
    graph, out = capture(lambda: cutlass_ops.grouped_mm(**inputs))
    nothing = [0] * len(sizes)
    for new in (sizes[::-1], nothing, [*nothing[1:], sum(sizes) + 1], [size // 2 for size in sizes], sizes):
        inputs["offs"].copy_(ends(new))
        out.fill_(math.nan)
        graph.replay()
        assert_matches(out, grouped_oracle(**inputs))


@pytest.mark.gpu
@few_and_many_rows
def test_waits_for_the_kernel_that_writes_its_rows(cuda, sizes):
    """Back-to-back launches overlap, as the two matmuls of an expert do."""
    first = grouped_inputs("2Dx3D", sizes, cuda, n=K, k=4096)
    second = grouped_inputs("2Dx3D", sizes, cuda, n=N, k=K, seed=1)

    def chain():
        hidden = cutlass_ops.grouped_mm(**first)
        return hidden, cutlass_ops.grouped_mm(**second | {"a": hidden})

    graph, (hidden, out) = capture(chain)
    for _ in range(5):
        first["a"].mul_(-1.1)
        graph.replay()
        assert_matches(out, grouped_oracle(**second | {"a": hidden}))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [FEW, [4 * size + 1 for size in MANY]], ids=["few", "many"])
@pytest.mark.parametrize(
    "form, options",
    [
        *(("2Dx3D", dict(a=dtype, **options)) for dtype in (BF16, E4M3) for options in ({}, FUSED)),
        ("2Dx3D", dict(layout="row-row")),
        ("3Dx3D", {}),
    ],
    ids=["bf16", "bf16-fused", "fp8", "fp8-fused", "row-major-weights", "3Dx3D"],
)
def test_neither_operand_is_copied(cuda, form, options, sizes):
    inputs = grouped_inputs(form, sizes, cuda, n=1024, k=16, **options)
    a, b, k = inputs["a"], inputs["b"], 8192
    inputs["a"] = a.new_zeros(*a.shape[:-1], k)
    inputs["b"] = b.new_zeros(len(b), k, 1024) if b.is_contiguous() else b.new_zeros(len(b), 1024, k).mT
    # Less than one expert's weights, and with many rows less than the activations. A batch shares its last wave.
    limit = 5 * 2**20 if form == "3Dx3D" else 4 * 2**20
    assert scratch_bytes(lambda: cutlass_ops.grouped_mm(**inputs)) <= limit
