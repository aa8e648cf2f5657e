"""The shape of a Blackwell matmul, and its arithmetic of shared memory, tensor memory and barriers.

On Hopper a consumer is a warpgroup that multiplies and then writes; here it only writes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from cutlass_ops.kernels.gemm.cute.spec import (
    GATHER_THREADS,
    STAGE_K_BYTES,
    STORE_BUFFER_BYTES,
    WARP_ROWS,
    SharedPlan,
    TileConfig,
    TileSpec,
    check_rules,
)
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.gemm.tail import Tail
from cutlass_ops.kernels.sm100 import hardware

ACCUMULATOR_SLOTS = 2  # One tile is written while the next is multiplied.
OCTETS_PER_LOAD = 4  # the most runs of 8 columns that one read of tensor memory takes
_BARRIER_BYTES = 8


class BarrierPlan(NamedTuple):
    """Byte offsets into shared memory."""

    stages: int
    accumulators: int
    vectors: int
    split: int
    tmem_address: int
    end: int


class Arrivals(NamedTuple):
    """How many arrivals fill a slot of a pipeline, and how many empty it."""

    full: Any
    empty: int


@dataclass(frozen=True)
class GemmConfig(TileConfig):
    """With `cluster_m=2` two SMs run each MMA together: each has its own rows of a, and half of the tile of b."""

    def __post_init__(self) -> None:
        rules = {
            "an MMA has 128 rows of a and two consumers, or 64 of the weights and one": (
                self.consumers == 1 and self.tile_n in (64, 128)
                if self.swap
                else (self.consumers, self.tile_m) == (2, 128)
            ),
            f"it needs {self.tmem_columns} columns of tensor memory, and an SM has {hardware.TMEM_COLUMNS}": (
                self.tmem_columns <= hardware.TMEM_COLUMNS
            ),
            "the columns are a power of two, from 16": self.columns >= 16 and self.columns.bit_count() == 1,
            "a cluster is one pair of SMs, or splits K for few tokens": self.cluster_n == 1
            and (self.cluster_m == 1 and self.split_k <= 4 if self.swap else self.cluster_m <= 2 and self.split_k == 1),
            "the consumers do not take turns": not self.pingpong,
            "a pipeline needs two stages": self.stages >= 2,
            f"it needs {self.shared.end} bytes of shared memory, and a CTA has {hardware.SHARED_PER_CTA}": (
                self.shared.end <= hardware.SHARED_PER_CTA
            ),
        }
        check_rules(self, rules)

    @property
    def name(self) -> str:
        marks = {"2sm": self.pair, "swap": self.swap, f"split{self.split_k}": self.split_k > 1, "once": self.read_once}
        return "_".join([f"sm100_gemm_{self.tile_m}x{self.tile_n}x{self.stages}", *filter(marks.get, marks)])

    @property
    def pair(self) -> bool:
        return self.cluster_m == 2

    @property
    def mma_rows(self) -> int:
        """The rows of one instruction, in each CTA. A tile takes `blocks` such instructions."""
        return self.rows // self.blocks

    @property
    def loaded_n(self) -> int:
        """The columns of b that a CTA holds."""
        return self.tile_n // self.cluster_m

    @property
    def vector_slots(self) -> int:
        return ACCUMULATOR_SLOTS

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.loaded_n) * STAGE_K_BYTES

    @property
    def tmem_columns(self) -> int:
        return hardware.tmem_allocation(self.first_column(ACCUMULATOR_SLOTS))

    def first_column(self, slot: Any, block: int = 0) -> Any:
        """Returns the first column of a block's accumulator in tensor memory."""
        return (slot * self.blocks + block) * self.columns

    def first_lane(self, warp: Any) -> Any:
        """Returns the first of the 16 lanes of tensor memory that a consumer warp reads. Two warps share a quarter."""
        return hardware.first_lane(warp) + WARP_ROWS * (warp >> 2)

    def first_row(self, warp: Any, block: int) -> Any:
        """Returns the row that is in that lane. An MMA of 64 rows fills the first half of each quarter."""
        return block * self.mma_rows + (WARP_ROWS * warp if self.swap else self.first_lane(warp))

    @cached_property
    def barriers(self) -> BarrierPlan:
        counts = (2 * self.stages, 2 * ACCUMULATOR_SLOTS, 2 * self.vector_slots, self.split_k_buffers, 1)
        return BarrierPlan(*accumulate((count * _BARRIER_BYTES for count in counts), initial=self._data[-1]))

    @cached_property
    def shared(self) -> SharedPlan:
        return SharedPlan(*[*self._data, self.barriers.end])

    @property
    def _data(self) -> list[int]:
        sizes = (
            self.stages * self.tile_m * STAGE_K_BYTES,
            self.stages * self.loaded_n * STAGE_K_BYTES,
            4 * self.consumers * self.store_buffers * STORE_BUFFER_BYTES,
            0,
            self.split_k_buffers * (self.split_k - 1) * self.partial_bytes,
            self.vector_slots * self.vector_bytes,
        )
        return list(accumulate(sizes, initial=0))


@dataclass(frozen=True, kw_only=True)
class GemmSpec(TileSpec):
    """These tensor cores keep a running sum of FP8 products as well as fp32 does, so nothing is promoted."""

    config: GemmConfig
    arch: str = "sm_100a"

    family = "sm100"

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.config
        runs = zip((config.tile_m, self.side_run), self.k_major, strict=True)
        rules = {
            "the operands are FP8, or both the same 16-bit type": self.a.is_floating_point
            and self.b.is_floating_point
            and (self.a.itemsize == self.b.itemsize == 1 or (self.a == self.b and self.a.itemsize == 2)),
            "it has no such variant": not (self.promote or self.format or self.form == Form.MERGED),
            "an operand that is not K-major needs 16 bits, and runs of 64": all(
                k_major or (rows % 64 == 0 and self.a.itemsize == 2) for rows, k_major in runs
            ),
            "each side needs an MMA of its own, or whole reads of tensor memory": (
                config.blocks == self.epilogue.sides if config.swap else self.side_run % (8 * OCTETS_PER_LOAD) == 0
            ),
        }
        check_rules(self, rules)

    @property
    def side_run(self) -> int:
        """The columns of each side of b that a CTA loads."""
        return self.out_tile_n // self.config.cluster_m

    def accumulator_column(self, side: int, column: int) -> int:
        """Returns where an unswapped tile accumulates a column of a side: by CTA, and side after side in each."""
        cta, within = divmod(column, self.side_run)
        return cta * self.config.loaded_n + side * self.side_run + within

    @property
    def one_cta(self) -> "GemmSpec":
        """The one-SM matmul whose stages are those of one CTA of this."""
        return replace(self, config=replace(self.config, tile_n=self.config.loaded_n, cluster_m=1))

    @property
    def gather_warps(self) -> int:
        return 0 if self.gather is None else GATHER_THREADS // 32

    @property
    def tma_bytes(self) -> int:
        """The bytes that TMA brings for one stage, in one CTA."""
        return self.config.stage_bytes if self.gather is None else self.config.loaded_n * STAGE_K_BYTES

    def stage_arrivals(self, rank: Any) -> Arrivals:
        """Counts the loader, each gathering thread and, in a leader, its peer to fill; one commit to empty."""
        return Arrivals(1 + 32 * self.gather_warps + (1 - rank if self.config.pair else 0), 1)

    @property
    def accumulator_arrivals(self) -> Arrivals:
        """One commit fills an accumulator, and each consumer warp, of both CTAs of a pair, empties it."""
        return Arrivals(1, 4 * self.config.consumers * self.config.cluster_m)

    @property
    def vector_arrivals(self) -> Arrivals:
        """Each lane of the fetching warp fills a slot of vectors, and each consumer warp empties it."""
        return Arrivals(32, 4 * self.config.consumers)

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm100.gemm.kernel import Gemm

        return Gemm(self), (self.example_arguments(), 0, 0, Tail())
