"""Carries the pass's decisions, and the wrapper that comes of them, into the log and the reports that are open."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from traceback import StackSummary
from typing import Any

import torch
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.inspection import checking
from cutlass_ops.lowering.inspection.advice import advice_for
from cutlass_ops.lowering.inspection.drawing import draw
from cutlass_ops.lowering.inspection.floor import floor_us
from cutlass_ops.lowering.inspection.history import History
from cutlass_ops.lowering.inspection.launches import launches_by_layer
from cutlass_ops.lowering.inspection.leftovers import stock_calls, why_left
from cutlass_ops.lowering.inspection.origins import innermost_line, module_of, source_of
from cutlass_ops.lowering.inspection.sizes import shown, sized
from cutlass_ops.lowering.inspection.work import Meter, kind_of, named_arguments, operator_of
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.nodes import FOLDED, REPLACES, has_size_from_data, is_tensor, op_name, value
from cutlass_ops.lowering.patches.inspection.graph_breaks import watching_breaks
from cutlass_ops.lowering.patterns.masks import is_part_of_sdpa
from cutlass_ops.report import Break, Report, Routed, Shapes, Skipped
from cutlass_ops.report.words import abbreviated

log = logging.getLogger("cutlass_ops")

# Not per thread: a backward graph is compiled on autograd's.
_open_reports: list[Report] = []
_lock = threading.Lock()
_hooks = ExitStack()
_their_code_hook: Callable[[str], None] | None = None
# The wrapper of a graph that was compiled without our pass belongs in no report.
_this_thread = threading.local()
_layers: ContextVar[Sequence[str]] = ContextVar("layers", default=())


@contextmanager
def record(check: bool = False) -> Iterator[Report]:
    global _their_code_hook
    report = Report()
    with _lock:
        if not _open_reports:
            _their_code_hook, GraphLowering.save_output_code = GraphLowering.save_output_code, note_code
            _hooks.callback(setattr, GraphLowering, "save_output_code", _their_code_hook)
            _hooks.enter_context(watching_breaks(_note_break))
        _open_reports.append(report)
    try:
        with checking.switched_on() if check else nullcontext():
            yield report
    finally:
        with _lock:
            _open_reports[:] = [other for other in _open_reports if other is not report]
            if not _open_reports:
                _hooks.close()


def is_on() -> bool:
    return bool(_open_reports)


@contextmanager
def standing_for(layers: Sequence[str]) -> Iterator[None]:
    """Counts each graph of the block once for each of the layers, named by their paths, that will run its code."""
    token = _layers.set(layers)
    try:
        yield
    finally:
        _layers.reset(token)


def note_code(code: str) -> None:
    if (device := vars(_this_thread).pop("awaits_code", None)) and _open_reports:
        counts, repeats = launches_by_layer(V.graph, routing.target_for(device)), len(_layers.get())
        by_layer = [counts.total()] * repeats or [count for layer, count in counts.items() if layer]
        for report in _open_reports:
            report.code += code
            report.launches += counts.total() * (repeats or 1)
            report.layer_launches += by_layer
    if _their_code_hook is not None:
        _their_code_hook(code)


def _note_break(stack: StackSummary, cause: str, advice: str, skips_function: bool) -> None:
    """Dynamo meets a break again in each function on the way to it."""
    found = Break(innermost_line("".join(stack.format())), cause, advice, skips_function)
    for report in _open_reports:
        same = [each for each in report.breaks if (each.source, each.cause) == (found.source, cause)]
        if not same:
            report.breaks.append(found)
        elif skips_function:
            report.breaks[report.breaks.index(same[0])] = found


class GraphNotes:
    """What the pass does to one graph. It costs next to nothing unless a report, the log or the check mode asks."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._reports = list(_open_reports)
        self._is_checked = checking.is_on() and not routing.why_nothing_is_routed()
        self._is_read = bool(self._reports) or log.isEnabledFor(logging.INFO)
        self._history = History(graph) if self._reports or self._is_checked else None
        self._before = _text(graph) if self._reports else ""
        self._reasons: dict[Node, str] = {}
        self._unfused: list[Skipped] = []

    def watching(self) -> AbstractContextManager[None]:
        return self._history.watching() if self._history else nullcontext()

    def changed(self, added: Sequence[Node] = ()) -> None:
        if self._history:
            self._history.changed(added)

    def skipped(self, node: Node, reason: str) -> None:
        self._reasons[node] = reason

    def unfused(self, fusion: str, node: Node, reason: str) -> None:
        if self._is_read:
            self._unfused.append(Skipped(fusion, _shapes(node), reason, **_origin(node)))

    def finish(self) -> None:
        """Reports the graph and adds its checks."""
        if self._is_read:
            self._tell()
        if self._history and self._is_checked:
            checking.add_checks(self._history, self._reports)

    def _tell(self) -> None:
        meter = Meter(self._graph)
        routed = {node: _routed(node, meter) for node in self._graph.nodes if operator_of(node)}
        # A fusion may have taken what a rewrite left.
        left = stock_calls(self._graph, [node for node in self._reasons if not node._erased])
        skipped = {
            node: _skipped(node, self._reasons.get(node) or why_left(node), _cost(parts, meter))
            for node, parts in left.items()
        }
        for call in routed.values():
            log.debug("%s: routed to %s (%s)", call.source, call.op, ", ".join((call.kernel, *call.folded)))
        for note in skipped.values():
            log.debug("%s: %s is left to stock: %s", note.source, note.op, note.reason)
        for note in self._unfused:
            log.debug("%s: %s is not fused: %s", note.source, note.op, note.reason)
        log.info("compiled a graph: %d routed, %d left to stock", len(routed), len(skipped))
        if not self._reports or not self._history:
            return
        after, drawing = _text(self._graph), draw(self._history, routed, skipped)
        _this_thread.awaits_code = device = _device_of([*routed, *skipped])
        target = routing.target_for(device)
        for report in self._reports:
            report.rewrites += routed.values()
            report.skipped += skipped.values()
            report.unfused += self._unfused
            report.before += self._before
            report.after += after
            report.drawings.append(drawing)
            report.graphs += 1
            report.card = target.name if target else report.card


def _routed(node: Node, meter: Meter) -> Routed:
    operator, device = operator_of(node), _device_of([node])
    assert operator is not None
    if has_size_from_data(node) or operator.overload not in LOWERINGS:
        kernel = "chosen at run time"
    else:
        problem = LOWERINGS[operator.overload].problem(sized(named_arguments(node)))
        config = routing.tuned_config(node, device) if node.target in LOWERINGS else None
        kernel = routing.kernel_name(operator.name, device, **problem) + f", tuned to {config}" * bool(config)
    replaces, folded = node.meta.get(REPLACES), node.meta.get(FOLDED, ())
    cost = _cost([node] if kind_of(node) else [], meter)
    return Routed(operator.name, replaces, _shapes(node), folded, kernel, **_origin(node), **cost)


def _skipped(node: Node, reason: str, cost: dict[str, Any]) -> Skipped:
    if is_part_of_sdpa(node) and not kind_of(node):  # One piece stands for the whole call.
        op, shapes = "aten.scaled_dot_product_attention", {}
    else:
        op, shapes = op_name(node), _shapes(node)
    return Skipped(op, shapes, reason, advice=advice_for(reason), **_origin(node), **cost)


def _origin(node: Node) -> dict[str, Any]:
    layers = _layers.get()
    module = ".".join(filter(None, (layers and abbreviated(layers), module_of(node))))  # type: ignore[arg-type]
    return {"source": source_of(node), "module": module, "repeats": len(layers) or 1}


def _cost(calls: Sequence[Node], meter: Meter) -> dict[str, Any]:
    if (work := meter.work(calls)) is None:
        return {}
    target = routing.target_for(device := _device_of(calls))
    return {"bytes": work.bytes, "flops": work.flops, "floor_us": floor_us(work, target, device) if target else 0.0}


def _device_of(calls: Sequence[Node]) -> torch.device:
    """Returns the GPU of their operands, if there is one."""
    devices = [value(source).device for call in calls for source in filter(is_tensor, call.all_input_nodes)]
    return max(devices, key=lambda device: device.type == "cuda", default=torch.device("cpu"))


def _shapes(node: Node) -> Shapes:
    given: dict[str, object] = {}
    for name, argument in named_arguments(node).items():
        is_list = isinstance(argument, (list, tuple))
        given |= {f"{name}.{index}": item for index, item in enumerate(argument)} if is_list else {name: argument}
    return {name: tuple(map(shown, value(argument).shape)) for name, argument in given.items() if is_tensor(argument)}


def _text(graph: Graph) -> str:
    source = graph.python_code("self", verbose=True, include_stride=True, include_device=True).src
    return source.strip() + "\n\n"
