"""Carries the pass's decisions, and the wrapper that comes of them, into the log and the reports that are open."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch._inductor.graph import GraphLowering
from torch.fx import Graph, Node, map_arg

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.inspection import checking
from cutlass_ops.lowering.inspection.drawing import draw
from cutlass_ops.lowering.inspection.history import History
from cutlass_ops.lowering.inspection.origins import module_of, source_of
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.nodes import FOLDED, REPLACES, arguments, has_size_from_data, is_tensor, op_name, value
from cutlass_ops.lowering.patterns.masks import is_part_of_sdpa
from cutlass_ops.report import Report, Routed, Shapes, Skipped

log = logging.getLogger("cutlass_ops")

# Not per thread: a backward graph is compiled on autograd's.
_open_reports: list[Report] = []
_lock = threading.Lock()
_their_code_hook: Callable[[str], None] | None = None
# The wrapper of a graph that was compiled without our pass belongs in no report.
_this_thread = threading.local()


@contextmanager
def record(check: bool = False) -> Iterator[Report]:
    global _their_code_hook
    report = Report()
    with _lock:
        if not _open_reports:
            _their_code_hook, GraphLowering.save_output_code = GraphLowering.save_output_code, note_code
        _open_reports.append(report)
    try:
        with checking.switched_on() if check else nullcontext():
            yield report
    finally:
        with _lock:
            _open_reports[:] = [other for other in _open_reports if other is not report]
            if not _open_reports:
                GraphLowering.save_output_code = _their_code_hook


def is_on() -> bool:
    return bool(_open_reports)


def note_code(code: str) -> None:
    if vars(_this_thread).pop("awaits_code", False):
        for report in _open_reports:
            report.code += code
    if _their_code_hook is not None:
        _their_code_hook(code)


class GraphNotes:
    """What the pass does to one graph. It costs next to nothing unless a report, the log or the check mode asks."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._reports = list(_open_reports)
        self._is_checked = checking.is_on() and not routing.why_nothing_is_routed()
        self._is_read = bool(self._reports) or log.isEnabledFor(logging.INFO)
        self._history = History(graph) if self._reports or self._is_checked else None
        self._before = _text(graph) if self._reports else ""
        self._skipped: dict[Node, Skipped] = {}
        self._unfused: list[Skipped] = []

    def watching(self) -> AbstractContextManager[None]:
        return self._history.watching() if self._history else nullcontext()

    def changed(self, added: Sequence[Node] = ()) -> None:
        if self._history:
            self._history.changed(added)

    def skipped(self, node: Node, reason: str) -> None:
        if not self._is_read:
            return
        if is_part_of_sdpa(node) and "attention" not in op_name(node):  # One piece stands for the whole call.
            op, shapes = "aten.scaled_dot_product_attention", {}
        else:
            op, shapes = op_name(node), _shapes(node)
        self._skipped[node] = Skipped(op, shapes, reason, source_of(node), module_of(node))

    def unfused(self, fusion: str, node: Node, reason: str) -> None:
        if self._is_read:
            self._unfused.append(Skipped(fusion, _shapes(node), reason, source_of(node), module_of(node)))

    def finish(self, calls: list[Node]) -> None:
        """Reports the graph and adds its checks. `calls` are all those of our ops, by hand or not."""
        if self._is_read:
            self._tell(calls)
        if self._history and self._is_checked:
            checking.add_checks(self._history, self._reports)

    def _tell(self, calls: list[Node]) -> None:
        # A fusion may have taken what a rewrite left.
        skipped = {node: note for node, note in self._skipped.items() if not node._erased}
        is_detailed = self._reports or log.isEnabledFor(logging.DEBUG)
        routed = {node: self._describe(node) for node in calls} if is_detailed else {}
        for call in routed.values():
            log.debug("%s: routed to %s (%s)", call.source, call.op, ", ".join((call.kernel, *call.folded)))
        for note in skipped.values():
            log.debug("%s: %s is left to stock: %s", note.source, note.op, note.reason)
        for note in self._unfused:
            log.debug("%s: %s is not fused: %s", note.source, note.op, note.reason)
        log.info("compiled a graph: %d routed, %d left to stock", len(calls), len(skipped))
        if not self._reports or not self._history:
            return
        after, drawing = _text(self._graph), draw(self._history, routed, skipped)
        _this_thread.awaits_code = True
        for report in self._reports:
            report.rewrites += routed.values()
            report.skipped += skipped.values()
            report.unfused += self._unfused
            report.before += self._before
            report.after += after
            report.drawings.append(drawing)
            report.graphs += 1

    def _describe(self, node: Node) -> Routed:
        lowering = LOWERINGS[node.target]
        replaces, folded = node.meta.get(REPLACES), node.meta.get(FOLDED, ())
        if has_size_from_data(node):
            kernel = "chosen at run time"
        else:
            problem = lowering.problem(map_arg(arguments(node), value))  # type: ignore[arg-type]
            device = value(node.all_input_nodes[0]).device
            config = routing.tuned_config(node, device)
            kernel = routing.kernel_name(lowering.name, device, **problem) + f", tuned to {config}" * bool(config)
        return Routed(lowering.name, replaces, _shapes(node), folded, kernel, source_of(node), module_of(node))


def _shapes(node: Node) -> Shapes:
    given: dict[str, object] = {}
    for name, argument in arguments(node).items():
        is_list = isinstance(argument, (list, tuple))
        given |= {f"{name}.{index}": item for index, item in enumerate(argument)} if is_list else {name: argument}
    return {
        name: tuple(size if isinstance(size, int) else str(size) for size in value(argument).shape)
        for name, argument in given.items()
        if is_tensor(argument)
    }


def _text(graph: Graph) -> str:
    source = graph.python_code("self", verbose=True, include_stride=True, include_device=True).src
    return source.strip() + "\n\n"
