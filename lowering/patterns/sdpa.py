"""The fused forms of SDPA, as both attention rewrites read and replace them."""

import math
import operator
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from cutlass_ops.kernels.runtime.limits import MAX_WIDE_HEAD_SIZE
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.lowerings.extern import OUTPUT_ORDER
from cutlass_ops.lowering.lowerings.in_order import IN_ORDER
from cutlass_ops.lowering.nodes import arguments, aten, hint, hints, is_call, is_contiguous, known, value
from cutlass_ops.ops.checks import FLOATS, HALF
from cutlass_ops.ops.decode_attention import MAX_QUERIES

_GPU_FLASH = aten._scaled_dot_product_flash_attention.default
_FUSED_FORMS = (
    _GPU_FLASH,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)


def is_fused_sdpa(node: Node) -> bool:
    return is_call(node, *_FUSED_FORMS)


def is_decode(node: Node) -> bool:
    """Returns whether a fused SDPA has few enough queries for `decode_attention`, at every size of the graph."""
    return known(value(arguments(node)["query"]).shape[-2] <= MAX_QUERIES)


@dataclass(frozen=True)
class AttentionCall:
    """The fused forms in one."""

    query: Node
    key: Node
    value: Node
    bias: Node | None
    dropout_p: float
    scale: float | None
    causal_from_last_key: bool  # as our ops' `causal`
    causal_from_first_key: bool
    output: Node | None  # what takes the result, if nothing reads the op's other outputs

    @staticmethod
    def of(node: Node) -> "AttentionCall":
        given = arguments(node)
        query, key = given["query"], given["key"]
        # SDPA's is_causal counts from the first key, but that of the GPU's flash op from the last.
        from_last = node.target is _GPU_FLASH or known(value(query).shape[-2] == value(key).shape[-2])
        return AttentionCall(
            query,
            key,
            given["value"],
            given.get("attn_bias", given.get("attn_mask")),
            given["dropout_p"],
            given["scale"],
            causal_from_last_key=given["is_causal"] and from_last,
            causal_from_first_key=given["is_causal"] and not from_last,
            output=only_output(node),
        )

    @property
    def is_causal(self) -> bool:
        return self.causal_from_first_key or self.causal_from_last_key

    def why_unsupported(self, takes_narrow_values: bool = False) -> str | None:
        """Returns why our op cannot take the call."""
        q = value(self.query)
        if self.output is None:
            return "a gradient is needed, or something else reads the log-sum-exp"
        if reason := why_operands_are_unsupported(
            q, value(self.key), value(self.value), self.scale, takes_narrow_values
        ):
            return reason
        if self.bias is not None and (value(self.bias).dtype not in FLOATS or value(self.bias).device != q.device):
            return "the mask is not bf16, fp16 or fp32 on the query's device"
        return None

    def folded(self, keys: Node, mask: Node | None) -> tuple[str, ...]:
        """Returns the names of what our op takes over when it is given these in place of the call's own."""
        is_folded = {
            "repeat_kv": keys is not self.key,
            "bool mask": mask is not None and value(mask).dtype not in FLOATS,
            "additive mask": mask is not None and value(mask).dtype in FLOATS,
            "is_causal": self.is_causal,
            "dropout": self.dropout_p != 0,
        }
        return tuple(name for name in is_folded if is_folded[name])


def why_operands_are_unsupported(
    q: Tensor, k: Tensor, v: Tensor, scale: object, takes_narrow_values: bool = False
) -> str | None:
    if q.ndim != 4:
        return "the query is not [batch, heads, tokens, head size]"
    batch, heads, _, head_size = hints(q.shape)
    if q.dtype not in HALF or k.dtype != q.dtype or v.dtype != q.dtype:
        return f"the inputs are {q.dtype}, not bf16 or fp16"
    if head_size % 8 != 0 or not 0 < head_size <= MAX_WIDE_HEAD_SIZE:
        return f"the head size is {head_size}, not a multiple of 8 up to {MAX_WIDE_HEAD_SIZE}"
    width = hint(v.shape[-1])
    is_narrow = takes_narrow_values and width % 8 == 0 and 0 < width < head_size
    if hints(k.shape) != (*hints(v.shape)[:-1], head_size if is_narrow else width):
        return "the keys and the values differ in shape"
    if hint(k.shape[0]) != batch or hint(k.shape[1]) == 0 or heads % hint(k.shape[1]) != 0:
        return "the keys' batch or heads do not match the query's"
    if scale is not None and not (isinstance(scale, (int, float)) and math.isfinite(scale)):
        return "the scale is not a finite constant"
    return None


def build_result(graph: Builder, attention: Node, output: Node) -> Node:
    """Returns the result of our op `attention`, in the layout of SDPA's `output`."""
    result = graph.call(operator.getitem, attention, 0)
    if is_contiguous(value(output)):
        return result
    # What follows was traced for SDPA's layout, in which the usual transpose and reshape cost nothing.
    strides = hints(value(output).stride())
    order = attention.meta[OUTPUT_ORDER] = [*sorted(range(3), key=lambda dim: -strides[dim]), 3]
    return graph.call(IN_ORDER, result, order)


def only_output(node: Node) -> Node | None:
    """Returns what takes the first result of a call, if nothing reads the others."""
    read = [user for user in node.users if user.users or user.target is not operator.getitem]
    return read[0] if len(read) == 1 and read[0].target is operator.getitem and read[0].args[1] == 0 else None
