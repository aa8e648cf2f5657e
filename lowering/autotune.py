"""Tuning in the pass: the results overrule routing, and under mode="max-autotune" missing ones are measured."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node, map_arg

from cutlass_ops.kernels.runtime import dispatch, tuned
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.tuning_file import CONFIGS, OURS, STOCK
from cutlass_ops.lowering.nodes import arguments, aten, has_size_from_data, hints, is_call, value
from cutlass_ops.tuning import OPS
from cutlass_ops.tuning.calls import Call
from cutlass_ops.tuning.problems import Problem
from cutlass_ops.tuning.tuner import Tuner, route_for

_PLAIN = aten.mm.default, aten.addmm.default
_STOCK_OPS = {  # The stock that is timed stands for these nodes alone: not for FBGEMM's kernel, say, or for a bmm.
    "scaled_mm": (aten._scaled_mm.default, aten._scaled_mm_v2.default, aten._int_mm.default),
    "mm": _PLAIN,
    "mixed_mm": _PLAIN,
    "grouped_mm": (aten._grouped_mm.default, aten._scaled_grouped_mm.default, aten._scaled_grouped_mm_v2.default),
}

_offered: ContextVar[Node | None] = ContextVar("offered", default=None)
_tuner = Tuner()
_commanded: list[Tuner] = []  # Not per thread: a backward graph is compiled on autograd's.


def is_on() -> bool:
    # Inductor's deterministic mode forbids timings that decide the order of a sum.
    return is_commanded() or ((config.max_autotune or config.max_autotune_gemm) and not config.deterministic)


def is_commanded() -> bool:
    return bool(_commanded)


@contextmanager
def commanded(tuner: Tuner) -> Iterator[None]:
    """Has this tuner time every routing decision, in any mode. The calls' configs are left to the caller."""
    _commanded.append(tuner)
    try:
        yield
    finally:
        _commanded.pop()


@contextmanager
def offering(node: Node) -> Iterator[None]:
    """Names the stock node whose routing is being decided."""
    token = _offered.set(node)
    try:
        yield
    finally:
        _offered.reset(token)


def why_stock_won(
    op: str, device: torch.device, target: Target, sizes: dict[str, Any], is_present: bool, usual: str | None
) -> str | None:
    """Returns why stock stays by the tuning results, or without one `usual`. An absent card is never timed."""
    may_time = is_present and is_on()
    if op != "mixed_mm" and "bits" in sizes:  # Packed weights that are not fused run on our kernels too.
        return usual
    if op not in OPS or not (may_time or tuned.cards()) or (details := _details(op, _offered.get())) is None:
        return usual
    problem = Problem.of(op, sizes | details)
    if may_time:
        (_commanded[-1] if _commanded else _tuner).tune_problem(problem, device, target)
    found = route_for(problem, _card(target, is_present))
    if found is None or found["choice"] != STOCK:
        return None if found and found["choice"] == OURS else usual
    times = found.get("microseconds", {})
    figures = f": {times[STOCK]:.1f} µs against our {times[OURS]:.1f} µs" if {OURS, STOCK} <= set(times) else ""
    return f"tuning found stock faster on this card{figures}"


def tune_calls(nodes: Sequence[Node]) -> None:
    """Finds the best config for each call of our ops, with all that was folded into it."""
    if is_on() and not is_commanded():
        for call in filter(None, map(_call_of, nodes)):
            _tuner.tune_call(call)


def kept_config(node: Node, target: Target, is_present: bool) -> str | None:
    """Returns the tuned config's name, for the report. Calls that differ only in their strides are not told apart."""
    entries = tuned.entries(_card(target, is_present), CONFIGS).values()
    if not entries or (call := _call_of(node)) is None or (kernels := dispatch.choose(call.op, target).kernels) is None:
        return None
    alike = (entry for entry in entries if (entry.get("call"), entry.get("kernels")) == (str(call), kernels.family))
    return " or ".join(sorted({entry["choice"] for entry in alike if entry["choice"]})) or None


def _call_of(node: Node) -> Call | None:
    op: str = node.target._opname  # type: ignore[union-attr]
    if op not in OPS or has_size_from_data(node):
        return None
    given: Any = map_arg(arguments(node), value)  # type: ignore[arg-type]
    out = value(node)[0] if op == "decode_attention" else value(node)
    return Call.of(op, out.device, {**given, "out": out})


def _card(target: Target, is_present: bool) -> Target:
    """Returns the card whose results apply: for an absent one, the only tuned card of its architecture, if any."""
    alike = [card for card in tuned.cards() if card.arch == target.arch]
    return alike[0] if len(alike) == 1 and not is_present else target


def _details(op: str, node: Node | None) -> dict[str, Any] | None:
    """Returns what a timing must know beyond the sizes, or None if no timing can stand for the node."""
    # The patterns import routing, which imports this.
    from cutlass_ops.lowering.patterns.epilogue import match_epilogue
    from cutlass_ops.lowering.patterns.sdpa import is_fused_sdpa

    if op in ("dual_mm", "merged_mm"):
        return {}
    if node is None or not (is_fused_sdpa(node) if op == "decode_attention" else is_call(node, *_STOCK_OPS[op])):
        return None
    operands: Any = node.args[is_call(node, aten.addmm.default) :]
    a, b = map(value, operands[:2])
    if op in ("decode_attention", "mixed_mm"):
        return {"dtype": a.dtype}
    column_major_a, row_major_b = _is_strided(a, -1), _is_strided(b, -2)
    if op in ("mm", "scaled_mm"):  # Stock's int8 is always timed with the pass that scales it.
        epilogue = a.dtype != torch.int8 and bool(match_epilogue(node, None).folded)
        return {"column_major_a": column_major_a, "row_major_b": row_major_b, "epilogue": epilogue}
    return {"row_major_b": row_major_b} if a.ndim < b.ndim and not column_major_a else None


def _is_strided(operand: torch.Tensor, dim: int) -> bool:
    return hints(operand.stride())[dim] != 1 and hints(operand.shape)[dim] > 1
