"""Hopper's rules for a matmul's config, and its plan of shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from cutlass_ops.kernels.gemm.combine import MAX_CLUSTER, CombineArguments, CombineVariant
from cutlass_ops.kernels.gemm.cute.spec import (
    KNOWN_SIZES,
    MMA_ROWS,
    RAGGED_ROWS,
    RESIDENT_SCALE_BYTES,
    STAGE_K_BYTES,
    STORE_BUFFER_BYTES,
    SharedPlan,
    TileConfig,
    TileSpec,
    check_rules,
)
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.gemm.tail import Tail
from cutlass_ops.kernels.runtime.layout import round_up
from cutlass_ops.kernels.sm90 import hardware

MAX_ACCUMULATORS = 208  # registers a thread, out of 232
_MAX_STREAMING_ROWS = 16


@dataclass(frozen=True)
class GemmConfig(TileConfig):
    """A config that cannot run is refused when it is made."""

    def __post_init__(self) -> None:
        rules = {
            "each consumer needs a multiple of 64 rows": self.rows % (MMA_ROWS * self.tile_warpgroups) == 0,
            "WGMMA takes 8 to 256 columns, in steps of 8": self.columns % 8 == 0 and 8 <= self.columns <= 256,
            "the accumulators exceed the registers": self.accumulators(promote=False) <= MAX_ACCUMULATORS,
            "ping-pong needs two consumers and a whole K": not self.pingpong
            or (self.consumers, self.split_k) == (2, 1),
            "a cluster multicasts, splits K or adds up rows": self.cluster
            in (self.multicast, self.split_k, self.footprint.terms),
            "level tiles are swapped, blocks of 64 rows in runs of 16 or 32, and alone along M": not self.level
            or (self.swap and self.level in (16, 32) and self.tile_m % MMA_ROWS == 0 and self.cluster_m == 1),
            f"a cluster has at most {MAX_CLUSTER} CTAs": self.cluster <= MAX_CLUSTER,
            "a pipeline needs two stages": self.stages >= 2,
            f"it needs {self.shared.end} bytes of shared memory, and a CTA has {hardware.SHARED_PER_CTA}": (
                self.shared.end <= hardware.SHARED_PER_CTA
            ),
        }
        check_rules(self, rules)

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
    def handover(self) -> float | None:
        """A part of it is latency, which is more steps of a small tile."""
        return 2 + 2 * 128**2 / (self.tile_m * self.tile_n) if self.tile_m >= 128 and self.split_k == 1 else None

    def accumulators(self, promote: bool) -> int:
        """Returns the number of registers that a thread accumulates in."""
        return (self.blocks + promote) * self.columns // 2

    @cached_property
    def shared(self) -> SharedPlan:
        resident, a_bytes = self.footprint.resident, self.stages * self.tile_m * self.footprint.operand_bytes[0]
        scales = reduction = 0
        term_bytes = 4 * self.tile_n * self.footprint.terms if self.footprint.terms > 1 else 0
        if resident:
            scales = self.resident_steps * resident.rows * self.footprint.operand_bytes[0]
            reduction = scales + self.resident_steps * RESIDENT_SCALE_BYTES
            a_bytes = round_up(reduction + STAGE_K_BYTES, 1024)  # WGMMA reads that far past the rows.
        sizes = (
            a_bytes,
            self.stages * self.tile_n * self.footprint.operand_bytes[1],
            4 * self.consumers * self.store_buffers * STORE_BUFFER_BYTES,
            self.stages * self.scale_bytes,
            self.split_k_buffers * (self.split_k - 1) * self.partial_bytes,
            self.vector_slots * self.vector_bytes + term_bytes,
            8 * (2 * self.stages + 2 * self.vector_slots + self.split_k_buffers + bool(term_bytes)),
        )
        plan = SharedPlan(*accumulate(sizes, initial=0))
        return plan._replace(resident_scales=scales, reduction=reduction, terms=plan.barriers - term_bytes)


def most_ctas(config: GemmConfig) -> int:
    """Returns how many CTAs may share an SM. The smallest have the registers to come in threes."""
    return 3 if config.tile_m == 8 and config.consumers == 1 else 2


@dataclass(frozen=True, kw_only=True)
class GemmSpec(TileSpec):
    config: GemmConfig
    arch: str = "sm_90a"
    streams_packed: bool = False

    family = "sm90"

    def __post_init__(self) -> None:
        super().__post_init__()
        config, sides = self.config, self.epilogue.sides
        parts = zip((config.tile_m, self.out_tile_n, self.out_tile_n), self.k_major, strict=False)
        rules = {
            "with promotion, the accumulators exceed the registers": config.accumulators(self.promote)
            <= MAX_ACCUMULATORS,
            "an operand that is not K-major needs 16 bits, and runs of 64": all(
                k_major or (rows % 64 == 0 and self.a.itemsize == 2) for rows, k_major in parts
            ),
            "a thread must hold both sides": (config.blocks if config.swap else config.columns // 8) % sides == 0,
            "blockwise scales need promotion": self.promote or not self.blockwise,
            "level tiles need groups of K-major rows, and no gate": not config.level
            or (self.form in RAGGED_ROWS and self.k_major[0] and sides == 1),
            "packed weights take WGMMA's rows, and are not shared": not self.packed
            or (config.swap and config.cluster_m == 1 and self.form in (Form.DENSE, Form.MERGED, Form.RAGGED_M)),
            "a prologue or a sum needs one consumer, and one swapped tile of eight rows": not (
                self.prologue or self.combine
            )
            or (config.swap and (config.tile_m, config.consumers, config.multicast) == (8, 1, 1)),
        }
        check_rules(self, rules)

    @property
    def by_warp(self) -> bool:
        """Whether the warp-level MMA takes the place of WGMMA."""
        return self.packed is not None and self.config.tile_m <= 16

    @property
    def can_stream(self) -> bool:
        """Streaming holds up the first MMA, which costs nothing only if the consumers outrun the loads by far."""
        config = self.config
        is_light = config.swap and config.tile_m <= _MAX_STREAMING_ROWS and (self.format is None or self.streams_packed)
        is_rows = self.form == Form.RAGGED_M and self.gather is None
        return is_light and config.multicast == 1 and (self.form in KNOWN_SIZES or is_rows)

    @property
    def ctas_per_sm(self) -> int:
        """Several, where registers and shared memory allow: the next kernel can then start beside this one."""
        is_light = self.config.accumulators(self.promote) * self.config.consumers <= 128
        return min(most_ctas(self.config), hardware.ctas_that_fit(self.config.shared.end)) if is_light else 1

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.gemm.kernel import Gemm

        return Gemm(self), (self.example_arguments(), 0, 0, Tail())


@dataclass(frozen=True)
class CombineSpec:
    """The kernel that adds up the experts of several tokens."""

    variant: CombineVariant

    arch = "sm_90a"
    name = "sm90_combine_experts"

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.gemm.combine import CombineKernel

        return CombineKernel(self.variant), CombineArguments()
