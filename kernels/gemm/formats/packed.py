"""Weights of 4-bit or 8-bit integers, which are widened in registers: `(q - zeros) * scales`."""

from typing import NamedTuple

import torch

TILE_K = 128  # of one stage of a CuTe kernel, and of one block of the 4-bit layout


class Packed(NamedTuple):
    """A weight's `data` is the transpose of what docs/packed-weights.md describes: bytes, or 4-bit blocks.

    Its `scales` and `zeros` are `[K / group, N]`, and travel with the pipeline's stages.
    """

    bits: int
    signed: bool
    group: int  # of K that shares a scale; 0 is all of it, and then the epilogue scales
    scales: torch.dtype
    zeros: torch.dtype | None = None

    @property
    def stage_groups(self) -> int:
        return TILE_K // (self.group or TILE_K)

    @property
    def tables(self) -> dict[str, torch.dtype]:
        """The tensors that come with each stage, `stage_groups` values for each column."""
        return ({"scales": self.scales} if self.group else {}) | ({"zeros": self.zeros} if self.zeros else {})
