"""The check mode: after each rewrite's results, the graph calls an op that compares them with stock's.

The ops go in when the pass is over, so they change none of its decisions, and they see what the compiled kernels
really read and wrote. Each check starts from the real inputs, so one wrong kernel makes one check fail.
A last check compares the outputs of the whole graph.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.lowering.inspection import tolerance
from cutlass_ops.lowering.inspection.history import History
from cutlass_ops.lowering.inspection.origins import module_of, source_of
from cutlass_ops.lowering.inspection.regions import Region, regions
from cutlass_ops.lowering.inspection.stock import Disturb, run_stock
from cutlass_ops.lowering.inspection.whole_graph import whole_graph
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.nodes import (
    FOLDED,
    REPLACES,
    aten,
    first_input,
    is_pointwise,
    is_tensor,
    is_view,
    known,
    readers_of,
    value,
)
from cutlass_ops.ops.checks import HALF
from cutlass_ops.report import Checked, MismatchError, Report
from cutlass_ops.utils.errors import first_line

log = logging.getLogger("cutlass_ops")

_open_blocks: list[object] = []  # Not per thread: a backward graph runs on autograd's.
_CHECKS: list["_Check"] = []  # Compiled code names a check by its place here, so it never enters a graph cache.


def is_on() -> bool:
    return bool(_open_blocks) or settings.check()


@contextmanager
def switched_on() -> Iterator[None]:
    _open_blocks.append(object())
    try:
        yield
    finally:
        _open_blocks.pop()


def add_checks(history: History, reports: Sequence[Report]) -> None:
    """Gives the reports a record for each rewrite, which fills as the graph runs."""
    graph, found = history.graph, regions(history)
    checks = [_Check(region, _record_of(region)) for region in found]
    for report in reports:
        report.checked += [check.record for check in checks]
    if found and (whole := whole_graph(history)):
        found.append(whole)
        checks.append(_OutputCheck(whole, reports))
    token = None
    runnable = [(check, region) for check, region in zip(checks, found, strict=True) if not region.why_unchecked]
    for check, region in sorted(runnable, key=lambda pair: max([*pair[1].results, *pair[1].inputs])):
        tensors = [node for node in region.inputs if is_tensor(node)]
        sizes = [node for node in region.inputs if not is_tensor(node)]
        place = max([*region.results, *region.inputs]).next
        while place.target is _CHECK or place is token:
            place = place.next
        with graph.inserting_before(place):
            if token is None:
                # Every check claims to write this tensor, which keeps them in the graph and in this order.
                like = value(region.results[0])
                token = graph.call_function(aten.full.default, ([1], 0), {"dtype": torch.int32, "device": like.device})
                with V.fake_mode:
                    token.meta["val"] = torch.full([1], 0, dtype=torch.int32, device=like.device)
            graph.call_function(_CHECK, (token, len(_CHECKS), region.results, tensors, sizes)).meta["val"] = None
        _CHECKS.append(check)
    graph.lint()


def _record_of(region: Region) -> Checked:
    named = region.calls[-1] if region.calls else region.results[0]
    op = " + ".join(LOWERINGS[call.target].name for call in region.calls) or named.meta[REPLACES]
    return Checked(op, named.meta.get(FOLDED, ()), source_of(named), module_of(named))


class _Check:
    _tolerances = staticmethod(tolerance.tolerances)
    _distance: Callable[[Tensor, Tensor, Tensor], tolerance.Distance] = staticmethod(tolerance.distance)

    def __init__(self, region: Region, record: Checked) -> None:
        self.record = record
        self._stock = region.stock
        self._may_be_unrounded = list(map(_may_be_unrounded, region.inputs))
        if region.why_unchecked:
            self._give_up(region.why_unchecked)

    def run(self, ours: Sequence[Tensor], tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        given = {True: iter(tensors), False: iter(sizes)}
        inputs = [_as_traced(next(given[is_tensor(x)]), x) for x in self._stock.find_nodes(op="placeholder")]

        def run_disturbed(disturb: Disturb) -> list[Tensor]:
            moved = zip(inputs, self._may_be_unrounded, strict=True)
            return run_stock(
                self._stock, [disturb(x, torch.finfo(x.dtype).eps) if may else x for x, may in moved], disturb
            )

        try:
            stock = run_stock(self._stock, inputs)
            tolerances = self._tolerances(run_disturbed, stock)
        except (RuntimeError, TypeError, ValueError) as error:
            self._give_up(f"the stock ops do not run here: {first_line(error)}")
            return

        worst = max(map(self._distance, ours, stock, tolerances), key=lambda distance: distance.share)
        self.record.runs += 1
        self.record.worst = max(self.record.worst, worst.share)
        if worst.share > 1:
            self._fail(worst.detail)
        log.debug("%s agrees with stock, at %.2f of the tolerance", self.record.name, worst.share)

    def _fail(self, detail: str) -> None:
        self.record.mismatch = detail
        raise MismatchError(self.record)

    def _give_up(self, reason: str) -> None:
        if not self.record.why_unchecked:
            log.warning("%s is not checked: %s", self.record.name, reason)
        self.record.why_unchecked = reason


class _OutputCheck(_Check):
    """Compares the outputs of a whole graph by their rows. Its record joins the reports only if they disagree."""

    _tolerances = staticmethod(tolerance.spreads_of_a_graph)
    _distance = staticmethod(tolerance.row_distance)

    def __init__(self, region: Region, reports: Sequence[Report]) -> None:
        super().__init__(region, Checked("the graph's output", (), source_of(max(region.results)), ""))
        self._reports = reports

    def _fail(self, detail: str) -> None:
        for report in self._reports if not self.record.mismatch else ():
            report.checked.append(self.record)
        super()._fail(detail)


def _may_be_unrounded(node: Node) -> bool:
    """Returns whether stock may have read this 16-bit value in fp32, as Inductor does within a kernel."""
    if not is_tensor(node) or value(node).dtype not in HALF:
        return False
    while is_view(node):
        node = first_input(node)
    return is_pointwise(node) and not any(reader.target in LOWERINGS for reader in readers_of(node))


def _as_traced(given: Any, placeholder: Node) -> Any:
    """Returns the tensor with the innermost dimension that it was traced with, which a stock op may need."""
    if not is_tensor(placeholder):
        return given
    traced = value(placeholder)
    dims = [dim for dim in range(given.ndim) if given.shape[dim] > 1 and known(traced.stride(dim) == 1)]
    if not dims or given.stride(dims[-1]) == 1:
        return given
    return given.movedim(dims[-1], -1).contiguous().movedim(-1, dims[-1])


def _run(token: Tensor, index: int, ours: list[Tensor], tensors: list[Tensor], sizes: list[int]) -> None:
    if not is_on() or (token.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if token.is_cuda:
        torch.cuda.synchronize(token.device)  # A fault of our kernel must not pass for one of the stock ops.
    with torch.no_grad(), torch._C._DisableAutocast():
        _CHECKS[index].run(ours, tensors, sizes)


_LIBRARY = torch.library.Library("cutlass_ops", "FRAGMENT")
_LIBRARY.define(
    "_check(Tensor(a!) token, int index, Tensor[] ours, Tensor[] tensors, SymInt[] sizes) -> ()",
    tags=(torch.Tag.flexible_layout,),
)
_LIBRARY.impl("_check", _run, "CompositeExplicitAutograd")
_CHECK = torch.ops.cutlass_ops._check.default
torch.library.register_fake(_CHECK, lambda *arguments: None, lib=_LIBRARY)


@register_lowering(_CHECK, type_promotion_kind=None)
def _lower(*arguments: Any) -> Any:
    V.graph.disable_cudagraphs_reason = "cutlass_ops is checking its rewrites, and reads their results on the host"
    return fallback_handler(_CHECK, add_to_fallback_set=False)(*arguments)
