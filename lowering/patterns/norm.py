"""An RMS norm: `x * rsqrt(mean(x * x) + eps) * weight`, or `* (1 + weight)`, with casts anywhere between."""

import math
from dataclasses import dataclass

from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.nodes import aten, is_tensor, same_shape, value
from cutlass_ops.lowering.patterns.memory import has_plain_rows, is_in_memory
from cutlass_ops.lowering.patterns.steps import MatchedNodes


@dataclass(frozen=True)
class Norm:
    x: Node
    weight: Node
    eps: float
    adds_one: bool
    nodes: tuple[Node, ...]

    @property
    def arguments(self) -> dict[str, object]:
        """The same norm, as `quantize` takes it."""
        return {"norm_weight": self.weight, "eps": self.eps, "adds_one": self.adds_one}

    def why_left_to_inductor(self) -> str | None:
        if not (is_in_memory(self.x, self.nodes) and is_in_memory(self.weight, self.nodes)):
            return "Inductor fuses the norm with the kernel that computes its input or its weight"
        if self.adds_one and not routing.takes_prologue(value(self.x)):
            return "Inductor fuses a norm by 1 + weight with the kernel before it, which is often another norm"
        if not has_plain_rows(self.x):
            return "the rows of the norm's input are not contiguous"
        return None


def match_norm(result: Node) -> Norm | None:
    """Returns the norm over the last dimension that gives `result`, if nothing else reads a step on the way."""
    orders = (("self", "other"), ("other", "self"))
    matches = (_match(result, outer, inner) for outer in orders for inner in orders)
    return next(filter(None, matches), None)


def _match(result: Node, outer: tuple[str, str], inner: tuple[str, str]) -> Norm | None:
    steps = MatchedNodes()
    if not (weighted := steps.take(result, aten.mul.Tensor)):
        return None
    if not (scaled := steps.take(weighted[outer[0]], aten.mul.Tensor)):
        return None
    before_one = _before_adding_one(weighted[outer[1]], steps)
    weight, x = steps.operand(before_one or weighted[outer[1]]), steps.operand(scaled[inner[0]])
    if weight is None or x is None or not (root := steps.take(scaled[inner[1]], aten.rsqrt.default)):
        return None
    if not (shifted := steps.take(root["self"], aten.add.Tensor, aten.add.Scalar)) or shifted["alpha"] != 1:
        return None
    eps, shape = shifted["other"], value(x).shape
    if not isinstance(eps, (int, float)) or not 0 <= eps < math.inf:
        return None
    mean = steps.take(shifted["self"], aten.mean.dim)
    if not mean or not mean["keepdim"] or list(mean["dim"] or ()) not in ([-1], [len(shape) - 1]):
        return None
    fits = len(shape) > 0 and same_shape(value(weight).shape, shape[-1:]) and value(weight).device == value(x).device
    if not fits or not _is_square_of(x, mean["self"], steps) or not steps.are_private(result):
        return None
    return Norm(x, weight, float(eps), before_one is not None, tuple(steps.nodes))


def _before_adding_one(node: object, steps: MatchedNodes) -> Node | None:
    """Returns `weight` of `1 + weight`. A sum in 16 bits rounds the weight itself, so it is not taken."""
    if not is_tensor(node) or node.target not in (aten.add.Tensor, aten.add.Scalar) or value(node).itemsize != 4:
        return None
    weight, one = node.args[:2]
    if not is_tensor(weight) or isinstance(one, Node) or one != 1 or node.kwargs.get("alpha", 1) != 1:
        return None
    steps.nodes.append(node)
    return weight


def _is_square_of(x: Node, node: Node, steps: MatchedNodes) -> bool:
    if power := steps.take(node, aten.pow.Tensor_Scalar):
        return power["exponent"] == 2 and steps.operand(power["self"]) is x
    product = steps.take(node, aten.mul.Tensor)
    return product is not None and steps.operand(product["self"]) is x and steps.operand(product["other"]) is x
