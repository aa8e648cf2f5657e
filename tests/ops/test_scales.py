"""How the shapes of scales are read, and what the launchers are told."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import scales
from tests.grouped import BLOCKWISE, FEW, grouped_inputs, list_inputs
from tests.helpers import E4M3, FP32, assert_refused, blank, blocks, case_name, same_bits, scaled_mm_inputs


def is_blockwise(a, b, scale_a, scale_b):
    a, b, scale_a, scale_b = (torch.empty(shape, device="meta") for shape in (a, b, scale_a, scale_b))
    return scales.is_blockwise(scales.of_rows("scale_a", scale_a, a), scales.of_columns("scale_b", scale_b, b))


@pytest.mark.parametrize(
    "a, b, scale_a, scale_b, expected",
    [
        ((5, 300), (300, 200), (), (1,), False),
        ((5, 300), (300, 200), (5, 1), (1, 200), False),
        ((5, 300), (300, 200), (5, 3), (3, 2), True),
        ((5, 128), (128, 200), (5, 1), (1, 2), True),
        ((5, 128), (128, 128), (5, 1), (1, 1), False),
        ((4, 5, 300), (4, 300, 200), (4, 5, 1), (1, 200), False),
        ((4, 5, 300), (4, 300, 200), (4, 1, 1), (4, 1, 1), False),
        ((4, 5, 300), (300, 200), (4, 5, 3), (3, 2), True),
        ((2, 4, 5, 300), (4, 300, 200), (2, 1, 5, 3), (4, 3, 2), True),
    ],
    ids=case_name,
)
def test_readings(a, b, scale_a, scale_b, expected):
    assert is_blockwise(a, b, scale_a, scale_b) is expected


@pytest.mark.parametrize("scale_a", [(3, 5, 1), (1, 4, 5, 1), (4, 5)], ids=case_name)
def test_leading_dimensions_must_broadcast_to_the_operand(scale_a):
    inputs = dict(a=(4, 5, 300), b=(300, 200), scale_a=scale_a, scale_b=())
    assert_refused(is_blockwise, inputs, "scale_a", ValueError, "broadcast to [4]")


def test_scales_are_blockwise_only_if_they_cannot_be_rowwise():
    for m, n, k in itertools.product((0, 1, 2), (0, 1, 2, 128, 129), (0, 1, 128, 129)):
        rowwise = itertools.product([(), (1, 1), (m, 1)], [(), (1,), (1, 1), (1, 1, 1), (1, n)])
        for scale_a, scale_b in [*rowwise, ((m, blocks(k)), (blocks(k), blocks(n)))]:
            has_blocks = len(scale_b) == 2 and (scale_b[0] != 1 or scale_b[1] not in (1, n))
            assert has_blocks == is_blockwise((m, k), (k, n), scale_a, scale_b)


@pytest.mark.parametrize("name", ["scale_a", "scale_b"])
def test_a_vector_is_ambiguous_where_m_is_n(name):
    inputs = scaled_mm_inputs(8, 8, 32, "cpu") | {name: blank(FP32, 8)}
    assert_refused(cutlass_ops.scaled_mm, inputs, name, ValueError, "ambiguous")


@pytest.mark.parametrize("kind", ["tensor", "row", "block"])
@pytest.mark.parametrize("k", [128, 300])
def test_a_number_of_rows_with_no_hint_is_never_asked_about(kind, k):
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        m = shapes.create_unbacked_symint()
        torch._check(m >= 0)
        a, b = torch.empty(m, k, dtype=E4M3), torch.empty(k, 200, dtype=E4M3)
        shape_a, shape_b = {"tensor": ((1, 1), ()), "row": ((m, 1), (1, 200))}.get(
            kind, ((m, blocks(k)), (blocks(k), 2))
        )
        assert cutlass_ops.scaled_mm(a, b, torch.empty(shape_a), torch.empty(shape_b)).shape == (m, 200)
    assert not shapes.guards


def test_blockwise_traces_once_for_any_size():
    torch.compiler.reset()
    compiled = torch.compile(cutlass_ops.scaled_mm, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(7, 272, 528), (2, 200, 300), (300, 600, 256)]:
            inputs = scaled_mm_inputs(*shape, "cpu", scale_a="block", scale_b="block")
            assert same_bits(compiled(**inputs), cutlass_ops.scaled_mm(**inputs))


def test_the_shapes_of_the_scales_tell_a_launcher_the_format(monkeypatch):
    told = []
    monkeypatch.setattr(dispatch, "kernel_for", lambda op, device: lambda plan, request: told.append(request))
    cutlass_ops.scaled_mm(**scaled_mm_inputs(4, 2, 256, "cpu"))
    cutlass_ops.grouped_mm(**grouped_inputs("3Dx3D", FEW, "cpu", a=E4M3))
    cutlass_ops.grouped_mm(**list_inputs([(4, 8, 32), (4, 8, 256)], "cpu", a=E4M3))
    cutlass_ops.scaled_mm(**scaled_mm_inputs(4, 2, 256, "cpu", scale_a="block", scale_b="block"))
    cutlass_ops.grouped_mm(**grouped_inputs("3Dx3D", FEW, "cpu", **BLOCKWISE))
    cutlass_ops.grouped_mm(**list_inputs([(4, 8, 32), (4, 8, 256)], "cpu", **BLOCKWISE))

    assert [request.blockwise is not None for request in tree_leaves(told)] == [False] * 4 + [True] * 4
