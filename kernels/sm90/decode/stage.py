"""A tile of K and V in shared memory: how it is filled, and how the tensor cores read it.

Rows are copied one by one with cp.async and not as boxes by TMA. A key that nobody sees then becomes zeros
without being read, so NaN in an unused slot cannot leak, and pages of any size cost the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import PLAN_ENTRY_BYTES, PLAN_KEY_OFFSET
from cutlass_ops.kernels.common.attention.loader import Copy, lane_offsets
from cutlass_ops.kernels.common.attention.paging import CacheRow
from cutlass_ops.kernels.sm90.decode.config import DecodeSpec

Fragment = tuple[Int32, Int32]  # the 16×8 operand of an MMA


def pair_column(spec: DecodeSpec, chunk: int | Int32, pair: int) -> Int32:
    """Returns the first column of one of the two pairs that a lane holds in each 16 columns of q and the output.

    The order of a dot product's terms is free, so with FP8 it is the order in which bytes come out of ldmatrix.
    """
    place = cute.arch.lane_idx() & 3
    return 16 * chunk + (4 * place + 2 * pair if spec.features.cache.itemsize == 1 else 2 * place + 8 * pair)


def stage_at(spec: DecodeSpec, index: Int32) -> "Stage":
    base = ptx.shared_base()
    return Stage(spec, base + index * spec.stage_bytes, base + spec.entries_offset + index * PLAN_ENTRY_BYTES)


@dataclass(frozen=True)
class Stage:
    spec: DecodeSpec
    address: Int32
    entry: Int32  # the address of the tile's entry of the plan, if there is a mask

    def copies(self, key: Int32, row: CacheRow, wanted: Boolean) -> Iterator[Copy]:
        """Yields this lane's copies for one row of K and V. In latent attention, K's rotary columns take V's place."""
        if rope := self.spec.features.rope:
            own = (cute.arch.lane_idx() & 7) * 16
            yield self._at(key, self.spec.row_bytes, own), row.v + own, wanted & row.exists & (own < 2 * rope)
        for side, source in enumerate((row.k,) if rope else (row.k, row.v)):
            for first, own, valid in lane_offsets(self.spec, wanted & row.exists):
                yield self._at(key, side * self.spec.row_bytes + first, own), source + own + first, valid

    def keys(self, first_key: Int32, span: int, shift: Int32 | int = 0) -> list[list[Fragment]]:
        """Loads K's fragments for 16 keys and the 32 bytes of `span`: for each 16 columns, one for each 8 keys.

        `shift` adds bytes that are not known at compile time.
        """
        lane = cute.arch.lane_idx()
        key, own = first_key + (lane & 7) + (lane >> 4) * 8, (lane & 8) * 2 + shift
        words = ptx.load_matrices(self._at(key, 32 * span, own))
        if self.spec.features.cache.itemsize == 2:
            return [[(words[0], words[1]), (words[2], words[3])]]
        return [[ptx.widen_fp8(self.spec.features.cache, word) for word in words[i::2]] for i in (0, 1)]

    def values(self, first_key: Int32, span: int) -> list[list[Fragment]]:
        """Loads V's fragments likewise: two of 8 columns for each 16. With FP8, the even and the odd columns."""
        lane = cute.arch.lane_idx()
        address = self._at(first_key + (lane & 15), self.spec.value_offset + 32 * span, lane & 16)
        words = ptx.load_matrices(address, transpose=True)
        if self.spec.features.cache.itemsize == 2:
            return [[(words[0], words[1]), (words[2], words[3])]]
        # ldmatrix transposes pairs of bytes, so a word has two columns of two keys.
        wide = [ptx.widen_fp8(self.spec.features.cache, ptx.permute_bytes(word, word, 0x3120)) for word in words]
        return [[(wide[i][parity], wide[i + 1][parity]) for parity in (0, 1)] for i in (0, 2)]

    def piece(self, key: Int32, byte: Int32) -> Int32:
        """Returns the address of any aligned 16 bytes of a row."""
        return self._at(key, 0, byte)

    def first_key(self, unmasked: Int32) -> Int32:
        """Returns the tile's first key. With a mask, the stage knows its own."""
        has_mask = self.spec.features.mask is not None
        return ptx.load_shared(Int32, 1, self.entry + PLAN_KEY_OFFSET)[0] if has_mask else unmasked

    def _at(self, key: Int32, byte: int, own: Int32) -> Int32:
        """Returns the address of byte `byte + own` (no common bit) of a row. Eight swizzled rows use all banks."""
        return self.address + key * self.spec.key_bytes + (own ^ (key & 7) * 16 ^ byte % 128) + byte // 128 * 128
