"""The shape of a Blackwell decode kernel, where things lie in its memories, and the rule that picks one."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_ops.kernels.common.attention.arguments import PLAN_ENTRY_BYTES, AttentionArguments, Features
from cutlass_ops.kernels.runtime.layout import round_up
from cutlass_ops.kernels.sm100 import hardware

LANES = hardware.TMEM_LANES  # also the keys of a tile, the columns of a block of V, and the consumer threads
CONSUMER_WARPS = LANES // 32
UNIT_ROWS = (16, 32)
MMA_DEPTH = 16
STRIP_BYTES = 128
RUN = 4  # keys or columns that lie side by side in a thread of a row
_BARRIER_BYTES = 8
_MIN_STAGES = 3  # a tile's K and V, and one on its way


def swizzled(rows: int, row: Any, byte: int, own: Any) -> Any:
    """Returns the offset of byte `byte + own` of a row in an operand of the MMA. The two share no bit.

    A matrix is cut into strips of columns, which follow one another. `own` is less than a strip's width.
    """
    strip, within = divmod(byte, STRIP_BYTES)
    return (strip * rows + row) * STRIP_BYTES + (own ^ (row & 7) * 16 ^ within)


class SharedOffsets(NamedTuple):
    """Offsets in shared memory. The first four are swizzled matrices."""

    stages: int
    widened: int  # the fp16 copy of an FP8 stage
    q: int
    weights: int
    exchange: int
    row_scales: int
    entries: int
    pipeline: int
    done: int  # the barrier that the tensor cores arrive at
    tmem_slot: int
    end: int


@dataclass(frozen=True)
class DecodeSpec:
    """Everything that a compiled kernel depends on. One that cannot run is refused here."""

    features: Features
    rows: int  # of a unit
    stages: int  # each the K or the V of a tile
    copy_bytes: int = 16  # The rows of an FP8 cache may be aligned to 8 bytes only.
    arch: str = "sm_100a"

    tile_keys = LANES

    def __post_init__(self) -> None:
        for used, limit, what in (
            (self.tmem_columns, hardware.TMEM_COLUMNS, "columns of tensor memory"),
            (self.shared_bytes, hardware.SHARED_PER_CTA, "bytes of shared memory"),
        ):
            if used > limit:
                raise ValueError(f"{self} cannot run: it needs {used} {what}, and a CTA has {limit}")
        if self.rows not in UNIT_ROWS or self.stages < _MIN_STAGES:
            raise ValueError(f"{self} cannot run: it needs {_MIN_STAGES} stages, and rows among {UNIT_ROWS}")

    combines = False

    @property
    def name(self) -> str:
        return f"sm100_decode_{self.rows}x{self.features.head_size}"

    @property
    def width(self) -> int:
        """The columns that q, K and V have room for."""
        return round_up(self.features.head_size, LANES)

    @property
    def depth(self) -> int:
        """The columns of q and K that are multiplied. Those past the head size are zeros."""
        return round_up(self.features.head_size, MMA_DEPTH)

    @property
    def row_bytes(self) -> int:
        """The bytes of a stage's row that are filled. The rest of V's affects only results that are not stored."""
        return round_up(self.features.head_size * self.features.cache.itemsize, 64)

    @property
    def stage_bytes(self) -> int:
        return LANES * self.width * self.features.cache.itemsize

    @property
    def widens(self) -> bool:
        return self.features.cache.itemsize == 1

    @property
    def row_threads(self) -> int:
        return LANES // self.rows

    @property
    def run_stride(self) -> int:
        """The distance, in keys or columns, between two runs of one thread."""
        return RUN * self.row_threads

    @property
    def exchange_stride(self) -> int:
        """The bytes of a row of 128 floats, padded so that eight threads' runs use all the banks."""
        return 4 * LANES + 4 * self.run_stride % 128

    @property
    def tmem_columns(self) -> int:
        """One column for each row and block of V. The logits are read first, so they reuse the first block's."""
        return hardware.tmem_allocation(self.rows * self.width // LANES)

    @property
    def shared(self) -> SharedOffsets:
        sizes = (
            self.stages * self.stage_bytes,
            self.widens * LANES * self.width * 2,
            self.rows * self.width * 2,
            self.rows * LANES * 2,
            self.rows * self.exchange_stride,
            self.rows * 4,
            self.stages * PLAN_ENTRY_BYTES,
            self.stages * 2 * _BARRIER_BYTES,
            _BARRIER_BYTES,
            4,
        )
        return SharedOffsets(*itertools.accumulate(sizes, initial=0))

    @property
    def shared_bytes(self) -> int:
        return self.shared.end

    @property
    def ctas_per_sm(self) -> int:
        """Two where registers and shared memory allow, so that one works while the other waits for an MMA."""
        fit = hardware.SHARED_PER_SM // (self.shared_bytes + hardware.SHARED_RESERVED)
        return min(2, fit) if self.copy_bytes == 16 else 1

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm100.decode.kernel import Decode
        from cutlass_ops.kernels.sm100.decode.mma import TensorCores

        return Decode(self, TensorCores), AttentionArguments()


def all_specs(features: Features, arch: str) -> list[DecodeSpec]:
    """Returns every spec that `choose` can return for an aligned cache."""
    return list(dict.fromkeys(choose(features, rows, 16, arch) for rows in UNIT_ROWS))


def choose(features: Features, rows: int, copy_bytes: int, arch: str) -> DecodeSpec:
    """Returns the spec for a KV head of `rows` rows. With more rows than a unit, it is read once for each unit."""
    few, many = UNIT_ROWS
    is_fp8 = features.cache.itemsize == 1
    if rows <= few or features.head_size > LANES:
        return DecodeSpec(features, few, 4 if is_fp8 else 3, copy_bytes, hardware.dsl_arch(arch))
    return DecodeSpec(features, many, 8 if is_fp8 else 6, copy_bytes, hardware.dsl_arch(arch))
