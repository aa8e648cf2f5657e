"""Experts that all take every token, scaled by a score that is zero unless the token chose them, as in Llama 4.

A row of zeros stays zero through both matmuls and the gate, so only the chosen pairs add to the sum over the experts.
"""

import math
from dataclasses import dataclass

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPE_LIKE,
    arguments,
    aten,
    can_run_as_one,
    constant_of,
    first_input,
    hint,
    hints,
    is_call,
    is_contiguous,
    is_output,
    is_tensor,
    is_unchanged_at,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.axes import Axis, Indexed
from cutlass_ops.lowering.patterns.batched_matmul import bmm_operands
from cutlass_ops.lowering.patterns.counting_sort import MAX_COUNTED
from cutlass_ops.lowering.patterns.expert_ids import IS_TOPK
from cutlass_ops.lowering.patterns.grouped_gate import match_gate
from cutlass_ops.lowering.patterns.steps import is_float_cast
from cutlass_ops.ops.checks import HALF

_STEPS_OF_BMM = (aten.bmm.default, CAST, aten.unsqueeze.default, aten.mul.Tensor, aten.sum.dim_IntList)
_WEIGHTS_A_PAIR = 128  # Beyond MAX_COUNTED, the sort is still cheap beside an expert with so many for each pair.


@dataclass(frozen=True)
class DenseExperts:
    """`total` is `sum(gate(scores.T[..., None] * tokens @ gate_up) @ down, 0)`, and `node` the first matmul."""

    node: Node
    tokens: Node
    ids: Node
    chosen: Node  # like the ids; `scoring` makes their scores of it
    scoring: tuple[Node, ...]
    rows: Node  # the scaled tokens
    gate_up: Node
    activation: str
    gate: Gate
    down: Node
    total: Node

    @staticmethod
    def of(node: Node) -> "DenseExperts | None":
        if (operands := bmm_operands(node)) is None or (scaled := _scaled_tokens(operands[0])) is None:
            return None
        if (gated := match_gate(node)) is None or (second := _next_matmul(gated[2])) is None:
            return None
        if (total := _sum_over_experts(second[0])) is None:
            return None
        return DenseExperts(node, *scaled, operands[1], *gated[:2], second[1], total)

    def why_stay(self) -> str | None:
        if reason := routing.why_disabled("dense_experts"):
            return reason
        if config.emulate_precision_casts:
            return "emulate_precision_casts keeps the rounding of each step"
        dtype, (experts, k, n) = value(self.node).dtype, hints(value(self.gate_up).shape)
        if dtype not in HALF:
            return f"the operands are {dtype}, not bf16 or fp16"
        if any(value(each).dtype != dtype for each in (self.tokens, self.rows, self.down, self.total)):
            return "the dtype changes between the experts' steps"
        if not all(isinstance(size, int) for size in (value(self.gate_up).shape[0], value(self.ids).shape[1])):
            return "the number of experts is dynamic"
        pairs, limit = hint(value(self.ids).numel()), max(MAX_COUNTED, k * n // _WEIGHTS_A_PAIR)
        if pairs == 0 or pairs + experts > limit:
            return f"there are no rows, or more than {limit} rows and experts to sort"
        inputs = self.tokens, self.chosen, self.ids, self.gate_up, self.down
        if not can_run_as_one([self.node, self.total]) or not is_unchanged_at(self.total, inputs):
            return "a tensor is written, or the stream changes, between its steps"
        return routing.why_operand_would_be_stored(self.node, self.gate_up, self.down) or routing.why_stock_is_better(
            "grouped_mm", value(self.node).device, m=pairs, n=n, k=k, groups=experts, dtype=dtype, fast_accum=False
        )


def _scaled_tokens(operand: Node) -> tuple[Node, Node, Node, tuple[Node, ...], Node] | None:
    """Reads `[experts, tokens, K]` as the fields from `tokens` to `rows`."""
    expert, token, column = map(Axis.of, ("expert", "token", "column"), value(operand).shape)
    if (start := Indexed.of(operand, expert, token, column)) is None:
        return None
    *_, rows = start.sources()
    if not is_call(rows.node, aten.mul.Tensor) or not all(map(is_tensor, rows.node.args)):
        return None
    factors = [rows.operand(each) for each in rows.node.args]  # type: ignore[arg-type]
    for repeated, scores in (factors, factors[::-1]):
        tokens, scattered = _before_repeat(repeated, token, column), _scatter_of(scores, token, expert)
        if tokens and scattered:
            return tokens, *scattered, rows.node
    return None


def _before_repeat(rows: Indexed, token: Axis, column: Axis) -> Node | None:
    """Returns the tensor that holds each token once."""
    for each in rows.sources():
        if each.is_over(token, column):
            return each.node
    if not is_call(each.node, aten.repeat.default) or [axis.name for axis in each.axes[:1]] != ["expert"]:
        return None
    _, *others = arguments(each.node)["repeats"]
    is_whole = all(count == 1 for count in others) and each.is_over(each.axes[0], token, column)
    return first_input(each.node) if is_whole and Indexed.of(first_input(each.node), token, column) else None


def _scatter_of(scores: Indexed, token: Axis, expert: Axis) -> tuple[Node, Node, tuple[Node, ...]] | None:
    """Returns the ids, the values at them, and the steps after the scatter, if those leave zero everywhere else."""
    steps: list[Node] = []
    while True:
        *_, scores = scores.sources()
        if not (is_float_cast(scores.node) or is_call(scores.node, aten.sigmoid.default)):
            break
        steps.insert(0, scores.node)
        scores = scores.operand(first_input(scores.node))
    if not is_call(scores.node, aten.scatter.src) or scores != Indexed.of(scores.node, token, expert):
        return None
    given, shape = arguments(scores.node), value(scores.node).shape
    zero = {0: 0, 1: -math.inf}.get(sum(step.target is aten.sigmoid.default for step in steps), math.nan)
    if len(shape) != 2 or given["dim"] not in (1, -1) or constant_of(given["self"]) != zero:
        return None
    ids, chosen = given["index"], given["src"]
    fits = same_shape(value(ids).shape[:1], shape[:1]) and same_shape(value(chosen).shape, value(ids).shape)
    is_by_token = Axis.of(expert.name, shape[1]) == expert
    return (ids, chosen, tuple(steps)) if fits and is_by_token and _differ_in_each_row(ids) else None


def _differ_in_each_row(ids: Node) -> bool:
    """A scatter keeps one of two equal ids, where a sum over the pairs would count both."""
    is_topk = is_output(ids, 1, aten.topk.default) and arguments(first_input(ids))["dim"] in (1, -1)
    return is_topk or IS_TOPK in ids.meta


def _next_matmul(hidden: Node) -> tuple[Node, Node] | None:
    """Returns the `bmm` that is the only reader of these rows, and its weights."""
    node: Node | None = hidden
    while node and is_call(node := only_user(node), *_STEPS_OF_BMM):
        assert node is not None
        if operands := bmm_operands(node):
            rows, weights = operands
            while rows is not hidden and is_float_cast(rows):
                rows = first_input(rows)
            return (node, weights) if rows is hidden else None
    return None


def _sum_over_experts(rows: Node) -> Node | None:
    node = only_user(rows)
    while node and is_call(node, *RESHAPE_LIKE):
        node = only_user(node)
    if node is None or not is_call(node, aten.sum.dim_IntList) or not is_contiguous(value(node)):
        return None
    given = arguments(node)
    is_first_dim = list(given["dim"] or ()) in ([0], [-3]) and not given["keepdim"]
    return node if is_first_dim and same_shape(value(given["self"]).shape, value(rows).shape) else None
