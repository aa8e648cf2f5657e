"""A gated delta-net's step, from its convolution to its gated norm, becomes `gated_delta_step`."""

import math
from functools import partial

import torch
from torch import Tensor
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.common.delta_net import MAX_HEAD_SIZE, MAX_TAPS
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder, erase_unused
from cutlass_ops.lowering.nodes import aten, first_input, is_call, is_unchanged_at, value
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.delta_net import DeltaNetStep, match_step
from cutlass_ops.ops import gated_delta_step

_FOLDED = ("convolution", "gates", "state update", "gated norm")
_NAME = gated_delta_step.OPERATOR.name


def fuse(node: Node) -> Fusion | Skip | None:
    write = next((user for user in node.users if is_call(user, aten.copy_.default) and user.args[1] is node), None)
    step = match_step(write) if write else None
    if not isinstance(step, DeltaNetStep):
        return step
    state, conv_state = value(step.tensors["state"]), value(step.tensors["conv_state"])
    if reason := routing.why_disabled("delta_net") or _why_no_kernel(state):
        return Skip(reason)
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    if max(state.shape[2:]) > MAX_HEAD_SIZE or conv_state.shape[2] > MAX_TAPS:
        return Skip(f"a head is larger than {MAX_HEAD_SIZE}, or the convolution longer than {MAX_TAPS}")
    if not all(map(math.isfinite, step.numbers.values())) or min(step.numbers["eps"], step.numbers["qk_eps"]) < 0:
        return Skip("an epsilon is negative, or a constant is not finite")
    if any(value(each).device != state.device for each in step.tensors.values()):
        return Skip("the operands are on different devices")
    if value(step.tensors["x"]).dtype != conv_state.dtype:
        return Skip("the convolution's input and its state differ in dtype")
    if not _owns_states(step):
        return Skip("a gradient is needed, or something else reads a state or a step between them and the result")
    if not is_unchanged_at(step.result, list(step.tensors.values())):
        return Skip("a tensor is written between its steps")
    key_size, value_size = state.shape[2:]
    if reason := routing.why_stock_is_better(_NAME, state.device, key_size=key_size, value_size=value_size):
        return Skip(reason)
    return Fusion([step.result], partial(_build, step), _FOLDED)


def _why_no_kernel(state: Tensor) -> str | None:
    if (target := routing.target_for(state.device)) is None:
        return None
    return dispatch.why_no_kernel(_NAME, target)


def _owns_states(step: DeltaNetStep) -> bool:
    """Returns whether all that depends on the states does so through the result, or is one of their two writes."""
    states = [first_input(write) for write in step.writes]
    reached, seen = list(states), set(states)
    for node in reached:
        if node is step.result:
            continue
        users = [user for user in node.users if node not in states or not is_call(user, aten.sym_size.int)]
        if (node in step.writes) == bool(users) or (node in step.tensors.values() and node not in states):
            return False
        reached += [user for user in users if user not in seen]
        seen.update(users)
    return True


def _build(step: DeltaNetStep, graph: Builder) -> list[Node]:
    batch, heads, _, value_size = graph.sizes(step.tensors["state"])
    _, channels, taps = graph.sizes(step.tensors["conv_state"])
    shapes = {"x": [batch, channels], "conv_weight": [channels, taps], "conv_bias": [channels]}
    shapes |= {"dt": [batch, heads], "beta": [batch, heads], "dt_bias": [heads], "a_log": [heads]}
    shapes |= {"gate": [batch, heads, value_size], "norm_weight": [value_size]}
    given = {name: graph.reshape(x, shapes[name]) if name in shapes else x for name, x in step.tensors.items()}
    dtype = value(step.result).dtype
    if value(given["gate"]).dtype != dtype:  # The op's result has its dtype.
        given["gate"] = graph.cast(given["gate"], torch.float32)
    arguments = gated_delta_step.OPERATOR.defaults | given | {name: float(x) for name, x in step.numbers.items()}
    result = graph.cast(graph.call(gated_delta_step.OP, *arguments.values()), dtype)
    for write in step.writes:
        erase_unused([write], pure=write)
    sizes = [size if isinstance(size, int) else -1 for size in value(step.result).shape]
    return [graph.call(aten.reshape.default, result, sizes)]
