"""Multiplies a stage of packed weights by a few rows, with the warp-level MMA.

A WGMMA takes as long for 8 columns as for 32, and that is too slow for 4-bit weights at the memory's pace. A warp's
fragments of the weights and of the accumulator are the same for both instructions.
"""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec


def multiply(
    spec: GemmSpec, accumulators: list[cute.Tensor], weights: list[Iterator[list[Int32]]], rows: Int32, stage: Int32
) -> None:
    """`weights` yields each block's fragments, and `rows` is the address of the stages of `a`."""
    octets = range(spec.config.tile_m // 8)
    # Each MMA waits for the one before on its sums, so a warp with one piece of the output keeps two.
    chains = 2 if len(accumulators) * len(octets) == 1 else 1
    sums = {
        (block, octet, chain): [Float32(0) if chain else accumulator[4 * octet + i] for i in range(4)]
        for block, accumulator in enumerate(accumulators)
        for octet in octets
        for chain in range(chains)
    }
    for run in range(spec.tile_k // 32):
        words = [ptx.load_matrices(_address(spec, rows, stage, octet, run)) for octet in octets]
        for half in (0, 1):
            for block, fragment in enumerate(map(next, weights)):
                for octet in octets:
                    key = block, octet, half % chains
                    sums[key] = list(ptx.mma(spec.a, fragment, words[octet][2 * half : 2 * half + 2], sums[key]))
    for (block, octet, chain), values in sums.items():
        for i, value in enumerate(values, 4 * octet):
            accumulators[block][i] = accumulators[block][i] + value if chain else value


def _address(spec: GemmSpec, rows: Int32, stage: Int32, octet: int, run: int) -> Int32:
    """Returns the address that this lane gives to load 32 of K for eight rows."""
    row, piece = cute.arch.lane_idx() & 7, cute.arch.lane_idx() >> 3
    if spec.prologue:
        return rows + ((stage * (spec.tile_k // 8) + 4 * run + piece) * spec.prologue.rows + row) * 16
    line = (2 * stage + run // 2) * spec.config.tile_m + 8 * octet + row
    return rows + line * STAGE_K_BYTES + ((4 * (run % 2) + piece) ^ row) * 16
