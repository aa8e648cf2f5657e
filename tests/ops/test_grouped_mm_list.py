"""`grouped_mm` on lists, where each group has sizes and tensors of its own."""

import math
import random

import pytest
import torch

import cutlass_ops
from tests.grouped import LAYOUTS, check_list, list_inputs, list_oracle, scratch_bytes
from tests.helpers import BF16, E4M3, FP16, FP32, assert_matches, capture, case_name, poison, restride, same_bits

# M, N, K
FEW = [(1, 272, 400), (7, 64, 1040), (0, 32, 64), (16, 528, 16), (3, 144, 128)]
MANY = [(304, 272, 400), (1, 64, 1040), (0, 32, 64), (513, 528, 16), (264, 144, 128)]
few_and_many_rows = pytest.mark.parametrize("shapes", [FEW, MANY], ids=["few", "many"])
FUSED = dict(a=E4M3, bias=BF16, activation="silu", gated=True)
plain_and_fused = pytest.mark.parametrize("options", [{}, FUSED], ids=["plain", "fused"])


def lists(inputs):
    return {name: value for name, value in inputs.items() if isinstance(value, list)}


@few_and_many_rows
@pytest.mark.parametrize(
    "options",
    [
        *(dict(layout=layout) for layout in LAYOUTS),
        dict(a=FP16, bias=FP32, activation="gelu", out_dtype=FP32),
        dict(a=E4M3, fast_accum=True),
        FUSED,
        FUSED | dict(layout="column-row"),
    ],
    ids=case_name,
)
def test_matches_float64(device, options, shapes):
    inputs = list_inputs(shapes, device, **options)
    guarded = check_list(inputs)
    outs = cutlass_ops.grouped_mm(**inputs | {name: tuple(each) for name, each in lists(inputs).items()})
    assert isinstance(outs, list)
    assert all(out.is_contiguous() for out in outs)
    assert same_bits(tuple(outs), tuple(guarded))


@plain_and_fused
@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 2, 1)],
        [(17, 250, 1368), (3, 6, 7), (64, 64, 64)],
        [(257, 514, 1), (1001, 130, 401)],
        [(0, 32, 64), (5, 0, 64), (5, 32, 0), (0, 0, 0), (9, 48, 32)],
        [(300, 272, 0), (300, 272, 32)],
        [(0, 32, 64), (0, 0, 0)],
    ],
    ids=case_name,
)
def test_any_size(device, options, shapes):
    check_list(list_inputs(shapes, device, **options))


def test_no_groups_give_an_empty_list():
    assert cutlass_ops.grouped_mm([], []) == []


@pytest.mark.parametrize("groups, rows", [(129, 400), (300, 8)], ids=str)
def test_more_groups_than_one_launch_can_name(device, groups, rows):
    rng = random.Random(0)
    shapes = [(rng.randint(0, rows), 16 * rng.randint(1, 4), 16 * rng.randint(1, 4)) for _ in range(groups)]
    inputs = list_inputs(shapes, device, **FUSED)
    for out, expected in zip(cutlass_ops.grouped_mm(**inputs), list_oracle(**inputs), strict=True):
        assert_matches(out, expected)


@few_and_many_rows
@plain_and_fused
def test_each_group_may_have_a_layout_of_its_own(device, options, shapes):
    inputs = list_inputs(shapes, device, **options)
    views = [
        lambda x: restride(x, offset=1),
        lambda x: restride(x, [2 * stride for stride in x.stride()]),
        lambda x: x,
        lambda x: restride(x, x.stride() if x.ndim == 1 else (1, len(x)) if x.stride(1) == 1 else (x.shape[1], 1)),
        lambda x: x[:1].expand_as(x),
    ]
    viewed = {name: [view(x) for view, x in zip(views, each, strict=True)] for name, each in lists(inputs).items()}
    check_list(inputs | viewed)
    check_list(inputs)


@few_and_many_rows
@pytest.mark.parametrize("padding", [8, 1])
def test_output_view(device, padding, shapes):
    check_list(list_inputs(shapes, device, **FUSED), out_padding=padding)


def test_vectors_may_be_shaped_as_in_scaled_mm(device):
    inputs = list_inputs(FEW, device, **FUSED)
    for index in (1, 2):
        inputs["scale_a"][index] = inputs["scale_a"][index][:, None]
        inputs["scale_b"][index] = inputs["scale_b"][index][None]
        inputs["bias"][index] = inputs["bias"][index][None]
    inputs["scale_a"][3], inputs["scale_b"][4] = inputs["scale_a"][3][0], inputs["scale_b"][4][:1, None]
    assert same_bits(tuple(cutlass_ops.grouped_mm(**inputs)), tuple(check_list(inputs)))


@few_and_many_rows
@plain_and_fused
def test_nan_in_other_groups_and_around_the_tensors_does_not_leak(device, options, shapes):
    inputs = list_inputs(shapes, device, **options)
    for name, each in lists(inputs).items():
        inputs[name] = [restride(poison(x, torch.tensor(i in (0, 2), device=device))) for i, x in enumerate(each)]
    outs = check_list(inputs)
    assert [bool(out.isnan().any()) for out in outs] == [True, False, False, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [FEW, MANY, FEW * 30], ids=["few", "many", "150-groups"])
def test_a_graph_keeps_its_own_pointers_and_sees_new_values(cuda, shapes):
    inputs, other = list_inputs(shapes, cuda, **FUSED), list_inputs(shapes, cuda, seed=1, **FUSED)
    graph, outs = capture(lambda: cutlass_ops.grouped_mm(**inputs))
    for name, each in lists(inputs).items():
        for tensor, new in zip(each, other[name], strict=True):
            tensor.copy_(new)
    for out in outs:
        out.fill_(math.nan)
    # It would overwrite a table of pointers that the graph shared with later calls.
    cutlass_ops.grouped_mm(**list_inputs(shapes[::-1], cuda, seed=2, **FUSED))
    graph.replay()
    for out, expected in zip(outs, list_oracle(**other), strict=True):
        assert_matches(out, expected)


@pytest.mark.gpu
@plain_and_fused
@pytest.mark.parametrize("rows", [7, 1001])
def test_nothing_is_stacked_or_copied(cuda, options, rows):
    inputs, k = list_inputs([(rows, 1024, 16), (rows + 1, 1056, 16)], cuda, **options), 8192
    inputs["a"] = [a.new_zeros(len(a), k) for a in inputs["a"]]
    inputs["b"] = [b.new_zeros(b.shape[1], k).T for b in inputs["b"]]
    assert scratch_bytes(lambda: cutlass_ops.grouped_mm(**inputs)) <= 4 * 2**20
