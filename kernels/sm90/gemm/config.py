"""The shape of a matmul kernel, and its plan of shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.sm90 import hardware

WGMMA_ROWS = 64
WARP_ROWS = 16
STAGE_K_BYTES = 128  # the widest swizzle; for FP8 also the span between promotions
STORE_BUFFER_BYTES = WARP_ROWS * 128
MAX_ACCUMULATORS = 208  # registers a thread, out of 232


class SharedPlan(NamedTuple):
    """Byte offsets into shared memory."""

    a: int
    b: int
    store: int
    inbox: int
    vectors: int
    barriers: int
    end: int


@dataclass(frozen=True)
class GemmConfig:
    """How the work is cut up. One that cannot run is refused here."""

    tile_m: int
    tile_n: int  # of a gated matmul, both sides together
    stages: int
    consumers: int = 2  # warpgroups
    pingpong: bool = False  # the consumers take turns at whole tiles, so one's epilogue hides behind the other
    swap: bool = False  # WGMMA needs 64 rows: with few tokens, the weights take the rows instead
    cluster_m: int = 1  # CTAs that share a tile of b, by multicast
    cluster_n: int = 1  # CTAs that share a tile of a
    split_k: int = 1  # CTAs that share an output tile
    store_buffers: int = 0  # for each warp; with none, registers go straight to global memory
    burst: int = 1  # stages that are refilled together, so that DRAM sees longer runs of a row
    evict_first: bool = False
    prefetch: int = 0

    def __post_init__(self) -> None:
        rules = {
            "each consumer needs a multiple of 64 rows": self.rows % (WGMMA_ROWS * self.team) == 0,
            "WGMMA takes 8 to 256 columns, in steps of 8": self.columns % 8 == 0 and 8 <= self.columns <= 256,
            "the accumulators exceed the registers": self.accumulators(promote=False) <= MAX_ACCUMULATORS,
            "ping-pong needs two consumers and a whole K": not self.pingpong or (self.consumers, self.split_k) == (2, 1),
            "a cluster either multicasts or splits K": self.split_k == 1 or self.multicast == 1,
            "a cluster has at most 8 CTAs": self.cluster <= 8,
            "a swapped tile is stored from registers": not (self.swap and self.store_buffers),
            "a burst must be shorter than the ring": 1 <= self.burst < self.stages,
            f"it needs {self.shared.end} bytes of shared memory, and a CTA has {hardware.SHARED_PER_CTA}": (
                self.shared.end <= hardware.SHARED_PER_CTA
            ),
        }
        for reason, holds in rules.items():
            if not holds:
                raise ValueError(f"{self} cannot run: {reason}")

    @property
    def name(self) -> str:
        marks = {
            "pingpong": self.pingpong,
            "swap": self.swap,
            f"cluster{self.cluster_m}x{self.cluster_n}": self.multicast > 1,
            f"split{self.split_k}": self.split_k > 1,
        }
        return "_".join([f"sm90_gemm_{self.tile_m}x{self.tile_n}x{self.stages}", *filter(marks.get, marks)])

    @property
    def rows(self) -> int:
        """The tile's extent along WGMMA's M."""
        return self.tile_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def team(self) -> int:
        """The warpgroups that work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def blocks(self) -> int:
        """The blocks of 64 rows that each of them holds."""
        return self.rows // (WGMMA_ROWS * self.team)

    @property
    def multicast(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> int:
        return self.multicast * self.split_k

    @property
    def vector_slots(self) -> int:
        return self.consumers // self.team

    @property
    def vector_bytes(self) -> int:
        """A tile's scale_a, scale_b and bias, in fp32."""
        return 4 * (self.tile_m + 2 * self.tile_n)

    @property
    def inboxes(self) -> int:
        """How many of a CTA's warps receive partial sums."""
        return ceil_div(4 * self.consumers, self.split_k) if self.split_k > 1 else 0

    @property
    def partial_bytes(self) -> int:
        """One warp's accumulators."""
        return 4 * WARP_ROWS * self.blocks * self.columns

    def accumulators(self, promote: bool) -> int:
        """Registers a thread."""
        return (self.blocks + promote) * self.columns // 2

    @cached_property
    def shared(self) -> SharedPlan:
        sizes = (
            self.stages * self.tile_m * STAGE_K_BYTES,
            self.stages * self.tile_n * STAGE_K_BYTES,
            4 * self.consumers * self.store_buffers * STORE_BUFFER_BYTES,
            self.inboxes * (self.split_k - 1) * self.partial_bytes,
            self.vector_slots * self.vector_bytes,
            8 * (2 * self.stages + 2 * self.vector_slots + self.inboxes),
        )
        return SharedPlan(*accumulate(sizes, initial=0))


@dataclass(frozen=True)
class GemmSpec:
    """Everything that a compiled matmul depends on."""

    config: GemmConfig
    a: torch.dtype
    b: torch.dtype
    epilogue: Epilogue
    promote: bool  # add the tensor cores' sum to fp32 registers after every stage
    aligned_out: bool  # the rows of the output, and of a residual, are contiguous runs of aligned 16 bytes

    arch = "sm_90a"

    def __post_init__(self) -> None:
        if self.config.accumulators(self.promote) > MAX_ACCUMULATORS:
            raise ValueError(f"{self.config} cannot run: with promotion, the accumulators exceed the registers")

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def tile_k(self) -> int:
        return STAGE_K_BYTES // self.a.itemsize

    @property
    def out_tile_n(self) -> int:
        return self.config.tile_n // self.epilogue.sides

    @property
    def ctas_per_sm(self) -> int:
        """Two, where registers and shared memory allow: the next kernel can then start beside this one."""
        light = self.config.accumulators(self.promote) * self.config.consumers <= 128
        return min(2, hardware.ctas_that_fit(self.config.shared.end)) if light else 1

    def clusters(self, sm_count: int, tiles: int) -> int:
        """How many to launch for this many of a cluster's tiles: the fewest that need no more rounds."""
        if self.config.split_k > 1:
            return tiles
        rounds = ceil_div(tiles, max(1, sm_count * self.ctas_per_sm // self.config.cluster))
        return ceil_div(tiles, rounds)

    def tiles(self, m: int, n: int) -> int:
        config = self.config
        return ceil_div(m, config.tile_m * config.cluster_m) * ceil_div(n, self.out_tile_n * config.cluster_n)

    @property
    def staged(self) -> bool:
        """Whether the output passes through shared memory. A residual then takes the same way in."""
        out, residual = self.epilogue.out, self.epilogue.residual
        fits = residual is None or (residual == out and out.itemsize == 2)
        return self.config.store_buffers > 0 and self.aligned_out and fits and self.store_row_bytes >= 32

    @property
    def store_row_bytes(self) -> int:
        """The width of one staged chunk: the widest swizzle that divides the tile."""
        width = self.out_tile_n * self.epilogue.out.itemsize
        return min(width & -width, 128)

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.gemm.kernel import Gemm

        gemm = Gemm(self)
        return gemm, gemm.example_arguments()
