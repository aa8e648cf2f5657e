"""Masking by sequence length, causality, sliding window and an explicit mask."""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import AttentionArguments, Features
from cutlass_ops.kernels.common.attention.softmax import NEG_INF


@dataclass(frozen=True)
class Span:
    """The range of keys from `first` up to, and not including, `end`."""

    first: Int32
    end: Int32

    def holds(self, key: Int32) -> Boolean:
        return (key >= self.first) & (key < self.end)


@dataclass(frozen=True)
class Masking:
    features: Features
    arguments: AttentionArguments

    def length(self, batch: Int32) -> Int32:
        capacity, dtype = self.arguments.sizes.capacity, self.features.seqlens
        if dtype is None:
            return Int32(capacity)
        stated = Int64(ptx.load(dtype, self.arguments.seqlens.at(dtype, batch)))
        return Int32(cutlass.max(cutlass.min(stated, capacity), 0))

    def span(self, length: Int32, query: Int32) -> Span:
        """Returns the keys that the length, causality and the window let one query see."""
        sizes = self.arguments.sizes
        after = length - Int32(sizes.queries) + query + 1
        return Span(cutlass.max(after - Int32(sizes.window), 0), cutlass.min(after + Int32(sizes.lookahead), length))

    def whole_span(self, length: Int32) -> Span:
        """Returns the union of all queries' spans."""
        return Span(self.span(length, Int32(0)).first, length)

    def row_address(self, batch: Int32, head: Int32, query: Int32) -> Int64:
        return self.arguments.mask.at(self.features.mask or torch.bool, batch, head, query)

    def bias(self, row_address: Int64, span: Span, key: Int32) -> Float32:
        """Returns what is added to a logit: the mask's entry, or -inf outside the span."""
        dtype = self.features.mask or torch.bool
        readable = cutlass.min(key, cutlass.max(span.end - 1, 0))
        value = ptx.load(dtype, row_address + self.arguments.mask.stride3 * readable * dtype.itemsize)
        if dtype == torch.bool:
            return ptx.select(span.holds(key) & (value != 0), Float32(0), NEG_INF)
        return ptx.select(span.holds(key), Float32(value), NEG_INF)
