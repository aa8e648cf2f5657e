"""The whole graph as the pass found it, as one region whose results are what the program sees.

Rewrites that are each right can still be wrong together, or change what Inductor computes between them.
"""

import operator

import torch
from torch.fx import Node

from cutlass_ops.lowering.inspection.history import History
from cutlass_ops.lowering.inspection.regions import Region, cut_out, overwrites_state, why_inputs_cannot_be_passed
from cutlass_ops.lowering.nodes import (
    arguments,
    aten,
    first_input,
    is_call,
    is_tensor,
    is_woq_int8_matmul,
    mutations_in,
    value,
)
from cutlass_ops.lowering.patterns.sdpa import is_fused_sdpa
from cutlass_ops.ops.checks import FLOATS

# One rounding can change the indices that these give, and with them all that follows.
_CHOICES = (
    aten.topk.default, aten.sort.default, aten.sort.stable, aten.max.dim, aten.min.dim, aten.argmax.default,
    aten.argmin.default,
)  # fmt: skip
_DRAWS = ("prims::inductor_seed", "prims::inductor_rand", "prims::inductor_lookup_seed")


def whole_graph(history: History) -> Region | None:
    """Returns None if the graph gives no floats that it computed."""
    successors = history.successors()

    def is_input(old: Node) -> bool:
        return old.op != "call_function" or (is_tensor(old) and old in successors and not _can_be_repeated(old))

    visible = (old for old in _visible_results(history) if is_tensor(old) and value(old).dtype in FLOATS)
    compared = {successors[old]: old for old in visible if old in successors and not is_input(old)}
    if not compared:
        return None
    stock, inputs, steps = cut_out(compared.values(), is_input)
    given = [successors.get(node, node) for node in inputs]
    reason = why_inputs_cannot_be_passed(given)
    if any(node.meta.get("unbacked_bindings") for node in (*inputs, *steps)):
        reason = "a size depends on the data"
    elif not reason and any(node < max(*compared, *given) for node in _writes(history)):
        reason = "a tensor is written or freed before the outputs are ready"
    return Region(stock, given, list(compared), [], reason)


def _writes(history: History) -> list[Node]:
    """Leaves out the cache writes of the pass's own calls, since stock writes the same slots again before it reads."""
    writes = mutations_in.__wrapped__(history.graph)
    return [node for node in writes if node.name not in history.added_by or overwrites_state(node)]


def _visible_results(history: History) -> list[Node]:
    """Returns the outputs that are not just saved for a backward pass, and what is written to the inputs."""
    outputs = history.outputs_before
    shown = history.graph.output_node().meta.get("user_visible_output_idxs", range(len(outputs)))
    writes = [node for node in history.before.values() if is_call(node, aten.copy_.default)]
    returned = (outputs[index] for index in shown)
    return [
        *(node for node in returned if not is_call(node, aten.copy_.default)),
        *(arguments(x)["src"] for x in writes),
    ]


def _can_be_repeated(node: Node) -> bool:
    """Returns whether stock may compute the value again. Otherwise it is given the one that the compiled graph had."""
    call = node
    while call.target is operator.getitem:
        call = first_input(call)
    op = call.target
    if not isinstance(op, torch._ops.OpOverload):
        return is_woq_int8_matmul(call)
    if is_fused_sdpa(call):
        return arguments(call)["dropout_p"] == 0
    if op in _CHOICES:
        return value(node).is_floating_point()
    is_random = torch.Tag.nondeterministic_seeded in op.tags or op.name().startswith(_DRAWS)
    return op.namespace in ("aten", "prims") and not is_random
