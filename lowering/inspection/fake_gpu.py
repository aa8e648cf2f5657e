"""Compiles a graph that was traced elsewhere as if on a GPU, with fake tensors and no driver."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._guards import TracingContext
from torch._inductor import config
from torch.utils import _triton
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.lowering.inspection.floor import RATED
from cutlass_ops.lowering.nodes import aten
from cutlass_ops.lowering.patches.inspection.fake_driver import fake_driver
from cutlass_ops.lowering.patches.inspection.sdpa_backend import sdpa_replaced_by
from cutlass_ops.ops.checks import HALF

_GPU = torch.device("cuda", 0)
_SDPA = F.scaled_dot_product_attention
_FROM_DATA = (torch.tensor, torch.as_tensor)


def has_fake_gpu() -> bool:
    return torch.version.cuda is not None and _triton.has_triton_package()


def can_move_to_gpu(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Returns whether the graph can compile on fake CUDA tensors.

    Autograd needs a real driver, and constants and subgraphs are shared with the graph that will run.
    """
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    return (
        has_fake_gpu()
        and not any(x.is_cuda or (x.requires_grad and torch.is_grad_enabled()) for x in tensors)
        and not any(node.op in ("get_attr", "call_module") or node.target == "cpu" for node in module.graph.nodes)
    )


@contextmanager
def moved_to_gpu(module: fx.GraphModule, inputs: Sequence[Any], target: Target) -> Iterator[list[Any]]:
    """Changes `module` in place, and gives the inputs to compile it with."""
    for node in module.graph.nodes:
        _move_node(node)
    module.recompile()
    placeholders = module.graph.find_nodes(op="placeholder")
    with _without_running(target):
        with TracingContext.get().fake_mode:  # type: ignore[union-attr]
            moved = [
                _fake_on_gpu(node.meta["example_value"]) if isinstance(given, Tensor) else given
                for node, given in zip(placeholders, inputs, strict=True)
            ]
        yield moved


@contextmanager
def tracing_on_gpu(target: Target) -> Iterator[torch.device]:
    """Gives the device on which to make the fake tensors of a trace, which can then be compiled in the block."""
    with _without_running(target), sdpa_replaced_by(_hopper_attention):
        yield _GPU


@contextmanager
def _without_running(target: Target) -> Iterator[None]:
    driver = nullcontext() if torch.cuda.is_available() else fake_driver(target, RATED[target.arch][0])
    # The first two would run kernels at compile time. Compile workers would start for nothing, and can hang the exit.
    with driver, config.patch(joint_graph_constant_folding=False, shape_padding=False, compile_threads=1):
        yield


def _move_node(node: fx.Node) -> None:
    def move(argument: Any) -> Any:
        is_device = isinstance(argument, torch.device) or (isinstance(argument, str) and argument in ("cpu", "meta"))
        return _GPU if is_device else argument

    if node.target is not torch.amp._enter_autocast:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), move)  # type: ignore[misc, assignment]
    if node.target in _FROM_DATA and node.args:
        node.target, node.args, node.kwargs = _filled, (node.args[0], node.meta["example_value"].dtype), {}
    elif node.target in _device_constructors():
        node.update_kwarg("device", _GPU)
    if node.target is _SDPA:
        node.target = _hopper_attention


def _filled(data: Any, dtype: torch.dtype) -> Tensor:
    """Stands in for `torch.tensor`, which would really copy its numbers to the GPU."""
    if isinstance(data, Tensor):
        return data.to(dtype)
    if not isinstance(data, (list, tuple)):
        return torch.full((), data, dtype=dtype, device=_GPU)
    return torch.stack([_filled(item, dtype) for item in data]) if data else torch.empty(0, dtype=dtype, device=_GPU)


def _fake_on_gpu(tensor: Tensor) -> Tensor:
    if is_traceable_wrapper_subclass(tensor):
        return transform_subclass(tensor, lambda _, inner: _fake_on_gpu(inner))
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_GPU)


def _hopper_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Calls the op that SDPA would choose on an H100. With no driver, SDPA always takes its math backend."""
    is_fused = query.ndim == 4 and all(x.stride(-1) == 1 and x.shape[-1] % 8 == 0 for x in (query, key, value))
    takes_cudnn = is_fused and query.dtype in HALF and query.shape[-1] <= 256
    takes_efficient = is_fused and query.dtype in (*HALF, torch.float32) and not enable_gqa
    if not (takes_cudnn or takes_efficient):
        return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        dropped = torch.scalar_tensor(-65504.0 if takes_cudnn else -math.inf, dtype=query.dtype, device=_GPU)
        attn_mask = torch.where(attn_mask, torch.zeros_like(dropped), dropped)
    op = aten._scaled_dot_product_cudnn_attention if takes_cudnn else aten._scaled_dot_product_efficient_attention
    return op(query, key, value, attn_mask, False, dropout_p, is_causal, scale=scale)[0]
