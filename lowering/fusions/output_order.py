"""Has a user's own call of `attention` write its result in the order that a copy after it would."""

from torch.fx import Graph

from cutlass_ops.lowering.builder import Builder, erase_unused
from cutlass_ops.lowering.lowerings.extern import OUTPUT_ORDER
from cutlass_ops.lowering.lowerings.in_order import IN_ORDER
from cutlass_ops.lowering.nodes import aten, is_call, is_contiguous, only_user, value
from cutlass_ops.lowering.patterns.sdpa import only_output
from cutlass_ops.ops import attention

_TOKENS_FIRST = [0, 2, 1, 3]


def order_outputs(graph: Graph) -> None:
    for call in graph.find_nodes(op="call_function", target=attention.OP):
        result = only_output(call)
        view = result and only_user(result)
        copy = view and only_user(view)
        if not (view and copy and is_call(view, aten.permute.default) and is_call(copy, aten.clone.default)):
            continue
        if view.args[1] == _TOKENS_FIRST and is_contiguous(value(copy)):
            call.meta[OUTPUT_ORDER], builder = _TOKENS_FIRST, Builder(copy, call)
            ordered = builder.call(IN_ORDER, result, _TOKENS_FIRST)
            copy.replace_all_uses_with(builder.call(aten.permute.default, ordered, _TOKENS_FIRST))
            erase_unused([copy])
