"""What a graph proves about expert ids: their range, and that the offsets count them after a sort."""

import math
from dataclasses import dataclass

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPE_LIKE,
    arguments,
    aten,
    constant_of,
    first_input,
    is_call,
    is_output,
    is_tensor,
    known,
    prims,
    same_shape,
    value,
)
from cutlass_ops.ops.checks import INDICES

SORTS = (aten.sort.default, aten.sort.stable)
KEEPS_VALUES = (*RESHAPE_LIKE, aten.clone.default, aten.slice.Tensor)
CLAMPS = (aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default)

# A key of the meta of offsets whose sort has been rewritten, and can no longer be read from the graph.
COUNTED_SORT = "cutlass_ops_counted_sort"

BOUNDS = "cutlass_ops_bounds"  # a key of the meta of integers that a rewrite made: the answer of `bounds`
BELOW = "cutlass_ops_below"  # likewise: they are from 0 up to this size, which may be dynamic
IS_TOPK = "cutlass_ops_is_topk"  # likewise: they stand for the indices of a `topk` over the last dimension

_MAX_BINS = 2048  # `histc` finds a bin by a division, which with many more may round into the next one.


@dataclass(frozen=True)
class ExpertSort:
    """The offsets are `cumsum(histc(sorted_ids))`, with a bin for each expert and none for a larger id."""

    ids: Node
    sorted_ids: Node
    experts: int

    @staticmethod
    def of(offs: Node | None) -> "ExpertSort | None":
        if offs is None or COUNTED_SORT in offs.meta:
            return None if offs is None else offs.meta[COUNTED_SORT]
        total = _before_cast(offs)
        if not is_call(total, aten.cumsum.default) or not is_call(_before_cast(first_input(total)), aten.histc.default):
            return None
        given = arguments(_before_cast(first_input(total)))
        experts, sorted_ids = given["bins"], _before_cast(given["self"])
        # With one bin, `histc` takes its range from the data.
        if not (
            isinstance(experts, int) and 1 < experts <= _MAX_BINS and (given["min"], given["max"]) == (0, experts - 1)
        ):
            return None
        if not is_output(sorted_ids, 0, *SORTS) or arguments(first_input(sorted_ids))["descending"]:
            return None
        ids = first_input(first_input(sorted_ids))
        return ExpertSort(ids, sorted_ids, experts) if is_index_vector(ids) else None

    @property
    def may_have_sentinels(self) -> bool:
        return bounds(self.ids)[1] >= self.experts

    def unmasked(self, node: Node) -> Node | None:
        """Returns the input of `where(sorted_ids >= experts, 0, input)`. Those rows all lie past the last offset."""
        if not is_call(node, aten.where.self):
            return None
        mask, fill, rows = node.args
        assert isinstance(mask, Node) and isinstance(rows, Node)
        if constant_of(fill) != 0 or value(rows).dtype != value(node).dtype:
            return None
        if not same_shape(value(rows).shape, value(node).shape):
            return None
        if not same_shape(value(mask).shape, (value(self.ids).shape[0], 1)):
            return None
        while is_call(mask, *RESHAPE_LIKE):
            mask = first_input(mask)
        if not is_call(mask, aten.ge.Scalar, aten.gt.Scalar) or mask.args[0] is not self.sorted_ids:
            return None
        if not isinstance(mask.args[1], int) or not known(value(self.ids).shape[0] == value(rows).shape[0]):
            return None
        return rows if mask.args[1] + (mask.target is aten.gt.Scalar) >= self.experts else None

    def is_expert_of_row(self, index: Node) -> bool:
        """Returns whether `index` holds each row's group, for the rows before the last offset."""
        if bounds(index)[1] >= self.experts:  # A lookup by a sentinel must fail, as it does in stock.
            return False
        while is_call(index, *CLAMPS):
            low, high = clamp_range(index)
            if low > 0 or high < self.experts - 1:
                return False
            index = first_input(index)
        # A negative id sorts first but is not counted, which moves every row after it into another group.
        return index is self.sorted_ids and bounds(self.ids)[0] >= 0


def bounds(ids: Node) -> tuple[float, float]:
    """Returns the lowest and the highest integer that the graph allows the tensor to hold."""
    if BOUNDS in ids.meta:
        return ids.meta[BOUNDS]
    if is_call(ids, aten.expand.default, aten.repeat.default, aten.index.Tensor) or is_output(ids, 0, *SORTS):
        return bounds(first_input(first_input(ids) if is_output(ids, 0, *SORTS) else ids))
    if is_count(ids):
        return 0, ids.args[0] - 1 if isinstance(ids.args[0], int) else math.inf
    if is_call(ids, aten.div.Tensor_mode) and isinstance(divisor := ids.args[1], int) and divisor > 0:
        low, high = bounds(first_input(ids))
        if low >= 0 and high < math.inf and value(ids).dtype in INDICES:
            return low // divisor, high // divisor
    if is_call(ids, *KEEPS_VALUES) or (is_call(ids, CAST) and value(first_input(ids)).dtype in INDICES):
        low, high = bounds(first_input(ids))
        may_wrap = is_call(ids, CAST) and max(-low, high) >= 2 ** (8 * value(ids).itemsize - 1)
        return (-math.inf, math.inf) if may_wrap else (low, high)
    if is_call(ids, *CLAMPS):
        floor, ceiling = clamp_range(ids)
        if floor <= ceiling:
            low, high = (min(max(bound, floor), ceiling) for bound in bounds(first_input(ids)))
            return low, high
    if is_output(ids, 1, aten.topk.default, *SORTS):
        given = arguments(first_input(ids))
        size = (value(given["self"]).shape or (1,))[given["dim"]]
        return 0, size - 1 if isinstance(size, int) else math.inf
    return -math.inf, math.inf


def build_checked(graph: Builder, index: Node, table: Node) -> Node:
    """Returns `index` as row numbers of `table`, from 0. One that is out of range fails as it does in `table[index]`.

    Inductor asserts inside the kernel that makes the index. Where the graph proves the range, nothing is added.
    """
    if is_in_range(index, table):
        return index
    options = dict(start=0, step=1, dtype=value(index).dtype, device=value(index).device, requires_grad=False)
    return graph.call(aten.index.Tensor, graph.call(prims.iota.default, graph.size(table, 0), **options), [index])


def is_in_range(index: Node, table: Node) -> bool:
    (low, high), rows = bounds(index), value(table).shape[0]
    if BELOW in index.meta:
        return known(index.meta[BELOW] <= rows)
    return low >= 0 and high < math.inf and known(int(high) < rows)


def is_count(node: Node) -> bool:
    """Returns whether it holds 0, 1, 2 and so on."""
    return is_call(node, prims.iota.default) and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)


def is_index_vector(node: object) -> bool:
    return is_tensor(node) and value(node).ndim == 1 and value(node).dtype in INDICES


def row_lookup(node: object) -> tuple[Node, Node] | None:
    """Returns the table and the integers of `table[integers]`."""
    if not is_call(node, aten.index.Tensor, aten._unsafe_index.Tensor):
        return None
    table, (index, *others) = node.args  # type: ignore[attr-defined]
    return (table, index) if is_index_vector(index) and all(other is None for other in others) else None


def clamp_range(clamp: Node) -> tuple[float, float]:
    """Returns a clamp's limits, or an empty range if one is not a constant."""
    limits = [arguments(clamp).get(name) for name in ("min", "max")]
    if any(isinstance(limit, Node) for limit in limits):
        return math.inf, -math.inf
    low, high = limits
    return -math.inf if low is None else low, math.inf if high is None else high


def _before_cast(node: Node) -> Node:
    """Returns the input of a cast between types that hold every id and count, or else the node."""
    return (
        first_input(node)
        if is_call(node, CAST) and min(value(x).itemsize for x in (node, first_input(node))) >= 4
        else node
    )
