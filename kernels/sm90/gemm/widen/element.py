"""What a kind of element provides, and the scaling that those which pass through fp32 share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.gemm.formats.packed import Packed

BOTH_HALVES = 0x00010001

Entries = Mapping[str, Int32]  # the bits of one column's "scales" and "zeros" for a group, where the format has them


@dataclass(frozen=True)
class Element:
    """A pair is two neighbours along K, in whatever form `weight` wants them."""

    packed: Packed
    dtype: torch.dtype  # that the weights are widened to

    @property
    def gain(self) -> float:
        """What the sums must be multiplied by, if `weight` gives a fraction of each weight."""
        return 1.0

    def from_nibbles(self, word: Int32) -> list[Any]:
        """Returns four pairs. Pair `i` is in bits `4 * i` and up of each half of the word."""
        raise NotImplementedError

    def from_bytes(self, word: Int32, is_upper: Int32) -> Any:
        """Returns the pair in one half of the word."""
        raise NotImplementedError

    def terms(self, entries: Entries) -> Any:
        """Returns what `weight` needs for a column and a group. By default it is the scale in fp32, or None."""
        return ptx.from_bits(self.packed.scales, entries["scales"]) if entries else None

    def weight(self, pair: Any, terms: Any) -> Int32:
        """Returns a word of two weights. By default the pair is two fp32 values."""
        return ptx.pack(self.dtype, *(value if terms is None else value * terms for value in pair))

    def splat(self, value: Float32) -> Int32:
        return ptx.pack(self.dtype, value, value)
