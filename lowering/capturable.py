"""Compiles a function only if a CUDA graph of it would do all that it does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import exc
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering.backend import backend
from cutlass_ops.utils.errors import first_line

REFUSALS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)


class _NotCapturableError(Exception):
    pass


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """If it cannot be captured, a call raises one of `REFUSALS` before it has run anything."""
    return torch.compile(function, backend=_capturable, fullgraph=True)


def reason(refusal: Exception) -> str:
    inner = getattr(refusal, "inner_exception", None)
    if isinstance(inner, _NotCapturableError):
        return str(inner)
    return f"it does not compile as one graph ({first_line(refusal)})"


def _capturable(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    if len({value.device for value in values if isinstance(value, Tensor)}) > 1:
        raise _NotCapturableError("it uses more than one device")
    symbolic = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    if any(has_free_unbacked_symbols(value) for value in values if isinstance(value, symbolic)):
        raise _NotCapturableError("it reads a tensor's values on the host")
    if any(node.target is torch.ops.higher_order.cond for node in nodes):
        raise _NotCapturableError("it branches on a tensor's value")
    return backend(module, inputs)
