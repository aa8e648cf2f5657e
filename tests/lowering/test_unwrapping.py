"""The quick way from tensor subclasses to a graph's inputs gives what PyTorch's own does."""

from unittest import mock

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import cutlass_ops
from cutlass_ops.lowering import patches
from tests.lowering.helpers import quantize_to_fp8

pytestmark = pytest.mark.skipif(not patches.is_needed("unwrapping"), reason="this PyTorch unwraps quickly by itself")


def pair(rows=4):
    return TwoTensor(torch.randn(rows, 3), torch.randn(rows, 3))


def inputs():
    return torch.randn(4, 3), TwoTensor(pair(), pair()), torch.randn(4, 3), pair()


def weigh(x, nested, y, flat):
    nested, flat = nested.sin(), flat.cos()  # Otherwise the parts alone would be the graph's inputs.
    return x + 2 * nested.a.a + 3 * nested.a.b + 5 * nested.b.a + 7 * nested.b.b + 11 * y + 13 * flat.a + 17 * flat.b


def is_unwrapped_by_stock(compiled, *arguments):
    from torch._functorch._aot_autograd import runtime_wrappers

    compiled(*arguments)
    stock = runtime_wrappers.runtime_unwrap_tensor_subclasses
    with mock.patch.object(runtime_wrappers, "runtime_unwrap_tensor_subclasses", wraps=stock) as spy:
        compiled(*arguments)
    return spy.called


def fp8_layers():
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False, dtype=torch.bfloat16) for _ in range(2)))
    quantize_to_fp8(layers)
    return layers


@torch.no_grad()
def test_nested_subclasses_keep_their_order():
    compiled = torch.compile(weigh, backend="cutlass_ops", fullgraph=True)

    for arguments in (inputs(), inputs()):
        torch.testing.assert_close(compiled(*arguments), weigh(*arguments))


@torch.no_grad()
@pytest.mark.parametrize("how", ["backend", "enable", "disabled", "stock"])
def test_only_our_compiles_are_changed(how, monkeypatch):
    if how == "enable":
        cutlass_ops.enable()
    if how == "disabled":
        monkeypatch.setenv("CUTLASS_OPS_DISABLE", "unwrapping")
    compiled = torch.compile(weigh, backend="cutlass_ops" if how in ("backend", "disabled") else "inductor")

    assert is_unwrapped_by_stock(compiled, *inputs()) == (how in ("disabled", "stock"))


@torch.no_grad()
def test_enabling_outlasts_the_compile_that_it_came_in():
    with patches.applied("unwrapping"):
        cutlass_ops.enable()

    assert not is_unwrapped_by_stock(torch.compile(weigh), *inputs())


@torch.no_grad()
def test_a_part_that_is_replaced_is_read_again():
    model, x = fp8_layers(), torch.randn(2, 32, dtype=torch.bfloat16)
    compiled = torch.compile(model, backend="cutlass_ops")
    before = compiled(x)

    model[1].weight.scale = model[1].weight.scale * 2

    torch.testing.assert_close(compiled(x), 2 * before, rtol=0, atol=0)
    assert not is_unwrapped_by_stock(compiled, x)


@pytest.mark.parametrize("case", ["subclass result", "dynamic", "gradient"])
def test_other_graphs_go_the_stock_way(case):
    def function(x, flat):
        return flat * x if case == "subclass result" else flat.sin().a * x

    x, flat = torch.randn(3, requires_grad=case == "gradient"), pair(5)
    compiled = torch.compile(function, backend="cutlass_ops", dynamic=case == "dynamic")

    assert is_unwrapped_by_stock(compiled, x, flat)
    actual, expected = compiled(x, flat), function(x, flat)
    torch.testing.assert_close(getattr(actual, "b", actual), getattr(expected, "b", expected))
