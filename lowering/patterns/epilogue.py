"""What follows a matmul and fits our epilogue: `activation(product * row * column + bias) + residual`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPE_LIKE,
    aten,
    constant_of,
    first_input,
    is_call,
    is_contiguous,
    is_mutated_between,
    is_tensor,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.activation import match_activation
from cutlass_ops.ops.checks import FLOATS


class _Extent(Enum):
    """How an operand broadcasts over the `[M, N]` product."""

    ONE = auto()
    ROWS = auto()
    COLUMNS = auto()
    ALL = auto()


@dataclass(frozen=True)
class Epilogue:
    """The nodes from a matmul up to `last`. The `build_` methods give their operands as our ops take them."""

    last: Node
    reshapes: tuple[Node, ...] = ()
    row_scales: tuple[Node, ...] = ()
    column_scales: tuple[Node, ...] = ()
    bias: Node | None = None
    activation: str | None = None
    residual: Node | None = None
    residual_extent: _Extent = _Extent.ALL
    folded: tuple[str, ...] = ()

    @property
    def has_scales(self) -> bool:
        return bool(self.row_scales or self.column_scales)

    def build_row_scale(self, graph: Builder, scale: Node, m: int | Node) -> Node:
        return _build_product(graph, scale, self.row_scales, [m, 1])

    def build_column_scale(self, graph: Builder, scale: Node, n: int | Node) -> Node:
        return _build_product(graph, scale, self.column_scales, [1, n])

    def build_bias(self, graph: Builder, n: int | Node) -> Node | None:
        return None if self.bias is None else graph.reshape(self.bias, [n])

    def build_residual(self, graph: Builder, m: int | Node, n: int | Node) -> Node | None:
        if self.residual is None:
            return None
        if self.residual_extent is _Extent.ALL:
            return graph.reshape(self.residual, [m, n])
        sizes = [m if self.residual_extent is _Extent.ROWS else 1, n if self.residual_extent is _Extent.COLUMNS else 1]
        return graph.call(aten.expand.default, graph.reshape(self.residual, sizes), [m, n])

    def build_shape(self, graph: Builder, product: Node) -> Node:
        """Returns the `[M, N]` product in the shape of `last`."""
        return graph.replay_reshapes(product, self.reshapes)


def match_epilogue(product: Node, bias: Node | None, takes_scales: bool = True) -> Epilogue:
    """Follows the result of a matmul, which has already added `bias`, for as long as its steps can be folded in."""
    start = Epilogue(product, bias=bias, folded=("bias",) if bias else ())
    return extend(start, lambda longer: takes_scales or not longer.has_scales)


def match_unscaled_epilogue(product: Node, addend: Node | None, dtype: torch.dtype) -> Epilogue | None:
    """Returns the epilogue for an op that has no scales and writes only `dtype`, or None if none fits."""
    return match_limited_epilogue(product, addend, dtype, lambda longer: not longer.has_scales)


def match_limited_epilogue(
    product: Node, addend: Node | None, dtype: torch.dtype, fits: Callable[[Epilogue], bool]
) -> Epilogue | None:
    """Returns the longest epilogue that `fits` and ends in `dtype`, or None. It starts by adding `addend`."""
    start = Epilogue(product) if addend is None else _fold_addend(Epilogue(product), addend)
    longest = extend(start, fits, dtype) if start and fits(start) else None
    return longest if longest and value(longest.last).dtype == dtype else None


def extend(
    start: Epilogue, fits: Callable[[Epilogue], bool] = lambda _: True, only_dtype: torch.dtype | None = None
) -> Epilogue:
    """Returns the longest epilogue that begins with `start`."""
    product = start.last
    best = reached = start
    if config.emulate_precision_casts:  # The user wants every rounding kept.
        return best
    while (longer := _step(reached, value(product).shape[-1])) and _can_move(product, reached.last, longer.last):
        if not fits(longer):
            break
        # A reshape or a widening cast is free in whatever reads it, so it is taken only on the way to something else.
        narrows = value(longer.last).dtype.itemsize < value(best.last).dtype.itemsize
        can_write = only_dtype in (None, value(longer.last).dtype)
        if can_write and (narrows or longer.folded != best.folded):
            best = longer
        reached = longer
    return best


def _can_move(product: Node, start: Node, end: Node) -> bool:
    """Returns whether the matmul may run as late as `end`, and write its result."""
    same_stream = product.meta.get("custom") == end.meta.get("custom")
    return same_stream and is_contiguous(value(end)) and not is_mutated_between(start, end)


def _step(epilogue: Epilogue, n: int) -> Epilogue | None:
    if epilogue.activation is None and (activation := match_activation(epilogue.last)):
        return _fold_activation(epilogue, activation.name, activation.last)
    if len(epilogue.last.users) != 1:
        return None
    (node,) = epilogue.last.users
    if not is_tensor(node) or value(node).dtype not in FLOATS:
        return None
    result = value(node)
    if is_call(node, CAST):
        return replace(epilogue, last=node)
    if is_call(node, *RESHAPE_LIKE) and result.ndim > 0 and known(result.shape[-1] == n):
        return replace(epilogue, last=node, reshapes=(*epilogue.reshapes, node))
    if not is_call(node, aten.mul.Tensor, aten.add.Tensor) or node.kwargs.get("alpha", 1) != 1:
        return None
    operand = node.args[1] if node.args[0] is epilogue.last else node.args[0]
    if not is_tensor(operand) or operand is epilogue.last or not same_shape(result.shape, value(epilogue.last).shape):
        return None
    fold = _fold_scale if node.target is aten.mul.Tensor else _fold_addend
    return fold(replace(epilogue, last=node), operand)


def _fold_scale(epilogue: Epilogue, scale: Node) -> Epilogue | None:
    if epilogue.bias or epilogue.activation or epilogue.residual:
        return None
    if is_call(scale, aten.expand.default):
        return _fold_scale(epilogue, first_input(scale))
    extent = _extent(scale, epilogue.last)
    # With one row, the other half of a gated MLP has the shape of a column scale. Folding it would cost a launch.
    if extent is _Extent.ALL and _is_one_row(epilogue.last) and _is_graph_input(scale):
        extent = _Extent.COLUMNS
    if extent is _Extent.COLUMNS:
        scales = (*epilogue.column_scales, scale)
        return replace(epilogue, column_scales=scales, folded=(*epilogue.folded, "column scale"))
    if extent in (_Extent.ROWS, _Extent.ONE):
        name = "row scale" if extent is _Extent.ROWS else "scale"
        return replace(epilogue, row_scales=(*epilogue.row_scales, scale), folded=(*epilogue.folded, name))
    if extent is _Extent.ALL and is_call(scale, CAST):
        return _fold_scale(epilogue, first_input(scale))
    if extent is _Extent.ALL and is_call(scale, aten.mul.Tensor):  # An outer product.
        left, right = scale.args
        if is_tensor(left) and is_tensor(right) and (half := _fold_scale(epilogue, left)):
            return _fold_scale(half, right)
    return None


def _fold_addend(epilogue: Epilogue, addend: Node) -> Epilogue | None:
    extent = _extent(addend, epilogue.last)
    if extent is _Extent.COLUMNS and not epilogue.bias and not epilogue.activation:
        return replace(epilogue, bias=addend, folded=(*epilogue.folded, "bias"))
    if extent is None or epilogue.residual:
        return None
    return replace(epilogue, residual=addend, residual_extent=extent, folded=(*epilogue.folded, "residual"))


def _fold_activation(epilogue: Epilogue, name: str, last: Node) -> Epilogue | None:
    if epilogue.residual:
        # With one row a bias looks like a residual, until an activation follows it.
        if epilogue.bias or epilogue.residual_extent is not _Extent.ALL or not _is_one_row(last):
            return None
        epilogue = replace(epilogue, bias=epilogue.residual, residual=None, folded=(*epilogue.folded[:-1], "bias"))
    return replace(epilogue, last=last, activation=name, folded=(*epilogue.folded, name))


def _extent(operand: Node, result: Node) -> _Extent | None:
    """Returns how the operand broadcasts over the result, or None if our ops cannot take it so."""
    tensor, shape = value(operand), value(result).shape
    if tensor.dtype not in FLOATS or tensor.device != value(result).device:
        return None
    if same_shape(tensor.shape, shape):
        return _Extent.ALL
    sizes = (*[1] * (len(shape) - tensor.ndim), *tensor.shape)
    if known(tensor.numel() == 1):
        return _Extent.ONE
    if same_shape(sizes, (*shape[:-1], 1)):
        return _Extent.ROWS
    if same_shape(sizes, (*[1] * (len(shape) - 1), shape[-1])):
        return _Extent.COLUMNS
    return None


def _is_one_row(result: Node) -> bool:
    return all(known(size == 1) for size in value(result).shape[:-1])


def _is_graph_input(node: Node) -> bool:
    """Returns whether the node is an input of the graph, or a function of one input alone."""
    while len(sources := [source for source in node.all_input_nodes if is_tensor(source)]) == 1:
        (node,) = sources
    return node.op in ("placeholder", "get_attr")


def _build_product(graph: Builder, scale: Node, factors: tuple[Node, ...], vector: list[int | Node]) -> Node:
    """Returns the matmul's own scale times the folded ones, in float32."""
    if not factors:
        return scale
    if constant_of(scale) != 1:
        factors = (scale, *factors)
    product, *others = (
        graph.reshape(graph.cast(factor, torch.float32), [1, 1] if known(value(factor).numel() == 1) else vector)
        for factor in factors
    )
    for other in others:
        product = graph.call(aten.mul.Tensor, product, other)
    return product
