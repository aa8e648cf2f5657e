"""`activation(a @ gate) * (a @ up)`, from two weights or from the halves of one, becomes `dual_mm`."""

import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    RESHAPE_LIKE,
    arguments,
    aten,
    can_run_as_one,
    hint,
    hints,
    is_call,
    is_contiguous,
    known,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.activation import match_activation
from cutlass_ops.lowering.patterns.matmul import Matmul, biases_agree, folded_in
from cutlass_ops.lowering.patterns.packed import build_fused
from cutlass_ops.lowering.patterns.steps import is_float_cast
from cutlass_ops.ops import dual_mm

_MAX_STEPS = 32


@dataclass(frozen=True)
class _Side:
    """A product, or half of its columns, followed up to `last`. Nothing else reads a node on the way."""

    product: Matmul
    last: Node
    activation: str | None
    reshapes: tuple[Node, ...]
    columns: tuple[int, int] | None = None


def fuse(node: Node) -> Fusion | Skip | None:
    product = Matmul.of(node)
    if product is None or not (match := _match(product)):
        return None
    gate, up, last = match
    products = [gate.product, up.product]
    a = value(product.a)
    while (cast := only_user(last)) and is_float_cast(cast) and value(cast).itemsize < value(last).itemsize:
        last = cast
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each product")
    if product.scale_a is None and value(last).dtype != a.dtype:
        return Skip(f"the result is {value(last).dtype}, not the operands' dtype")
    if product.blockwise and gate.columns and product.width % (2 * BLOCK):
        return Skip("the halves of the weight meet inside a block of its scales")
    if product.packed and gate.columns and product.width % (2 * product.packed.block_n):
        return Skip("the halves of the weight meet inside a block of its 4-bit layout")
    if not biases_agree(products):
        return Skip("the two biases differ in dtype")
    if not can_run_as_one([gate.product.node, up.product.node, last]):
        return Skip("a tensor is written, or the stream changes, between the matmuls and their product")
    (m, k), n = hints(a.shape), hint(value(last).shape[-1])
    if reason := routing.why_stock_is_better("dual_mm", a.device, m=m, n=n, k=k, **product.problem):
        return Skip(reason)
    if product.is_plain and (reason := routing.why_copy_is_needed(a, *(value(x.b) for x in products))):
        return Skip(reason)
    folded = (*folded_in(products), str(gate.activation), "gate", *["split"] * bool(gate.columns))
    return Fusion([last], partial(_build, gate, up, last), folded)


def _match(product: Matmul) -> tuple[_Side, _Side, Node] | None:
    """Returns the gate that comes of this matmul, the other side, and their product."""
    whole = _start(product)
    if whole.activation:
        pairs = [(whole, _start(other)) for other in map(product.sibling, _other_factors(whole.last)) if other]
    else:
        pairs = list(permutations(_halves(whole), 2))
    for gate, up in pairs:
        last = only_user(gate.last)
        if not gate.activation or up.activation or last is None or last is not only_user(up.last):
            continue
        is_product = is_call(last, aten.mul.Tensor) and same_shape(value(gate.last).shape, value(up.last).shape)
        if is_product and is_contiguous(value(last)):
            return gate, up, last
    return None


def _other_factors(gate: Node) -> Iterator[Node]:
    """Yields the nodes just before the gate's product that feed nothing else. The other matmul must be among them."""
    last = only_user(gate)
    pending = deque(x for x in last.all_input_nodes if x is not gate) if last else deque()
    for _ in range(_MAX_STEPS):
        if pending and len((node := pending.popleft()).users) == 1:
            yield node
            pending += node.all_input_nodes


def _start(product: Matmul) -> _Side:
    return _follow(_Side(product, product.last, product.activation, product.reshapes))


def _follow(side: _Side) -> _Side:
    """Extends the side through casts, reshapes that keep the columns, and one activation."""
    while True:
        if side.activation is None and (activation := match_activation(side.last)):
            side = replace(side, last=activation.last, activation=activation.name)
        elif (node := only_user(side.last)) is None:
            return side
        elif is_float_cast(node) or is_call(node, aten.clone.default):
            side = replace(side, last=node)
        elif is_call(node, *RESHAPE_LIKE) and same_shape(value(node).shape[-1:], value(side.last).shape[-1:]):
            side = replace(side, last=node, reshapes=(*side.reshapes, node))
        else:
            return side


def _halves(whole: _Side) -> list[_Side]:
    """Returns the two halves of the columns, if they are all that is read."""
    width = whole.product.width
    if not isinstance(width, int) or width % 2:
        return []
    split = only_user(whole.last)
    is_split = is_call(split, aten.split.Tensor, aten.split_with_sizes.default)
    parts = list(split.users if split and is_split else whole.last.users)
    spans = [_columns(part, width) for part in parts]
    if len(parts) != 2 or set(spans) != {(0, width // 2), (width // 2, width)}:
        return []
    return [_follow(replace(whole, last=part, columns=span)) for part, span in zip(parts, spans, strict=True)]


def _columns(part: Node, width: int) -> tuple[int, int] | None:
    """Returns the first column and the end of a slice, or of a piece of a split, along the last dimension."""
    if part.target is operator.getitem:
        split, index = part.args
        assert isinstance(split, Node) and isinstance(index, int)
        sizes = [piece.shape[-1] for piece in split.meta["val"]]
        is_last_dim = arguments(split)["dim"] in (-1, value(part).ndim - 1)
        if not is_last_dim or not all(isinstance(size, int) for size in sizes):
            return None
        return sum(sizes[:index]), sum(sizes[:index]) + sizes[index]
    if not is_call(part, aten.slice.Tensor):
        return None
    given = arguments(part)
    if given["dim"] not in (-1, value(part).ndim - 1) or given["step"] != 1 or len(part.all_input_nodes) > 1:
        return None
    return slice(given["start"], given["end"]).indices(width)[:2]


def _build(gate: _Side, up: _Side, last: Node, graph: Builder) -> list[Node]:
    result = _build_packed(gate, up, graph) if gate.product.packed else _build_plain(gate, up, last, graph)
    return [graph.replay_reshapes(result, gate.reshapes, width=gate.product.width // 2 if gate.columns else None)]


def _build_packed(gate: _Side, up: _Side, graph: Builder) -> Node:
    weights, biases = [], []
    for side in (gate, up):
        weight, bias = side.product.packed, side.product.build_bias(graph)
        assert weight is not None
        weights.append(weight.build_columns(graph, *side.columns) if side.columns else weight)
        biases.append(graph.columns(bias, *side.columns) if bias and side.columns else bias)
    return build_fused(graph, gate.product.a, weights, biases, activation=gate.activation, gated=True)


def _build_plain(gate: _Side, up: _Side, last: Node, graph: Builder) -> Node:
    (b0, scale_b0, bias0), (b1, scale_b1, bias1) = (_build_operands(side, graph) for side in (gate, up))
    product = gate.product
    return graph.call(
        dual_mm.OP,
        product.a,
        b0,
        b1,
        scale_a=product.scale_a,
        scale_b0=scale_b0,
        scale_b1=scale_b1,
        bias0=bias0,
        bias1=bias1,
        activation=gate.activation,
        out_dtype=value(last).dtype,
        fast_accum=product.fast_accum,
    )


def _build_operands(side: _Side, graph: Builder) -> tuple[Node, Node | None, Node | None]:
    b, scale, bias = side.product.b, side.product.scale_b, side.product.build_bias(graph)
    if side.columns is None:
        return b, scale, bias
    if scale is not None and side.product.blockwise:
        scale = graph.columns(scale, *(column // BLOCK for column in side.columns))
    elif scale is not None and not known(value(scale).numel() == 1):
        scale = graph.columns(scale, *side.columns)
    return graph.columns(b, *side.columns), scale, bias and graph.columns(bias, *side.columns)
