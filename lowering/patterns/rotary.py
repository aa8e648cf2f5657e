"""What a graph does to the heads of a query or a key before attention: an RMS norm, and a rotary embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_ops.lowering.nodes import arguments, aten, is_call, is_tensor, value
from cutlass_ops.lowering.patterns.elements import SPLITS, Element, Line, Tracer
from cutlass_ops.lowering.patterns.norm import Norm, match_norm
from cutlass_ops.ops.checks import FLOATS

HEAD = "head"  # the label of the heads' dimension

_Product = tuple[int, Element, Element]  # a sign and two factors


@dataclass(frozen=True)
class Rotary:
    """As `fused_decode_attention` defines it."""

    cos: Line
    sin: Line
    columns: int
    interleaved: bool


@dataclass(frozen=True)
class Heads:
    """`source` is one head before its norm and its embedding. `nodes` compute the result from it."""

    source: Line
    nodes: frozenset[Node]
    rotary: Rotary | None = None
    norm: Norm | None = None

    def with_norm(self, reader: Node) -> "Heads | None":
        """Returns the same heads from before their norm, if they have one whose result only `reader` needs."""
        result = self.source.node
        norm = match_norm(result) if self.source.is_last_dim else None
        if norm is None or not _are_private({result, *self.nodes}, self.nodes, reader):
            return None
        return replace(self, source=self.source._replace(node=norm.x), nodes=self.nodes | {*norm.nodes}, norm=norm)


def match_heads(head: Sequence[Element], reader: Node) -> Heads | None:
    """Returns the source of a head's columns, before a rotary embedding if they have one that only `reader` needs."""
    tracer, moves = Tracer(), set[Node]()
    plain = [tracer.origin(column, moves) for column in head]
    if rotated := _match_rotary(tracer, head, reader):
        return rotated
    source = Line.of(plain) if all(column.sign == 1 for column in plain) else None
    return source and Heads(source, frozenset(moves))


def _match_rotary(tracer: Tracer, head: Sequence[Element], reader: Node) -> Heads | None:
    arithmetic, sums = set[Node](), list[list[_Product]]()
    for column in head:
        if (products := _products(tracer, column, passed := set[Node]())) is None:
            break
        sums.append(products)
        arithmetic |= passed
    if not sums or len(sums) % 2 or not _are_private(arithmetic, arithmetic, reader):
        return None

    moves = set[Node]()
    rest = [tracer.origin(column, moves) for column in head[len(sums) :]]
    traced = [[(sign, tracer.origin(x), tracer.origin(y)) for sign, x, y in products] for products in sums]
    # The head's own tensor is the one that the first column reads in two places.
    for node in {x.node for x in traced[0][0][1:]} & {x.node for x in traced[0][1][1:]}:
        for interleaved in (False, True):
            if found := _as_rotation(node, traced, rest, interleaved):
                for factor in (x for products in sums for _, *pair in products for x in pair):
                    tracer.origin(factor, moves if tracer.origin(factor).node is node else None)
                return Heads(found[0], frozenset(arithmetic | moves), found[1])
    return None


def _products(tracer: Tracer, column: Element, passed: set[Node]) -> list[_Product] | None:
    """Returns the two products of which the element is the sum."""
    total = tracer.origin(column, passed, drops_roundings=True)
    if not is_call(total.node, aten.add.Tensor, aten.sub.Tensor) or arguments(total.node)["alpha"] != 1:
        return None
    products, signs = [], (total.sign, total.sign if total.node.target is aten.add.Tensor else -total.sign)
    for term, sign in zip(total.node.args, signs, strict=False):
        if not is_tensor(term):
            return None
        product = tracer.origin(Element.of(term, total.place, sign), passed, drops_roundings=True)
        if not is_call(product.node, aten.mul.Tensor) or not all(map(is_tensor, product.node.args)):
            return None
        first, second = (Element.of(factor, product.place) for factor in product.node.args)  # type: ignore[arg-type]
        products.append((product.sign, first, second))
        passed |= {total.node, product.node}
    return products


def _as_rotation(
    node: Node, sums: list[list[_Product]], rest: list[Element], interleaved: bool
) -> tuple[Line, Rotary] | None:
    """Returns the head in `node` and the tables, if each column is `own * cos ∓ partner * sin`."""
    terms = []  # for each column, by the place in `node` that it multiplies: the sign and the table's entry
    for products in sums:
        pairs = [(sign, (x, y) if x.node is node else (y, x)) for sign, x, y in products]
        if any(x.node is not node or entry.node is node for _, (x, entry) in pairs):
            return None
        terms.append({x.place: (sign * x.sign * entry.sign, entry) for sign, (x, entry) in pairs})
    places = sorted({place for term in terms for place in term}, key=lambda place: [(type(x) is str, x) for x in place])
    source = Line.of([*(Element(node, place) for place in places), *rest])
    if source is None or len(places) != len(sums) or any(column.sign != 1 for column in rest):
        return None

    half, cos, sin, firsts = len(sums) // 2, [], [], []
    for column, term in enumerate(terms):
        partner = column ^ 1 if interleaved else (column + half) % len(sums)
        own, other = term.get(places[column]), term.get(places[partner])
        if own is None or other is None or (own[0], other[0]) != (1, -1 if column < partner else 1):
            return None
        cos.append(own[1]._replace(sign=1))
        sin.append(other[1]._replace(sign=1))
        firsts.append(min(column, partner))
    if all(table[column] == table[first] for table in (cos, sin) for column, first in enumerate(firsts)):
        cos, sin = ([table[first] for first in sorted(set(firsts))] for table in (cos, sin))
    cos_line, sin_line = Line.of(cos), Line.of(sin)
    if cos_line is None or sin_line is None or HEAD in (*cos_line.start, *sin_line.start):
        return None
    one, two = value(cos_line.node), value(sin_line.node)
    fits = one.dtype == two.dtype and one.dtype in FLOATS and one.device == two.device == value(node).device
    return (source, Rotary(cos_line, sin_line, len(sums), interleaved)) if fits else None


def _are_private(nodes: set[Node], inside: frozenset[Node] | set[Node], reader: Node) -> bool:
    def is_inside(user: Node) -> bool:
        is_known = user in inside or user is reader or is_call(user, aten.sym_size.int)
        return is_known or (is_call(user, *SPLITS) and all(map(is_inside, user.users)))

    return all(is_inside(user) for node in nodes for user in node.users)
