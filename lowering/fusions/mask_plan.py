"""A mask that several decode attentions share is searched for its live tiles once."""

from functools import partial

from torch.fx import Node

from cutlass_ops.kernels.runtime.limits import MAX_HEAD_SIZE
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.lowerings.extern import OUTPUT_ORDER
from cutlass_ops.lowering.nodes import FOLDED, REPLACES, arguments, aten, can_run_as_one, hint, is_call, known, value
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.ops import decode_attention, plan_mask
from cutlass_ops.ops.checks import FP8

_PLANS = "cutlass_ops_plans"  # a key of a mask's meta: its plan for each kind of call


def fuse(node: Node) -> Fusion | Skip | None:
    if (kind := _kind(node)) is None or not routing.fuses_layers(value(mask := arguments(node)["mask"]).device):
        return None
    plan = mask.meta.get(_PLANS, {}).get(kind)
    if plan is None and not any(user > node and _kind(user) == kind for user in mask.users):
        return None
    if reason := routing.why_disabled("mask_plan"):
        return Skip(reason)
    plan = plan if plan and can_run_as_one([plan, node]) else None
    return Fusion([node], partial(_build, node, kind, plan), (*node.meta.get(FOLDED, ()), "shared mask plan"))


def _kind(node: Node) -> tuple[object, ...] | None:
    """Returns what calls must agree in to share a plan, or None if this one cannot."""
    if not is_call(node, decode_attention.OP):
        return None
    given = arguments(node)
    if given["mask"] is None or any(
        given[name] is not None for name in ("seqlens", "page_table", "window", "mask_plan")
    ):
        return None
    mask, q, k = (value(given[name]) for name in ("mask", "q", "k"))
    if k.dtype in FP8 or hint(q.shape[3]) > MAX_HEAD_SIZE or (mask.ndim >= 3 and not known(mask.shape[-3] == 1)):
        return None
    return given["mask"], bool(given["causal"]), str((q.shape[0], q.shape[2], k.shape[2]))


def _build(node: Node, kind: tuple[object, ...], plan: Node | None, graph: Builder) -> list[Node]:
    given = arguments(node)
    if plan is None:
        sizes = [graph.size(given["k"], 0), 1, graph.size(given["q"], 2), graph.size(given["k"], 2)]
        plan = graph.call(plan_mask.OP, graph.call(aten.expand.default, given["mask"], sizes), bool(given["causal"]))
        plan.meta |= {REPLACES: "each layer's own plan", FOLDED: ()}
        given["mask"].meta.setdefault(_PLANS, {})[kind] = plan
    call = graph.call(decode_attention.OP, *(given | {"mask_plan": plan}).values())
    if OUTPUT_ORDER in node.meta:
        call.meta[OUTPUT_ORDER] = node.meta[OUTPUT_ORDER]
    return [call]
