"""The shape of a decode-attention kernel, and the rule that picks one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.common.attention.append import AppendArguments
from cutlass_ops.kernels.common.attention.arguments import ABSENT, PLAN_ENTRY_BYTES, AttentionArguments, Features
from cutlass_ops.kernels.runtime.layout import round_up
from cutlass_ops.kernels.sm90 import hardware

UNIT_ROWS = (8, 16, 32, 64, 128)
CONSUMER_BARRIER = 1
_STATS_BYTES = 4 * 16 * 8  # row_max and row_sum for each row of four warps
_FLAG_BYTES = 16
_LATENT_BYTES, _ROPE_BYTES, _LATENT_KEYS = 1024, 128, 32
LATENT_WARP_COLUMNS, LATENT_ROWS = 128, 32
PRODUCTS_BYTES = 4 * 16 * _LATENT_KEYS  # of one warp, on one tile


@dataclass(frozen=True)
class DecodeSpec:
    """Everything that a compiled kernel depends on. One that cannot run is refused here."""

    features: Features
    rows: int  # of a unit
    stages: int
    copy_bytes: int = 16  # The rows of an FP8 cache may be aligned to 8 bytes only.

    arch = "sm_90a"

    def __post_init__(self) -> None:
        if self.rows not in UNIT_ROWS or self.stages < 2:
            raise ValueError(f"{self} cannot run: it needs two stages, and rows among {UNIT_ROWS}")
        if self.shared_bytes > hardware.SHARED_PER_CTA:
            raise ValueError(
                f"{self} cannot run: it needs {self.shared_bytes} bytes of shared memory, "
                f"and a CTA has {hardware.SHARED_PER_CTA}"
            )

    @property
    def name(self) -> str:
        form = "_latent" if self.features.rope else "_append" * bool(self.features.append)
        return f"sm90_decode_{self.rows}x{self.features.head_size}{form}"

    @property
    def tile_keys(self) -> int:
        return _LATENT_KEYS if self.features.rope else 128 // self.features.cache.itemsize

    @property
    def row_groups(self) -> int:
        """The number of 16-row groups that the consumer warps split a unit into. Spare warps split the keys."""
        return max(1, self.rows // 16)

    @property
    def key_groups(self) -> int:
        return 1 if self.features.rope else max(1, 4 // self.row_groups)

    @property
    def column_groups(self) -> int:
        """A latent is too wide for one warp's registers, so several split its columns."""
        return _LATENT_BYTES // (2 * LATENT_WARP_COLUMNS) if self.features.rope else 1

    @property
    def warp_columns(self) -> int:
        return LATENT_WARP_COLUMNS if self.features.rope else self.features.head_size

    @property
    def consumer_warps(self) -> int:
        return self.row_groups * self.key_groups * self.column_groups

    @property
    def row_bytes(self) -> int:
        """The padded size of one key's K, or of its V."""
        return (
            _LATENT_BYTES
            if self.features.rope
            else round_up(self.features.head_size * self.features.cache.itemsize, 64)
        )

    @property
    def key_bytes(self) -> int:
        """A row of a stage holds the K and then the V; or a latent, which is both, and then K's rotary columns."""
        return self.row_bytes + (_ROPE_BYTES if self.features.rope else self.row_bytes)

    @property
    def value_offset(self) -> int:
        return 0 if self.features.rope else self.row_bytes

    @property
    def stage_bytes(self) -> int:
        return self.tile_keys * self.key_bytes

    @property
    def entries_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def stats_offset(self) -> int:
        return self.entries_offset + self.stages * PLAN_ENTRY_BYTES

    @property
    def flag_offset(self) -> int:
        """Warps that split the columns share no stats, and pass their products to each other there."""
        return self.stats_offset + (self.consumer_warps * PRODUCTS_BYTES if self.features.rope else _STATS_BYTES)

    @property
    def new_rows_offset(self) -> int:
        return self.flag_offset + _FLAG_BYTES

    @property
    def new_row_bytes(self) -> int:
        """A prepared head of the new token, padded so that a warp reads eight of them from all banks."""
        return round_up(self.features.head_size * self.features.q.itemsize, 64) + 16

    @property
    def barriers_offset(self) -> int:
        append = self.features.append
        return self.new_rows_offset + (append.ratio + 2 if append else 0) * self.new_row_bytes

    @property
    def combines(self) -> bool:
        return self.row_groups == self.column_groups == 1

    @property
    def asserts(self) -> bool:
        return self.features.append is not None

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + 2 * 8 * self.stages

    @property
    def ctas_per_sm(self) -> int:
        """Two where registers and shared memory allow, so that the next kernel can start beside this one."""
        light = self.rows <= 16 and self.rows * self.features.head_size <= 1024
        return min(2, hardware.ctas_that_fit(self.shared_bytes)) if light else 1

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.decode.kernel import Decode

        append, q_rope = AppendArguments() if self.features.append else (), ABSENT if self.features.rope else ()
        return Decode(self), AttentionArguments(append=append, q_rope=q_rope)


@dataclass(frozen=True)
class PlanSpec:
    """The kernel that plans a mask, by itself."""

    features: Features
    tile_keys: int

    arch = "sm_90a"
    name = "mask_plan"

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.common.attention.plan import Planner

        return Planner(self.features, self.tile_keys).launch, AttentionArguments()


def unit_rows(rows: int, head_size: int) -> int:
    """Returns the smallest unit that holds all the rows of a KV head, so that it is read once, if registers allow."""
    sizes = UNIT_ROWS if head_size <= 128 else UNIT_ROWS[:-1]
    return next((size for size in sizes if size >= rows), sizes[-1])


def all_specs(features: Features) -> list[DecodeSpec]:
    """Returns every spec that `choose` can return for an aligned cache."""
    return list(dict.fromkeys(choose(features, rows, 16) for rows in UNIT_ROWS))


def choose(features: Features, rows: int, copy_bytes: int) -> DecodeSpec:
    """More stages measured slower, at every head size."""
    if features.rope:
        return DecodeSpec(features, *((16, 2) if rows <= 16 else (LATENT_ROWS, 3)), copy_bytes)
    return DecodeSpec(features, unit_rows(rows, features.head_size), 3, copy_bytes)
