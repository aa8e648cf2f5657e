"""The shape of a matmul kernel, and its plan of shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import Form
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.sm90 import hardware

WGMMA_ROWS = 64
WARP_ROWS = 16
STAGE_K_BYTES = 128  # the widest swizzle; for FP8 also the span between promotions
STORE_BUFFER_BYTES = WARP_ROWS * 128
MAX_ACCUMULATORS = 208  # registers a thread, out of 232


def _check(subject: object, rules: dict[str, bool]) -> None:
    for reason, holds in rules.items():
        if not holds:
            raise ValueError(f"{subject} cannot run: {reason}")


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
    read_once: bool = False  # no other cluster wants a tile of b, so the L2 may drop it first
    row_weights: bool = False  # whether there is room for them

    def __post_init__(self) -> None:
        rules = {
            "each consumer needs a multiple of 64 rows": self.rows % (WGMMA_ROWS * self.team) == 0,
            "WGMMA takes 8 to 256 columns, in steps of 8": self.columns % 8 == 0 and 8 <= self.columns <= 256,
            "the accumulators exceed the registers": self.accumulators(promote=False) <= MAX_ACCUMULATORS,
            "ping-pong needs two consumers and a whole K": not self.pingpong
            or (self.consumers, self.split_k) == (2, 1),
            "a cluster either multicasts or splits K": self.split_k == 1 or self.multicast == 1,
            "a cluster has at most 8 CTAs": self.cluster <= 8,
            "a swapped tile is stored from registers": not (self.swap and self.store_buffers),
            "a ring needs two stages": self.stages >= 2,
            f"it needs {self.shared.end} bytes of shared memory, and a CTA has {hardware.SHARED_PER_CTA}": (
                self.shared.end <= hardware.SHARED_PER_CTA
            ),
        }
        _check(self, rules)

    @property
    def name(self) -> str:
        marks = {
            "pingpong": self.pingpong,
            "swap": self.swap,
            f"cluster{self.cluster_m}x{self.cluster_n}": self.multicast > 1,
            f"split{self.split_k}": self.split_k > 1,
            "once": self.read_once,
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
        """A tile's scale_a, scale_b, bias and row weights, in fp32."""
        return 4 * ((1 + self.row_weights) * self.tile_m + 2 * self.tile_n)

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
    form: Form = Form.DENSE
    k_major: tuple[bool, bool] = (True, True)  # whether K is the contiguous dimension, of a and of b
    gather: torch.dtype | None = None

    arch = "sm_90a"

    def __post_init__(self) -> None:
        config, sides = self.config, self.epilogue.sides
        parts = zip((config.tile_m, config.tile_n // sides), self.k_major, strict=True)
        rules = {
            "with promotion, the accumulators exceed the registers": config.accumulators(self.promote)
            <= MAX_ACCUMULATORS,
            "an operand that is not K-major needs 16 bits, and runs of 64": all(
                k_major or (rows % 64 == 0 and self.a.itemsize == 2) for rows, k_major in parts
            ),
            "a thread must hold both sides": (config.blocks if config.swap else config.columns // 8) % sides == 0,
            "K is split only in a plain batch": config.split_k == 1 or self.form in (Form.DENSE, Form.BATCHED),
            "gathered rows are K-major, at most 128, and not shared": self.gather is None
            or (self.k_major[0] and config.tile_m <= 128 and config.cluster_n == 1),
            "it has no room for row weights": config.row_weights or self.epilogue.row_weight is None,
        }
        _check(self, rules)

    @property
    def name(self) -> str:
        return self.config.name if self.form == Form.DENSE else f"{self.config.name}_{self.form.name.lower()}"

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
        return ceil_div(tiles, ceil_div(tiles, self.resident_clusters(sm_count)))

    def resident_clusters(self, sm_count: int) -> int:
        return max(1, sm_count * self.ctas_per_sm // self.config.cluster)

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


@dataclass(frozen=True)
class TableSpec:
    """The kernel that describes up to `capacity` groups of a list to a matmul."""

    gemm: GemmSpec
    capacity: int

    arch = "sm_90a"
    name = "sm90_list_table"

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.gemm.list_table import TableWriter

        writer = TableWriter(self.gemm, self.capacity)
        return writer, writer.example_arguments()
