"""Runs the stock ops that a rewrite replaced, uncompiled: as they are, or with their roundings disturbed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering.nodes import (
    CAST,
    arguments,
    aten,
    is_call,
    is_pointwise,
    is_view,
    is_woq_int8_matmul,
    name_arguments,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.block_scales import are_in_blocks
from cutlass_ops.lowering.patterns.grouped_call import GroupedCall
from cutlass_ops.lowering.patterns.sdpa import is_fused_sdpa
from cutlass_ops.ops import scaled_mm
from cutlass_ops.ops.checks import FLOATS, FP8

# Given a result, and the relative error that its op may make, returns what stands in for it.
Disturb = Callable[[Tensor, float], Tensor]

_EXACT = (
    aten.clone.default, aten.index.Tensor, aten.index_put.default, aten.embedding.default, aten.cat.default,
    aten.full.default, aten.scalar_tensor.default, aten.constant_pad_nd.default, aten.where.self, aten.abs.default,
    aten.neg.default, aten.amax.default, aten.amin.default, aten.clamp_min.default, aten.clamp_max.default,
    aten.relu.default, aten.round.default, aten.histc.default,
)  # fmt: skip
_FP32_ERROR = 2**-16  # of a long sum in another order, or of a GPU's approximate `exp` or `tanh`
_TANH_ERROR = 2**-11
_FP8_SUM_ERROR = 2**-10  # FP8 tensor cores keep about 14 bits of a sum,
_FAST_SUM_ERROR = 2**-6  # and with fast accumulation they lose the rest at every step of K.
_LARGEST_MASK_FILL = -65504.0


def run_anywhere(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the op, or its reference for a rowwise or blockwise FP8 matmul on a CPU, which may have none."""
    given = name_arguments(op, args, kwargs) if op is aten._scaled_mm.default else None
    if given and given["self"].is_cpu and given["scale_result"] is None:
        a, b, scale_a, scale_b, bias = (given[name] for name in ("self", "mat2", "scale_a", "scale_b", "bias"))
        is_rowwise = scale_a.shape == (len(a), 1) and scale_b.shape == (1, b.shape[1])
        if is_rowwise or are_in_blocks(a, b, scale_a, scale_b):
            return scaled_mm.OPERATOR.reference(a, b, scale_a, scale_b, bias, out_dtype=given["out_dtype"] or a.dtype)
    return op(*args, **kwargs)


class RunsAnywhere(TorchDispatchMode):
    """Every op in the block runs through `run_anywhere`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or dynamo would trace nothing under this mode.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if any(map(is_traceable_wrapper_subclass, tree_leaves((args, kwargs)))):
            return NotImplemented  # The subclass comes back with ops on its plain tensors.
        return self.run(op, args, kwargs)

    def run(self, op: torch._ops.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        return run_anywhere(op, args, kwargs)


def run_stock(graph: Graph, inputs: Sequence[Any], disturb: Disturb | None = None) -> list[Tensor]:
    """Returns the graph's outputs, with NaN wherever PyTorch promises no value."""
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    last_reader = {source: node for node in graph.nodes for source in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "call_function":
            result = _run(node, values.__getitem__)
            values[node] = _disturbed(node, result, disturb) if disturb else result
            for source in node.all_input_nodes:
                if last_reader[source] is node:
                    del values[source]
    return [values[node] for node in graph.output_node().args[0]]  # type: ignore[index, union-attr]


def _run(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args: Any = map_arg(node.args, value_of)
    kwargs: Any = map_arg(node.kwargs, value_of)
    if is_woq_int8_matmul(node):
        product = kwargs["x"] @ kwargs["weight"].to(kwargs["x"].dtype).T * kwargs["scales"].flatten()
        has_shape = same_shape(value(node).shape[:-1], value(arguments(node)["x"]).shape[:-1])
        return product if has_shape else product.reshape(args[-1])  # The function has also taken over a reshape.
    if is_call(node, aten.sort.default, aten.sort.stable):  # Any order of equal keys is right; ours is the stable one.
        given = name_arguments(node.target, args, kwargs)  # type: ignore[arg-type]
        return given["self"].sort(dim=given["dim"], descending=given["descending"], stable=True)
    result = run_anywhere(node.target, args, kwargs)
    if (call := GroupedCall.of(node)) and call.offs is not None:
        return _without_unwritten(result, value_of(call.a), value_of(call.b), value_of(call.offs))
    if is_fused_sdpa(node) and (mask := arguments(node).get("attn_bias", arguments(node).get("attn_mask"))):
        # Each of SDPA's backends has its own answer for a query that sees no key.
        result[0].masked_fill_(value_of(mask).amax(-1, keepdim=True) <= _LARGEST_MASK_FILL, torch.nan)
    return result


def _without_unwritten(result: Tensor, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    ends = [0, *offs.tolist()]
    if a.ndim < b.ndim:
        result[ends[-1] :] = torch.nan
    elif a.ndim > b.ndim:
        result[:, ends[-1] :] = torch.nan
    else:
        result[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
    return result


def _disturbed(node: Node, result: Any, disturb: Disturb) -> Any:
    if is_fused_sdpa(node):
        return _disturbed_tensor(node, result[0], disturb), *result[1:]
    is_rounded = isinstance(result, Tensor) and result.dtype in FLOATS and not is_view(node)
    if not is_rounded or is_call(node, *_EXACT) or (is_call(node, CAST) and result.dtype == torch.float32):
        return result
    return _disturbed_tensor(node, result, disturb)


def _disturbed_tensor(node: Node, result: Tensor, disturb: Disturb) -> Tensor:
    error = max(torch.finfo(result.dtype).eps, _TANH_ERROR if is_call(node, aten.tanh.default) else _FP32_ERROR)
    reads_fp8 = any(getattr(source.meta.get("val"), "dtype", None) in FP8 for source in node.all_input_nodes)
    if reads_fp8 and result.is_cuda and not is_pointwise(node):
        is_fast = isinstance(node.target, torch._ops.OpOverload) and arguments(node).get("use_fast_accum")
        error = max(error, _FAST_SUM_ERROR if is_fast else _FP8_SUM_ERROR)
    return disturb(result, error)
