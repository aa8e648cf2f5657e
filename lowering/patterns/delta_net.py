"""A gated delta-net's step, found from the write of its state: the rule, the convolution before and the norm after."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    SPLITS,
    arguments,
    aten,
    first_input,
    is_call,
    is_contiguous,
    is_tensor,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.outcome import Skip
from cutlass_ops.lowering.patterns.axes import Axis, Indexed, merged
from cutlass_ops.lowering.patterns.formula import (
    Formula,
    Found,
    Number,
    Tensor,
    exp,
    match,
    mean,
    origin,
    rsqrt,
    sigmoid,
    silu,
    softplus,
    square,
    total,
)
from cutlass_ops.lowering.patterns.memory import is_extern
from cutlass_ops.lowering.patterns.steps import is_float_cast


@dataclass(frozen=True)
class DeltaNetStep:
    tensors: dict[str, Node]  # the op's, by name, each up to a reshape
    numbers: dict[str, float]
    writes: tuple[Node, Node]  # the `copy_` to each state
    result: Node


def match_step(write: Node) -> DeltaNetStep | Skip | None:
    """Returns None unless this `copy_` writes a delta rule's new state."""
    state, new = write.args[:2]
    if not is_tensor(state) or not is_tensor(new) or value(state).ndim != 4 or state.op != "placeholder":
        return None
    axes = batch, head, row, column = [*map(Axis.of, ("batch", "head", "row", "column"), value(state).shape)]

    def updated(decay: Formula, key: Formula, rate: Formula) -> Formula:
        kept = Tensor("state", *axes) * decay
        return kept + key * ((Tensor("v", batch, head, column) - total(kept * key, row)) * rate)

    def unit(name: str) -> Formula:
        vector = Tensor(name, in_any_order=True)
        return vector * rsqrt(total(square(vector), row) + Number("qk_eps"))

    written = Indexed.of(new, *axes) if same_shape(value(new).shape, value(state).shape) else None
    found = match(updated(*(Tensor(name, in_any_order=True) for name in ("decay", "key", "rate"))), written)
    if found is None or found["state"].node is not state:
        return None
    if value(state).dtype != torch.float32:
        return Skip(f"the state is {value(state).dtype}, not float32")
    if not all(isinstance(size, int) for size in value(state).shape[1:]):
        return Skip("the heads' number or size is dynamic")

    step = softplus(Tensor("dt", batch, head) + Tensor("dt_bias", head))
    rule = updated(exp(-exp(Tensor("a_log", head)) * step), unit("k"), sigmoid(Tensor("beta", batch, head)))
    if (found := match(rule, written)) is None:
        return Skip("the decay, beta or the key's norm differs from the op's")

    answer = total(rule * (unit("q") / Number("divisor") | unit("q") * Number("scale")), row)
    normed = answer * rsqrt(mean(square(answer), column) + Number("eps")) * Tensor("norm_weight", column)
    gated = normed * silu(Tensor("gate", batch, head, column))
    for result in _products_after(new):
        if whole := match(gated, Indexed.of(result, batch, head, column), found):
            break
    else:
        return Skip("the state is not read by a query into an RMS norm with a SiLU gate")
    while (cast := only_user(result)) and is_float_cast(cast):
        result = cast
    if not is_contiguous(value(result)) or sum(not isinstance(size, int) for size in value(result).shape) > 1:
        return Skip("the result is not contiguous, or has several dynamic sizes")

    mixed = _before_split(whole, *axes)
    if mixed is None or (convolution := _convolution(mixed, batch)) is None:
        return Skip("the query, key and value are not the SiLU of one short convolution, whose state moves in place")
    tensors = {
        name: each.node for name, each in whole.items() if isinstance(each, Indexed) and name not in ("q", "k", "v")
    }
    numbers = {"scale": whole["scale"] if "scale" in whole else 1 / whole["divisor"] if whole["divisor"] else math.inf}
    numbers |= {name: whole[name] for name in ("eps", "qk_eps")}
    return DeltaNetStep(tensors | convolution[0], numbers, (convolution[1], write), result)


def _products_after(state: Node) -> Iterator[Node]:
    """Yields the products that depend on it, up to the next kernel that is not Inductor's."""
    pending, seen = [state], {state}
    for node in pending:
        if is_call(node, aten.mul.Tensor):
            yield node
        pending += [user for user in node.users if is_tensor(user) and not is_extern(user) and user not in seen]
        seen.update(node.users)


def _before_split(found: Found, batch: Axis, head: Axis, row: Axis, column: Axis) -> Indexed | None:
    """Returns the tensor of each sequence's channels, if those are the query, the key and the value."""
    q, k, v = pieces = [origin(found[name]) for name in "qkv"]
    if not (q and k and v) or not is_call(q.node, operator.getitem) or not is_call(first_input(q.node), *SPLITS):
        return None
    split = first_input(q.node)
    if len(split.meta["val"]) != 3 or any(x.node.args != (split, place) for place, x in enumerate((q, k, v))):
        return None
    dim, whole = arguments(split)["dim"], first_input(split)
    widths = [value(each.node).shape[dim] for each in pieces if each]
    if not all(isinstance(width, int) for width in widths) or not widths[0] or head.size * row.size % widths[0]:
        return None
    ratio = head.size * row.size / widths[0]
    if head.size % ratio:
        return None
    key_head = Axis(head.name, head.size / ratio, ratio)  # as `repeat_interleave` spreads them
    for piece, axes in ((q, (key_head, row)), (k, (key_head, row)), (v, (head, column))):
        if piece.dims[dim] != merged(axes) or not piece.is_over(batch, *axes):
            return None
    return Indexed.of(whole, batch, Axis.of("channel", sum(widths)))


def _convolution(mixed: Indexed, batch: Axis) -> tuple[dict[str, Node], Node] | None:
    """Returns the op's tensors for the convolution, and the write of its state."""
    channel = mixed.axes[-1]
    found = match(silu(Tensor("sum", in_any_order=True)), mixed)
    if found is None or (terms := origin(found["sum"])) is None:
        return None
    products, bias = _library_taps(terms) if is_call(terms.node, aten.convolution.default) else _written_taps(terms)
    taps = len(products)

    def at(tap: int) -> Axis:
        return Axis.of(tap, taps)

    # The oldest input drops out, so the first tap meets the state's second entry.
    window = [Tensor("conv_state", batch, channel, at(tap + 1)) for tap in range(taps - 1)]
    window.append(Tensor("x", batch, channel))
    tensors: dict[str, Node] = {}

    def fits(formula: Formula, given: Indexed | None) -> bool:
        named = match(formula, given)
        return named is not None and all(tensors.setdefault(k, x.node) is x.node for k, x in named.items())

    for tap, factors in enumerate(products):
        expected = window[tap], Tensor("conv_weight", channel, at(tap))
        if not any(all(map(match, expected, x)) and all(map(fits, expected, x)) for x in (factors, factors[::-1])):
            return None
    if taps < 2 or (bias and not fits(Tensor("conv_bias", channel), bias)):
        return None
    state = tensors["conv_state"]
    write = next((user for user in state.users if is_call(user, aten.copy_.default) and user.args[0] is state), None)
    if write is None or state.op != "placeholder" or value(state).ndim != 3:
        return None
    new = arguments(write)["src"]
    if not same_shape(value(new).shape, value(state).shape) or value(state).shape[1:] != (channel.size, taps):
        return None
    is_moved = all(fits(window[tap], Indexed.of(new, batch, channel, at(tap))) for tap in range(taps))
    return (tensors, write) if is_moved else None


_Taps = tuple[list[tuple[Indexed, Indexed]], Indexed | None]  # the two factors of each tap, and the bias


def _library_taps(result: Indexed) -> _Taps:
    given = arguments(result.node)
    inputs, weight = given["input"], given["weight"]
    is_plain = (given["stride"], given["padding"], given["dilation"], given["transposed"]) == ([1], [0], [1], False)
    sizes: Any = (*value(weight).shape, value(inputs).shape[-1])
    if not is_plain or value(inputs).ndim != 3 or not all(isinstance(size, int) for size in sizes):
        return [], None
    (batch, channel, _), (channels, depth, taps, length) = result.dims, sizes
    if (given["groups"], depth) != (channels, 1) or (start := result.index_in(2)) is None:
        return [], None
    products = [
        (
            Indexed(inputs, (batch, channel, merged([Axis.of(start + tap, length)]))),
            Indexed(weight, (channel, (), merged([Axis.of(tap, taps)]))),
        )
        for tap in range(taps)
    ]
    return products, given["bias"] and Indexed(given["bias"], (channel,))


def _written_taps(result: Indexed) -> _Taps:
    """Reads a sum of products, from the first tap on, which may start with a bias or with 0."""
    a, b, terms = Tensor("a", in_any_order=True), Tensor("b", in_any_order=True), list[Indexed]()
    while found := match(a + b, result):
        result, terms = found["a"], [found["b"], *terms]
    products = [match(a * b | a * b + 0, term) for term in (result, *terms)]
    if not all(products[1:]):
        return [], None
    return [(found["a"], found["b"]) for found in products if found], None if products[0] else result
