"""Dropout of the attention weights.

One draw of Philox4x32-10 gives 16 bits to each of the eight keys, out of 32, that a lane holds in one row of an MMA's
accumulator. The counter is made of positions in the tensors, so the result does not depend on the tile size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Uint32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import DropoutArgs

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9 - 2**32, 0xBB67AE85 - 2**32)


@dataclass(frozen=True)
class Dropout:
    seed: tuple[Int32, Int32]
    threshold: Uint32  # in the high half

    @staticmethod
    def read(arguments: DropoutArgs) -> "Dropout":
        low, high = (cute.arch.make_warp_uniform(ptx.load(torch.int32, arguments.seed + byte)) for byte in (0, 4))
        return Dropout((low, high), Uint32(arguments.threshold) << 16)

    def apply(self, weights: Sequence[Float32], first_key: Int32, row: tuple[Int32, Int32, Int32]) -> list[Float32]:
        """Drops a lane's weights from `first_key`, a multiple of 32. `row` is the query, head and sequence."""
        first = (first_key >> 3) + (cute.arch.lane_idx() & 3)
        words = [word for run in range(len(weights) // 8) for word in self._philox(first + 4 * run, *row)]
        halves = [Uint32(half) for word in words for half in (word << 16, word)]
        return [ptx.select(half >= self.threshold, x, 0.0) for x, half in zip(weights, halves, strict=True)]

    def _philox(self, *counter: Int32) -> tuple[Int32, ...]:
        keys = list(self.seed)
        for _ in range(_ROUNDS):
            (low0, high0), (low1, high1) = map(ptx.multiply_wide, counter[::2], _MULTIPLIERS)
            counter = high1 ^ counter[1] ^ keys[0], low1, high0 ^ counter[3] ^ keys[1], low0
            keys = [key + step for key, step in zip(keys, _KEY_STEPS, strict=True)]
        return counter
