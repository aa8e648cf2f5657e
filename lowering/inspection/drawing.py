"""The graph before and after the pass, as plain records that a page can draw."""

from torch import Tensor
from torch.fx import Node
from torch.utils._dtype_abbrs import dtype_abbrs

from cutlass_ops.lowering.inspection.history import History
from cutlass_ops.lowering.inspection.origins import module_of, source_of
from cutlass_ops.lowering.nodes import op_name
from cutlass_ops.report import Drawing, GraphNode, Routed, Skipped


def draw(history: History, routed: dict[Node, Routed], skipped: dict[Node, Skipped]) -> Drawing:
    def mark_and_note(node: Node) -> tuple[str, str]:
        if node._erased:
            return "replaced", ""
        if call := routed.get(node):
            return "ours", f"{call.kernel}, with {', '.join(call.folded)}" if call.folded else call.kernel
        if node in skipped:
            return "skipped", skipped[node].reason
        return ("" if node in history.inputs_before else "added"), ""

    def record(node: Node, inputs: list[Node]) -> GraphNode:
        names, result = tuple(source.name for source in inputs), _result(node.meta.get("val"))
        origin, change = (source_of(node), module_of(node)), history.final_change(node.name)
        return GraphNode(node.name, _op(node), names, result, *origin, *mark_and_note(node), change)

    before = [record(node, inputs) for node, inputs in history.inputs_before.items()]
    return Drawing(before, [record(node, node.all_input_nodes) for node in history.graph.nodes])


def _op(node: Node) -> str:
    if node.op != "call_function":
        return {"placeholder": "input", "get_attr": "constant"}.get(node.op, node.op)
    is_plain_function = op_name(node).startswith(("<", "functools."))
    return getattr(node.target, "__name__", "function") if is_plain_function else op_name(node)


def _result(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, (list, tuple)):
        return ", ".join(_result(item) for item in value if item is not None)
    return "" if value is None else str(value)
