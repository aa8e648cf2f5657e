"""The shape of a matmul kernel, and its plan of shared memory."""

import math
from collections.abc import Callable, Iterable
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
PACKED_TILE_K = 128
SCALE_BLOCK = 128
STORE_BUFFER_BYTES = WARP_ROWS * 128
MAX_ACCUMULATORS = 208  # registers a thread, out of 232
_KNOWN_SIZES = (Form.DENSE, Form.BATCHED, Form.MERGED)
_RAGGED_ROWS = (Form.RAGGED_M, Form.LIST)


def _check(subject: object, rules: dict[str, bool]) -> None:
    for reason, holds in rules.items():
        if not holds:
            raise ValueError(f"{subject} cannot run: {reason}")


class Packed(NamedTuple):
    """Integer weights that are widened in registers."""

    bits: int
    signed: bool
    group: int  # of K that shares a scale; 0 is all of it, and then the epilogue scales
    scales: torch.dtype
    zeros: torch.dtype | None = None

    @property
    def stage_groups(self) -> int:
        return PACKED_TILE_K // (self.group or PACKED_TILE_K)

    @property
    def tables(self) -> dict[str, torch.dtype]:
        """What comes with each stage: `stage_groups` values for each column."""
        return ({"scales": self.scales} if self.group else {}) | ({"zeros": self.zeros} if self.zeros else {})


class Blockwise(NamedTuple):
    """Scales for every 128 of K, applied as the sums are promoted."""

    continued: bool = False  # a second side's columns follow the first's, in one tensor of scales
    aligned: bool = True  # and begin where a block does

    @staticmethod
    def of_one_weight(gated: bool, widths: Iterable[int]) -> "Blockwise":
        """`widths` are those of a side."""
        return Blockwise(gated, not gated or all(width % SCALE_BLOCK == 0 for width in widths))


class Room(NamedTuple):
    """What a variant of the matmul keeps in shared memory for each row of a, and for each column of b."""

    vectors: tuple[int, int] = (1, 2)  # of the epilogue
    operand_bytes: tuple[int, int] = (STAGE_K_BYTES, STAGE_K_BYTES)  # in each stage
    scale_bytes: tuple[int, int] = (0, 0)  # in each stage

    @staticmethod
    def needed(epilogue: Epilogue, blockwise: Blockwise | None, packed: Packed | None) -> "Room":
        room = Room((max(len(epilogue.row_vectors), 1), max(len(epilogue.column_vectors), 2)))
        if packed:
            tables = packed.stage_groups * sum(dtype.itemsize for dtype in packed.tables.values())
            return Room(room.vectors, (2 * PACKED_TILE_K, PACKED_TILE_K * packed.bits // 8), (0, tables))
        return room._replace(scale_bytes=(4, 4)) if blockwise else room


class SharedPlan(NamedTuple):
    """Byte offsets into shared memory."""

    a: int
    b: int
    store: int
    scales: int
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
    room: Room = Room()  # noqa: RUF009
    lockstep: bool = False  # a group's last tile costs as much as the others, so CTAs that share operands stay abreast
    level: int = 0  # a group's rows are dealt evenly to its tiles, in runs of so many, and no empty run is multiplied

    def __post_init__(self) -> None:
        rules = {
            "each consumer needs a multiple of 64 rows": self.rows % (WGMMA_ROWS * self.team) == 0,
            "WGMMA takes 8 to 256 columns, in steps of 8": self.columns % 8 == 0 and 8 <= self.columns <= 256,
            "the accumulators exceed the registers": self.accumulators(promote=False) <= MAX_ACCUMULATORS,
            "ping-pong needs two consumers and a whole K": not self.pingpong
            or (self.consumers, self.split_k) == (2, 1),
            "a cluster either multicasts or splits K": self.split_k == 1 or self.multicast == 1,
            "level tiles are swapped, blocks of 64 rows in runs of 16 or 32, and alone along M": not self.level
            or (self.swap and self.level in (16, 32) and self.tile_m % WGMMA_ROWS == 0 and self.cluster_m == 1),
            "a cluster has at most 8 CTAs": self.cluster <= 8,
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
            "lockstep": self.lockstep,
            f"level{self.level}": self.level,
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
        return 4 * self._of_tile(self.room.vectors)

    @property
    def scale_bytes(self) -> int:
        """Of one stage."""
        return self._of_tile(self.room.scale_bytes)

    @property
    def stage_bytes(self) -> int:
        return self._of_tile(self.room.operand_bytes) + self.scale_bytes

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
            self.stages * self.tile_m * self.room.operand_bytes[0],
            self.stages * self.tile_n * self.room.operand_bytes[1],
            4 * self.consumers * self.store_buffers * STORE_BUFFER_BYTES,
            self.stages * self.scale_bytes,
            self.inboxes * (self.split_k - 1) * self.partial_bytes,
            self.vector_slots * self.vector_bytes,
            8 * (2 * self.stages + 2 * self.vector_slots + self.inboxes),
        )
        return SharedPlan(*accumulate(sizes, initial=0))

    def _of_tile(self, each: tuple[int, int]) -> int:
        return self.tile_m * each[0] + self.tile_n * each[1]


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
    k_major: tuple[bool, ...] = (True, True)  # whether K is contiguous: in a, in b, and in a second side if it differs
    gather: torch.dtype | None = None
    blockwise: Blockwise | None = None
    packed: Packed | None = None  # `b` is then the dtype that it is widened to
    members: int = 1  # of a merged matmul

    arch = "sm_90a"

    def __post_init__(self) -> None:
        config, sides = self.config, self.epilogue.sides
        parts = zip((config.tile_m, self.out_tile_n, self.out_tile_n), self.k_major, strict=False)
        rules = {
            "with promotion, the accumulators exceed the registers": config.accumulators(self.promote)
            <= MAX_ACCUMULATORS,
            "an operand that is not K-major needs 16 bits, and runs of 64": all(
                k_major or (rows % 64 == 0 and self.a.itemsize == 2) for rows, k_major in parts
            ),
            "a thread must hold both sides": (config.blocks if config.swap else config.columns // 8) % sides == 0,
            "K is split only if the host knows the sizes": config.split_k == 1 or self.form in _KNOWN_SIZES,
            "gathered rows are K-major, at most 128, and not shared": self.gather is None
            or (self.k_major[0] and config.tile_m <= 128 and config.cluster_n == 1),
            "its room is that of another variant": config.room
            == Room.needed(self.epilogue, self.blockwise, self.packed),
            "blockwise scales need promotion": self.promote or not self.blockwise,
            "an interleaved gate needs stacked groups, and no blockwise scales": not self.interleaved
            or (self.form in (Form.RAGGED_M, Form.BATCHED) and not self.blockwise),
            "level tiles need groups of K-major rows, and no gate": not config.level
            or (self.form in _RAGGED_ROWS and self.k_major[0] and sides == 1),
            "packed weights take WGMMA's rows, and are not shared": not self.packed
            or (config.swap and config.cluster_m == 1 and self.form == Form.DENSE),
        }
        _check(self, rules)

    @property
    def name(self) -> str:
        marks = {
            self.form.name.lower(): self.form != Form.DENSE,
            "gated": self.epilogue.gated,
            "interleaved": self.interleaved,
            "blockwise": self.blockwise,
            f"int{self.packed.bits if self.packed else 8}": self.packed or self.a == torch.int8,
        }
        return "_".join([self.config.name, *filter(marks.get, marks)])

    @property
    def tile_k(self) -> int:
        return self.config.room.operand_bytes[0] // self.a.itemsize

    @property
    def out_tile_n(self) -> int:
        return self.config.tile_n // self.epilogue.sides

    @property
    def interleaved(self) -> bool:
        return self.epilogue.gate.interleaved

    @property
    def skips_blocks(self) -> bool:
        """Most groups end in a part of a tile. Whether its empty blocks of 64 rows are left out."""
        return self.form in _RAGGED_ROWS and not (self.config.swap or self.config.lockstep)

    @property
    def a_parts(self) -> int:
        """How many copies bring a stage of `a`: one for each block, if those that are left out need not be loaded."""
        leaves_some = (self.skips_blocks or self.config.level) and self.k_major[0] and not self.gather
        return self.config.tile_m // WGMMA_ROWS if leaves_some else 1

    @property
    def weights(self) -> int:
        """How many tensors stand for b."""
        return self.members * self.epilogue.sides

    @property
    def scale_span(self) -> int:
        """How many adjacent columns of a tile are sure to share a blockwise scale."""
        span = math.gcd(self.out_tile_n, SCALE_BLOCK)
        return span if self.blockwise and self.blockwise.aligned else 1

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
        if self.config.swap:  # It is transposed on the way, in squares of 16.
            in_squares = self.config.level > 0 or (self.form == Form.DENSE and self.config.tile_m % 16 == 0)
            fits = residual is None and out.itemsize == 2 and in_squares
        return self.config.store_buffers > 0 and self.aligned_out and fits and self.store_row_bytes >= 32

    @property
    def store_row_bytes(self) -> int:
        """The width of one staged chunk: the widest swizzle that divides the tile."""
        width = (WARP_ROWS if self.config.swap else self.out_tile_n) * self.epilogue.out.itemsize
        return min(width & -width, 128)

    def table(self, capacity: int) -> "TableSpec":
        return TableSpec(self, capacity)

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
