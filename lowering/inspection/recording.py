"""Carries the pass's decisions, and the wrapper that comes of them, into the reports that are open."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch._inductor.graph import GraphLowering
from torch.fx import Graph, Node, map_arg

import cutlass_ops
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.nodes import FOLDED, REPLACES, arguments, has_size_from_data, is_tensor, op_name, value
from cutlass_ops.lowering.patterns.masks import is_part_of_sdpa
from cutlass_ops.report import Report, Routed, Shapes, Skipped

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARIES = (Path(torch.__file__).parent, Path(cutlass_ops.__file__).parent)

# Not per thread: a backward graph is compiled on autograd's.
_open_reports: list[Report] = []
_lock = threading.Lock()
_their_code_hook: Callable[[str], None] | None = None
# The wrapper of a graph that was compiled without our pass belongs in no report.
_this_thread = threading.local()


@contextmanager
def record() -> Iterator[Report]:
    global _their_code_hook
    report = Report()
    with _lock:
        if not _open_reports:
            _their_code_hook, GraphLowering.save_output_code = GraphLowering.save_output_code, note_code
        _open_reports.append(report)
    try:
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
    """What the pass does to one graph. It costs nothing while no report is open."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._reports = list(_open_reports)
        self._before = _text(graph) if self._reports else ""
        self._skipped: dict[Node, Skipped] = {}
        self._unfused: list[Skipped] = []

    def skipped(self, node: Node, reason: str) -> None:
        if not self._reports:
            return
        if is_part_of_sdpa(node) and "attention" not in op_name(node):  # One piece stands for the whole call.
            self._skipped[node] = Skipped("aten.scaled_dot_product_attention", {}, reason, _source(node))
        else:
            self._skipped[node] = Skipped(op_name(node), _shapes(node), reason, _source(node))

    def unfused(self, fusion: str, node: Node, reason: str) -> None:
        if self._reports:
            self._unfused.append(Skipped(fusion, _shapes(node), reason, _source(node)))

    def finish(self, calls: list[Node]) -> None:
        """`calls` are all the calls of our ops in the graph, those written by hand included."""
        if not self._reports:
            return
        routed, after = [self._describe(node) for node in calls], _text(self._graph)
        _this_thread.awaits_code = True
        for report in self._reports:
            report.rewrites += routed
            # A fusion may have taken what a rewrite left.
            report.skipped += [note for node, note in self._skipped.items() if not node._erased]
            report.unfused += self._unfused
            report.before += self._before
            report.after += after
            report.graphs += 1

    def _describe(self, node: Node) -> Routed:
        lowering = LOWERINGS[node.target]
        replaces, folded = node.meta.get(REPLACES), node.meta.get(FOLDED, ())
        if has_size_from_data(node):
            kernel = "chosen at run time"
        else:
            problem = lowering.problem(map_arg(arguments(node), value))  # type: ignore[arg-type]
            kernel = routing.kernel_name(lowering.name, value(node.all_input_nodes[0]).device, **problem)
        return Routed(lowering.name, replaces, _shapes(node), folded, kernel, _source(node))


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


def _source(node: Node) -> str:
    """The innermost line that is not in PyTorch, torchao or this package."""
    frames = [(Path(path), line) for path, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    outside = [
        (path, line)
        for path, line in frames
        if "torchao" not in path.parts and not any(path.is_relative_to(library) for library in _LIBRARIES)
    ]
    return "{}:{}".format(*(outside or frames)[-1]) if frames else ""


def _text(graph: Graph) -> str:
    source = graph.python_code("self", verbose=True, include_stride=True, include_device=True).src
    return source.strip() + "\n\n"
