"""An RMS norm that only our kernels read becomes `rms_norm`, which overlaps with them as Inductor's cannot."""

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.nodes import (
    CAST,
    as_matrix,
    aten,
    can_run_as_one,
    is_call,
    is_contiguous,
    readers_of,
    value,
)
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.norm import match_norm
from cutlass_ops.ops import rms_norm


def fuse(node: Node) -> Fusion | Skip | None:
    readers = readers_of(node) if is_call(node, aten.mul.Tensor, CAST) else []
    if not any(reader.target in LOWERINGS for reader in readers) or not (norm := match_norm(node)):
        return None
    x = value(norm.x)
    if reason := routing.why_disabled("norm") or norm.why_left_to_inductor():
        return Skip(reason)
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    if not all(reader.target in LOWERINGS for reader in readers):
        return Skip("something other than our kernels reads the result")
    if value(node).dtype != x.dtype or not is_contiguous(value(node)):
        return Skip("the result differs from the input in dtype or layout")
    if not can_run_as_one(norm.nodes):
        return Skip("a tensor is written, or the stream changes, between its steps")
    m, k = as_matrix(x)
    if reason := routing.why_stock_is_better("rms_norm", x.device, m=m, k=k):
        return Skip(reason)
    return Fusion([node], lambda graph: [graph.call(rms_norm.OP, norm.x, norm.weight, norm.eps, norm.adds_one)])
