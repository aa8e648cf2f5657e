"""Keys and values that are made from a latent cache, as in multi-head latent attention.

One matmul takes the cache's `[B * S, C]` to `[B, S, H, N + V]`. Each head's first N columns begin its keys, and its
other V are its values. The keys end in R further columns that all heads share.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    RESHAPE_LIKE,
    SPLITS,
    arguments,
    aten,
    before_reshapes,
    first_input,
    is_call,
    is_output,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.matmul import Matmul
from cutlass_ops.lowering.patterns.quantization import forms_of, match_quantization
from cutlass_ops.ops import quantize


class Columns(NamedTuple):
    """`[B, H, S, width]`: each head's columns from `start` on, where `product` has `step` of them for each head."""

    product: Node
    start: int
    width: int
    step: int


@dataclass(frozen=True)
class Expansion:
    keys: Columns
    values: Columns
    k_rope: Node  # [B, 1, S, R]

    @staticmethod
    def of(keys: Node, values: Node) -> "Expansion | None":
        """`keys` and `values` are `[B, H, S, width]`."""
        own, shared = _halves(_uncopied(keys)) or (None, None)
        if own is None or shared is None or (k_rope := _shared_by_heads(shared, keys)) is None:
            return None
        of_keys, of_values = _columns(own), _columns(values)
        is_alike = same_shape(value(keys).shape[:3], value(values).shape[:3])
        if not is_alike or not of_keys or not of_values or of_keys.product is not of_values.product:
            return None
        return Expansion(of_keys, of_values, k_rope)

    @property
    def is_in_order(self) -> bool:
        """Whether a head's columns are its keys' and then its values', with no others."""
        keys, values = self.keys, self.values
        return keys.start == 0 and values.start == keys.width and values.start + values.width == keys.step


def latent_of(matmul: Matmul) -> tuple[Node, list[Node]] | None:
    """Returns the matmul's rows before any dynamic quantization, and the nodes that begin the work on them."""
    rows, first = matmul.a, [matmul.node]
    if matmul.scale_a is not None:
        quantized, scale = before_reshapes(rows), before_reshapes(matmul.scale_a)
        if is_output(quantized, 0, quantize.OP):
            given = arguments(call := first_input(quantized))
            if given["norm_weight"] is not None or not is_output(scale, 1, quantize.OP) or scale.args[0] is not call:
                return None
            granularity, rows, first = given["granularity"], given["x"], [call]
        elif (spelled := match_quantization(quantized)) and matmul.scale_a in forms_of(spelled.scale):
            granularity, rows, first = spelled.granularity, spelled.x, list(spelled.nodes)
        else:
            return None
        # The matmul must apply each scale to the values that it was made for.
        if not known(value(rows).shape[-1] == value(matmul.a).shape[1]) or (granularity == "block") > matmul.blockwise:
            return None
    return before_reshapes(rows, aten.clone.default), first


def _halves(keys: Node) -> tuple[Node, Node] | None:
    """Returns the two tensors whose columns make up the keys, by `cat` or by copies into slices."""
    if is_call(keys, aten.cat.default):
        given = arguments(keys)
        parts: list[Node] = given["tensors"] if given["dim"] in (-1, 3) else []
    else:
        writes, node = list[tuple[int, Node]](), keys
        while len(writes) < 2 and is_call(node, aten.slice_scatter.default):
            given = arguments(node)
            if (start := _first_column(node, given, 3)) is None:
                return None
            writes.append((start, _copied(given["src"])))
            node = given["self"]
        writes.sort(key=operator.itemgetter(0))
        is_adjacent = len(writes) == 2 and writes[0][0] == 0 and known(value(writes[0][1]).shape[-1] == writes[1][0])
        parts = [part for _, part in writes] if is_adjacent else []
    if len(parts) != 2 or any(value(part).ndim != 4 or value(part).dtype != value(keys).dtype for part in parts):
        return None
    own, shared = (value(part).shape for part in parts)
    return (parts[0], parts[1]) if same_shape((*own[:3], own[3] + shared[3]), value(keys).shape) else None


def _copied(node: Node) -> Node:
    """Returns the source of a `copy`, which may have one head for all."""
    if not is_call(node, aten.copy.default):
        return node
    source = arguments(node)["src"]
    return source if value(source).ndim == 4 and known(value(source).shape[3] == value(node).shape[3]) else node


def _shared_by_heads(node: Node, keys: Node) -> Node | None:
    (batch, _, length, _), width = value(keys).shape, value(node).shape[3]
    while is_call(node := _uncopied(node), aten.expand.default):
        node = first_input(node)
    return node if same_shape(value(node).shape, (batch, 1, length, width)) else None


def _columns(node: Node) -> Columns | None:
    (*outer, width), start = value(node).shape, 0
    order = [0, 1, 2, 3]  # where the batch, the heads, the keys and the columns are in `node`
    while isinstance(width, int):
        node = _uncopied(node)
        if is_call(node, aten.permute.default):
            order = [arguments(node)["dims"][dim] % 4 for dim in order]
        elif is_call(node, aten.slice.Tensor):
            if (first := _first_column(first_input(node), arguments(node), order[3])) is None:
                return None
            start += first
        elif is_call(node, operator.getitem) and is_call(split := first_input(node), *SPLITS):
            if arguments(split)["dim"] % 4 != order[3]:
                return None
            start += sum(piece.shape[order[3]] for piece in split.meta["val"][: node.args[1]])
            node = split
        else:
            product, step = before_reshapes(node), value(node).shape[3]
            is_by_head = order == [0, 2, 1, 3] and isinstance(step, int) and isinstance(start, int)
            is_matrix = value(product).ndim == 2 and known(value(product).shape[1] == outer[1] * step)
            return Columns(product, start, width, step) if is_by_head and is_matrix else None
        node = first_input(node)
    return None


def _first_column(whole: Node, cut: dict[str, object], dim: int) -> int | None:
    """Returns where a slice of adjacent entries along `dim` starts, or None for any other slice."""
    size = value(whole).shape[dim]
    is_static = isinstance(size, int) and not any(isinstance(cut[name], Node) for name in ("start", "end"))
    if not is_static or cut["dim"] not in (dim, dim - 4) or cut["step"] != 1:
        return None
    return slice(cut["start"], cut["end"]).indices(size)[0]


def _uncopied(node: Node) -> Node:
    keeps_values = aten.clone.default, aten.alias.default, aten.expand.default, *RESHAPE_LIKE
    while is_call(node, *keeps_values) and same_shape(value(first_input(node)).shape, value(node).shape):
        node = first_input(node)
    return node
