"""The mainloop of a consumer warp in latent attention, which has a quarter of the columns of its 16 rows.

The four warps add up their parts of `q @ K.T` through shared memory. Each then computes the same softmax, and its own
columns of `P @ V`.
"""

from dataclasses import dataclass, replace

import cutlass.cute as cute
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.sm90.decode.config import CONSUMER_BARRIER, PRODUCTS_BYTES
from cutlass_ops.kernels.sm90.decode.rows import Rows, interleave, pair_or_zero
from cutlass_ops.kernels.sm90.decode.stage import Stage, pair_column


@dataclass(frozen=True)
class LatentRows(Rows):
    row_group: Int32
    column_group: Int32
    q_rope: list[Int32]  # the MMA's operand for this warp's 16 rotary columns

    @staticmethod
    def of(rows: Rows, row_group: Int32, column_group: Int32) -> "LatentRows":
        spec, q_rope = rows.spec, rows.masking.arguments.q_rope
        starts = [q_rope.at(spec.features.q, x.row.unit.batch, x.row.head, x.row.query) for x in rows.rows]
        columns = [pair_column(spec, column_group, i) for i in (0, 1)]
        pairs = [[pair_or_zero(start, column, spec.features.rope) for column in columns] for start in starts]
        return LatentRows(spec, rows.masking, rows.rows, row_group, column_group, interleave(pairs, Int32(0)))

    def _mma_qk(self, stage: Stage, offset: Int32) -> list[tuple[Float32, ...]]:
        acc_s = super()._mma_qk(self._own_columns(stage), offset)
        for group in range(self.keys_at_once // 16):
            (fragments,) = stage.keys(offset + 16 * group, self.spec.row_bytes // 32, 32 * self.column_group)
            for block, fragment in enumerate(fragments, 2 * group):
                acc_s[block] = ptx.mma(self.spec.features.q, self.q_rope, fragment, acc_s[block])
        return self._add_up(acc_s)

    def _mma_pv(self, stage: Stage, offset: Int32, weights: list[list[Int32]]) -> None:
        super()._mma_pv(self._own_columns(stage), offset, weights)

    def _add_up(self, acc_s: list[tuple[Float32, ...]]) -> list[tuple[Float32, ...]]:
        groups = self.spec.column_groups
        first = ptx.shared_base() + self.spec.stats_offset + self.row_group * groups * PRODUCTS_BYTES
        places = [first + block * ptx.QUAD_BYTES + 16 * cute.arch.lane_idx() for block in range(len(acc_s))]
        self._sync()  # The others have read the last tile's.
        for place, values in zip(places, acc_s, strict=True):
            ptx.store_shared(place + self.column_group * PRODUCTS_BYTES, values)
        self._sync()
        parts = [[ptx.load_shared(Float32, 4, place + i * PRODUCTS_BYTES) for i in range(groups)] for place in places]
        return [tuple(sum(terms[1:], terms[0]) for terms in zip(*block, strict=True)) for block in parts]

    def _own_columns(self, stage: Stage) -> Stage:
        return replace(stage, address=stage.address + 2 * self.spec.warp_columns * self.column_group)

    def _sync(self) -> None:
        threads = 32 * self.spec.column_groups
        cute.arch.barrier(barrier_id=CONSUMER_BARRIER + self.row_group, number_of_threads=threads)
