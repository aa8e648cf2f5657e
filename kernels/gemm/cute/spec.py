"""What a CuTe matmul is compiled for. Hopper and Blackwell each extend these types with their own rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from cutlass_ops.kernels.gemm import tail
from cutlass_ops.kernels.gemm.arguments import GemmArguments, RowViews, blank_arguments
from cutlass_ops.kernels.gemm.combine import CombineArguments, CombineVariant
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.scale import ColumnScale, RowScale
from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term
from cutlass_ops.kernels.gemm.formats import blockwise, packed
from cutlass_ops.kernels.gemm.formats.blockwise import Blockwise
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.prologue.rows import Residency, RowPrologue
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.runtime.layout import ceil_div

MMA_ROWS = 64  # of one warpgroup
WARP_ROWS = 16
STAGE_K_BYTES = 128  # the widest swizzle; for FP8 also the span between promotions
STORE_BUFFER_BYTES = WARP_ROWS * 128
GATHER_THREADS = 64
RESIDENT_SCALE_BYTES = 4 * 8  # a prologue's scales, for the eight rows of a tile
KNOWN_SIZES = (Form.DENSE, Form.BATCHED, Form.MERGED)  # the forms whose tiles the host can count
RAGGED_ROWS = (Form.RAGGED_M, Form.LIST)


def check_rules(subject: object, rules: dict[str, bool]) -> None:
    for reason, holds in rules.items():
        if not holds:
            raise ValueError(f"{subject} cannot run: {reason}")


class Problem(NamedTuple):
    """What the heuristics choose a config by."""

    m: int  # of a group; if they differ, their mean
    n: int  # of a gated matmul, both sides together
    k_bytes: int
    promote: bool
    groups: int = 1
    sides: int = 1
    k_major: tuple[bool, ...] = (True, True)
    blockwise: bool = False
    row_tiles: int = 0  # the most that ragged groups can have together, if that is one for each row


class Footprint(NamedTuple):
    """What a variant of the matmul keeps in shared memory for each row of a, and for each column of b."""

    vectors: tuple[int, int] = (1, 2)  # of the epilogue
    operand_bytes: tuple[int, int] = (STAGE_K_BYTES, STAGE_K_BYTES)  # in each stage
    scale_bytes: tuple[int, int] = (0, 0)  # in each stage
    resident: Residency | None = None  # A prologue's rows take the place of the stages of `a`.
    terms: int = 1  # the rows that a cluster adds up

    @staticmethod
    def of(epilogue: Epilogue, format: Blockwise | Packed | None) -> "Footprint":
        vectors = max(len(epilogue.staged(Staging.A_ROW, Staging.ROW)), 1), max(len(epilogue.column_operands), 2)
        if isinstance(format, Packed):
            tables = format.stage_groups * sum(dtype.itemsize for dtype in format.tables.values())
            return Footprint(vectors, (2 * packed.TILE_K, packed.TILE_K * format.bits // 8), (0, tables))
        return Footprint(vectors, scale_bytes=(0, 0) if format is None else (4, 4))


class SharedPlan(NamedTuple):
    """Byte offsets into shared memory."""

    a: int
    b: int
    store: int
    scales: int
    split_k: int
    vectors: int
    barriers: int
    end: int
    resident_scales: int = 0  # These two belong to a prologue.
    reduction: int = 0
    terms: int = 0  # A cluster's rows meet here, with the last of the barriers.


@dataclass(frozen=True)
class TileConfig:
    """How the work is cut up."""

    tile_m: int
    tile_n: int  # of a gated matmul, both sides together
    stages: int
    consumers: int = 2  # warpgroups
    pingpong: bool = False  # the consumers take turns at whole tiles, so one's epilogue hides behind the other
    swap: bool = False  # An MMA needs 64 rows: with few tokens, the weights take the rows instead.
    cluster_m: int = 1  # CTAs that share a tile of b
    cluster_n: int = 1  # CTAs that share a tile of a
    split_k: int = 1  # CTAs that share an output tile
    store_buffers: int = 0  # for each warp; with none, registers go straight to global memory
    read_once: bool = False  # no other cluster wants a tile of b, so the L2 may drop it first
    footprint: Footprint = Footprint()  # noqa: RUF009
    lockstep: bool = False  # a group's last tile costs as much as the others, so CTAs that share operands stay abreast
    level: int = 0  # a group's rows are dealt evenly to its tiles, in runs of so many, and no empty run is multiplied

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def shared(self) -> SharedPlan:
        raise NotImplementedError

    @property
    def rows(self) -> int:
        """The tile's extent along the MMA's M."""
        return self.tile_n if self.swap else self.tile_m

    @property
    def columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def tile_warpgroups(self) -> int:
        """The number of warpgroups that work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def blocks(self) -> int:
        """The number of blocks of 64 rows that each of them holds."""
        return self.rows // (MMA_ROWS * self.tile_warpgroups)

    @property
    def handover(self) -> float | None:
        """The time, in steps of K, that a tile's partial sums take to be written or read. None if none is shared."""
        return None

    @property
    def multicast(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> int:
        return self.multicast * self.split_k * self.footprint.terms

    @property
    def vector_slots(self) -> int:
        return self.consumers // self.tile_warpgroups

    @property
    def vector_bytes(self) -> int:
        return 4 * self._of_tile(self.footprint.vectors)

    @property
    def scale_bytes(self) -> int:
        """The bytes of a format's scales in one stage."""
        return self._of_tile(self.footprint.scale_bytes)

    @property
    def stage_bytes(self) -> int:
        a, b = self.footprint.operand_bytes
        return self._of_tile((0 if self.footprint.resident else a, b)) + self.scale_bytes

    @property
    def resident_steps(self) -> int:
        """The most steps of K for which a CTA holds a prologue's rows."""
        return ceil_div(self.footprint.resident.steps, self.split_k) if self.footprint.resident else 0

    @property
    def split_k_buffers(self) -> int:
        """The number of a CTA's warps that receive partial sums."""
        return ceil_div(4 * self.consumers, self.split_k) if self.split_k > 1 else 0

    @property
    def partial_bytes(self) -> int:
        """The bytes of one warp's accumulators."""
        return 4 * WARP_ROWS * self.blocks * self.columns

    def _of_tile(self, each: tuple[int, int]) -> int:
        return self.tile_m * each[0] + self.tile_n * each[1]


@dataclass(frozen=True)
class Variant:
    """What a call asks of the kernel, whatever the config."""

    a: torch.dtype
    b: torch.dtype  # of a packed weight, the dtype that it is widened to
    epilogue: Epilogue
    promote: bool = False  # add the tensor cores' sum to fp32 registers after every stage
    aligned_out: bool = True  # The rows of the output and of a tile operand are contiguous runs of aligned 16 bytes.
    form: Form = Form.DENSE
    k_major: tuple[bool, ...] = (True, True)  # whether K is contiguous: in a, in b, and in a second side if it differs
    gather: torch.dtype | None = None
    format: Blockwise | Packed | None = None
    members: int = 1  # of a merged matmul
    prologue: RowPrologue | None = None
    combine: CombineVariant | None = None

    @staticmethod
    def usual(dtype: torch.dtype, *terms: Term, **fields: Any) -> "Variant":
        """Returns the variant for aligned operands and a bf16 output. Those of one byte are scaled before `terms`."""
        is_scaled = dtype.itemsize == 1 and "format" not in fields
        scales = (RowScale(torch.float32), ColumnScale(torch.float32)) if is_scaled else ()
        return Variant(dtype, dtype, Epilogue(torch.bfloat16, (*scales, *terms)), **fields)

    @property
    def blockwise(self) -> Blockwise | None:
        return self.format if isinstance(self.format, Blockwise) else None

    @property
    def packed(self) -> Packed | None:
        return self.format if isinstance(self.format, Packed) else None

    @property
    def interleaved(self) -> bool:
        return self.epilogue.interleaved

    @property
    def weights(self) -> int:
        """The number of tensors that stand for b."""
        return self.members * self.epilogue.sides

    @property
    def footprint(self) -> Footprint:
        rows, footprint = self.prologue, Footprint.of(self.epilogue, self.format)
        if self.combine:
            return footprint._replace(terms=self.combine.terms)
        if rows is None:
            return footprint
        steps = ceil_div(rows.k * self.a.itemsize, footprint.operand_bytes[0])
        return footprint._replace(resident=Residency(rows.rows, steps))

    @property
    def loads_a(self) -> bool:
        """Whether TMA brings the rows of `a`."""
        return self.gather is None and self.prologue is None

    def example_arguments(self) -> GemmArguments:
        blank = blank_arguments(self.epilogue, self.weights, self.members if self.form == Form.MERGED else 0)
        steps = (RowViews(),) * len(self.prologue.steps if self.prologue else ())
        return blank._replace(prologue=steps, combine=(CombineArguments(),) if self.combine else ())


@dataclass(frozen=True, kw_only=True)
class TileSpec(Variant):
    """Everything that a compiled matmul depends on."""

    config: TileConfig
    arch: str

    family: ClassVar[str]

    def __post_init__(self) -> None:
        config = self.config
        rules = {
            "K is split only if the host can bound the tiles": config.split_k == 1
            or self.form in KNOWN_SIZES
            or (self.form is Form.RAGGED_M and self.packed is not None),
            "gathered rows are K-major, at most 128, and not shared": self.gather is None
            or (self.k_major[0] and config.tile_m <= 128 and config.cluster_n == 1),
            "its footprint is that of another variant": config.footprint == self.footprint,
            "an interleaved gate needs stacked groups, and no blockwise scales": not self.interleaved
            or (self.form in (Form.RAGGED_M, Form.BATCHED) and not self.blockwise),
        }
        check_rules(self, rules)

    @property
    def name(self) -> str:
        marks = {
            self.form.name.lower(): self.form != Form.DENSE,
            "prologue": self.prologue,
            "gated": self.epilogue.gate,
            "interleaved": self.interleaved,
            "blockwise": self.blockwise,
            self.packed.name if self.packed else "int8": self.packed or self.a == torch.int8,
            "summed": self.combine,
        }
        return "_".join([self.config.name, *filter(marks.get, marks)])

    @property
    def ctas_per_sm(self) -> int:
        return 1

    @property
    def one_cta(self) -> "TileSpec":
        """The matmul whose stages are those of one CTA of this."""
        return self

    @property
    def tile_k(self) -> int:
        return self.config.footprint.operand_bytes[0] // self.a.itemsize

    @property
    def out_tile_n(self) -> int:
        return self.config.tile_n // self.epilogue.sides

    @property
    def shares_tail(self) -> bool:
        return self.config.handover is not None and self.form in KNOWN_SIZES

    @property
    def skips_blocks(self) -> bool:
        """Whether the empty blocks of 64 rows in a group's last tile are left out."""
        return self.form in RAGGED_ROWS and not (self.config.swap or self.config.lockstep)

    @property
    def a_parts(self) -> int:
        """The number of copies that bring a stage of `a`: one for each block, if empty ones need not be loaded."""
        leaves_some = (self.skips_blocks or self.config.level) and self.k_major[0] and not self.gather
        return self.config.tile_m // MMA_ROWS if leaves_some else 1

    @property
    def scale_span(self) -> int:
        """The number of adjacent columns of a tile that are sure to share a blockwise scale."""
        return math.gcd(self.out_tile_n, blockwise.BLOCK) if self.blockwise and self.blockwise.aligned else 1

    @property
    def staged(self) -> bool:
        """Whether the output passes through shared memory. One tile operand can take the same way in."""
        out, tile_dtypes = self.epilogue.out, [operand.content for operand in self.epilogue.staged(Staging.TILE)]
        fits = not tile_dtypes or (tile_dtypes == [out] and out.itemsize == 2)
        if self.config.swap:  # It is transposed on the way, in squares of 16.
            in_squares = self.config.level > 0 or (self.form == Form.DENSE and self.config.tile_m % 16 == 0)
            fits = not tile_dtypes and out.itemsize == 2 and in_squares
        return self.config.store_buffers > 0 and self.aligned_out and fits and self.store_row_bytes >= 32

    @property
    def store_row_bytes(self) -> int:
        """The width of one staged chunk: the widest swizzle that divides the tile."""
        width = (WARP_ROWS if self.config.swap else self.out_tile_n) * self.epilogue.out.itemsize
        return min(width & -width, 128)

    def tiles(self, m: int, n: int) -> int:
        """Returns the number of a cluster's tiles in an `m` × `n` output."""
        config = self.config
        return ceil_div(m, config.tile_m * config.cluster_m) * ceil_div(n, self.out_tile_n * config.cluster_n)

    def resident_clusters(self, sm_count: int) -> int:
        return max(1, sm_count * self.ctas_per_sm // self.config.cluster)

    def schedule(self, sm_count: int, tiles: int, k: int) -> tail.Schedule:
        """A cluster that splits K takes one tile only."""
        resident = tiles if self.config.split_k > 1 else self.resident_clusters(sm_count)
        handover = self.config.handover if self.shares_tail else None
        return tail.schedule(tiles, ceil_div(k, self.tile_k), resident, handover)

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        raise NotImplementedError
