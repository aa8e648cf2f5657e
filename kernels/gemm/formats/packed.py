"""Weights of 4 or 8 bits, which are widened in registers and scaled there. Each encoding has a file."""

from typing import NamedTuple

import torch

from cutlass_ops.kernels.gemm.formats.encoding import Encoding
from cutlass_ops.kernels.gemm.formats.fp8 import FP8
from cutlass_ops.kernels.gemm.formats.integers import INTEGERS
from cutlass_ops.kernels.gemm.formats.mxfp4 import MXFP4
from cutlass_ops.kernels.gemm.formats.nf4 import NF4
from cutlass_ops.kernels.gemm.formats.nvfp4 import NVFP4
from cutlass_ops.kernels.gemm.formats.tinygemm import TINYGEMM

# A stored weight names its encoding by its place here, so a new one goes last.
ENCODINGS: dict[str, Encoding] = {each.name: each for each in (INTEGERS, MXFP4, NVFP4, NF4, FP8, TINYGEMM)}

TILE_K = 128  # of one stage of a CuTe kernel, and of one block of the 4-bit layout


class Packed(NamedTuple):
    """A weight's `data` is `[K, N]` bytes, or `[words, blocks along N]`: the 4-bit blocks of docs/packed-weights.md.

    Its `scales` and `zeros` are `[K / group, N]`, and travel with the pipeline's stages. Groups of a grouped matmul
    come first in all three.
    """

    bits: int
    signed: bool
    group: int  # of K that shares a scale; 0 is all of it, and then the epilogue scales
    scales: torch.dtype
    zeros: torch.dtype | None = None
    encoding: str = INTEGERS.name

    @property
    def element(self) -> str:
        return ENCODINGS[self.encoding].element

    @property
    def values(self) -> tuple[float, ...]:
        return ENCODINGS[self.encoding].values

    @property
    def name(self) -> str:
        return f"int{self.bits}" if self.encoding == INTEGERS.name else self.encoding

    @property
    def block_n(self) -> int:
        """The weight's columns in one column of `data`."""
        return ENCODINGS[self.encoding].block_n if self.bits == 4 else 1

    @property
    def block_words(self) -> int:
        return self.block_n * TILE_K // 8

    @property
    def stage_groups(self) -> int:
        return TILE_K // (self.group or TILE_K)

    @property
    def tables(self) -> dict[str, torch.dtype]:
        """The tensors that come with each stage, `stage_groups` values for each column."""
        return ({"scales": self.scales} if self.group else {}) | ({"zeros": self.zeros} if self.zeros else {})
