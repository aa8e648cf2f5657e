"""A matmul in one form, whether it has become an op of ours or is a bf16 or fp16 one that is left to stock."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    FOLDED,
    REPLACES,
    arguments,
    aten,
    has_size_from_data,
    is_call,
    is_tensor,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.block_scales import has_block_scales
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_unscaled_epilogue
from cutlass_ops.lowering.patterns.packed import PackedNodes
from cutlass_ops.ops import mixed_mm, mm, scaled_mm
from cutlass_ops.ops.checks import FLOATS, FP8, HALF


def is_half_matmul(node: Node) -> bool:
    return is_call(node, aten.mm.default, aten.addmm.default) and is_tensor(node) and value(node).dtype in HALF


def half_operands(node: Node) -> tuple[Node, Node]:
    given = arguments(node)
    return given["self" if node.target is aten.mm.default else "mat1"], given["mat2"]


def half_epilogue(node: Node) -> Epilogue | None:
    """Returns the epilogue of a stock `mm` or `addmm`, or None if our ops cannot compute it."""
    if node.target is aten.mm.default:
        return match_unscaled_epilogue(node, None, value(node).dtype)
    given = arguments(node)
    if given["alpha"] != 1 or given["beta"] not in (0, 1):
        return None
    return match_unscaled_epilogue(node, given["self"] if given["beta"] else None, value(node).dtype)


def is_routed_matmul(node: Node) -> bool:
    """Returns whether a rewrite made this call. One that was written by hand runs as it was written."""
    return is_call(node, mm.OP, scaled_mm.OP, mixed_mm.OP) and REPLACES in node.meta


@dataclass(frozen=True)
class Matmul:
    """`last` holds `activation(a @ b * scale_a * scale_b + bias)`, after the `reshapes`."""

    node: Node
    last: Node
    a: Node
    b: Node
    bias: Node | None
    activation: str | None
    scale_a: Node | None = None
    scale_b: Node | None = None
    fast_accum: bool = False
    blockwise: bool = False
    reshapes: tuple[Node, ...] = ()
    packed: PackedNodes | None = None  # Its data is `b`.

    @staticmethod
    def of(node: Node) -> "Matmul | None":
        """Returns the matmul at this node, if it does no more than `dual_mm` and `merged_mm` can."""
        if is_routed_matmul(node):
            product, residual = _routed_product(node), arguments(node).get("residual")
        elif is_half_matmul(node) and not has_size_from_data(node) and (epilogue := half_epilogue(node)):
            if routing.why_operand_would_be_stored(node, half_operands(node)[1]):
                return None
            product = Matmul(
                node,
                epilogue.last,
                *half_operands(node),
                epilogue.bias,
                epilogue.activation,
                reshapes=epilogue.reshapes,
            )
            residual = epilogue.residual
        else:
            return None
        if product is None or residual is None:
            return product
        # With one row, a bias looks like a residual.
        is_bias = known(value(product.a).shape[0] == 1) and known(value(residual).numel() == product.width)
        return replace(product, bias=residual) if is_bias and not product.bias and not product.activation else None

    @property
    def width(self) -> int:
        return value(self._by_column).shape[1]

    @property
    def operands(self) -> list[Node]:
        """All that belongs to the weight."""
        return [x for x in (*(self.packed.tensors if self.packed else [self.b]), self.scale_b, self.bias) if x]

    @property
    def problem(self) -> dict[str, object]:
        """What `routing` asks beside the sizes."""
        plain = {"dtype": value(self.a).dtype, "fast_accum": self.fast_accum}
        return plain | self.packed.problem if self.packed else plain

    @property
    def is_plain(self) -> bool:
        """Whether both operands are in 16 bits."""
        return self.scale_a is None and self.packed is None

    @property
    def _by_column(self) -> Node:
        return self.packed.scales if self.packed else self.b

    @property
    def inherited(self) -> tuple[str, ...]:
        """What was folded in before, apart from what a fusion reads from the fields."""
        taken = (self.activation, "bias", "residual")
        return tuple(name for name in self.node.meta.get(FOLDED, ()) if name not in taken)

    def sibling(self, node: Node) -> "Matmul | None":
        """Returns the node's product, if it has the same input and one kernel could compute it with this one."""
        other = Matmul.of(node) if node in self.a.users and node is not self.node else None
        return other if other is not None and other._kind() == self._kind() else None

    def build_bias(self, graph: Builder) -> Node | None:
        return None if self.bias is None else graph.reshape(self.bias, [graph.size(self._by_column, 1)])

    def _kind(self) -> tuple[object, ...]:
        return (
            self.a,
            self.scale_a,
            value(self.b).dtype,
            self.fast_accum,
            self.blockwise,
            self.packed and self.packed.kind,
        )


def biases_agree(products: Sequence[Matmul]) -> bool:
    return len({value(product.bias).dtype for product in products if product.bias}) <= 1


def folded_in(products: Sequence[Matmul]) -> tuple[str, ...]:
    names = [name for product in products for name in product.inherited]
    return tuple(dict.fromkeys(names + ["bias" for product in products if product.bias]))


def _routed_product(node: Node) -> Matmul | None:
    given = arguments(node)
    if node.target is mixed_mm.OP:
        packed = PackedNodes.of(given)
        return Matmul(node, node, given["a"], packed.data, given["bias"], given["activation"], packed=packed)
    product = Matmul(node, node, given["a"], given["b"], given["bias"], given["activation"])
    if node.target is mm.OP:
        return product
    if value(product.a).dtype not in FP8 or value(node).dtype not in FLOATS or given["out_scale"]:
        return None
    scale_a, scale_b, (m, n) = given["scale_a"], given["scale_b"], value(node).shape
    blockwise = not (is_plain_scale(value(scale_a), (m, 1)) and is_plain_scale(value(scale_b), (1, n)))
    if blockwise and not has_block_scales(value(scale_b), value(product.b)):
        return None
    return replace(product, scale_a=scale_a, scale_b=scale_b, fast_accum=given["fast_accum"], blockwise=blockwise)


def is_plain_scale(scale: torch.Tensor, vector: tuple[int, int]) -> bool:
    return scale.dtype == torch.float32 and (known(scale.numel() == 1) or same_shape(scale.shape, vector))
