"""The shape of a prefill-attention kernel, and its layout of shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from cutlass_ops.kernels.common.attention.arguments import Features, PrefillArguments
from cutlass_ops.kernels.sm90 import hardware

CONSUMERS = 2  # warpgroups, with 64 queries each
TILE_ROWS = 64 * CONSUMERS
STAGES = 2
HEAD_SIZES = (64, 96, 128, 192, 256)  # Others are padded with zeros to the next of these.
WORK_BYTES, TILE_INFO_BYTES = 32, 8


class SharedOffsets(NamedTuple):
    """Byte offsets into shared memory."""

    q: int
    k: int
    v: int
    bias: int
    work_tiles: int  # what each stage of q holds
    tile_infos: int  # what each stage of k holds
    next_work: int
    barriers: int
    end: int


@dataclass(frozen=True)
class PrefillSpec:
    """Everything that a compiled kernel depends on. One that cannot run is refused here."""

    features: Features
    tile_keys: int
    q_stages: int
    staged_bias: bool = False  # it comes by TMA; otherwise each lane reads its own entries, with any strides
    planned: bool = False  # the mask's tiles are classified first
    dropout: bool = False
    any_scale: bool = False  # the scale may be 0 or negative

    arch = "sm_90a"

    def __post_init__(self) -> None:
        if self.shared.end > hardware.SHARED_PER_CTA:
            raise ValueError(
                f"{self} cannot run: it needs {self.shared.end} bytes of shared memory, "
                f"and a CTA has {hardware.SHARED_PER_CTA}"
            )

    @property
    def name(self) -> str:
        values = f"x{self.value_width}" if self.features.narrow_values else ""
        return f"sm90_attention_{TILE_ROWS}x{self.tile_keys}x{self.width}{values}"

    @property
    def width(self) -> int:
        return _width(self.features)

    @property
    def value_width(self) -> int:
        return _value_width(self.features)

    @property
    def copies_rows(self) -> bool:
        """Whether K and V come row by row and not by TMA: pages can be small, and unused slots must become zeros."""
        return self.features.seqlens is not None

    @property
    def producer_threads(self) -> int:
        return 128 if self.copies_rows else 32

    @property
    def scales_first(self) -> bool:
        """Whether the logits are scaled before the softmax. Otherwise the exponential does it, at no cost."""
        return self.any_scale or self.features.softcap or self.features.mask not in (None, torch.bool)

    @property
    def rescale_threshold(self) -> float:
        """How far a logit may exceed `row_max` before that is raised and the accumulator is rescaled.

        Most tiles then skip that work. Narrow heads have too little of it to pay for the branch.
        """
        return 4.0 if self.value_width >= 128 and not self.copies_rows else 0.0

    @cached_property
    def shared(self) -> SharedOffsets:
        return _offsets(self.features, self.tile_keys, self.q_stages, self.staged_bias)

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.prefill.kernel import Prefill

        return Prefill(self), PrefillArguments()


def choose(features: Features, staged_bias: bool = False, *options: bool) -> PrefillSpec:
    """Returns the spec with the most keys that registers and shared memory allow, and two stages of q if they fit.

    `options` are the spec's remaining fields.
    """
    shapes = ((keys, stages) for keys in (128, 64, 32)[_value_width(features) > 128 :] for stages in (2, 1))
    shape = next(shape for shape in shapes if _offsets(features, *shape, staged_bias).end <= hardware.SHARED_PER_CTA)
    return PrefillSpec(features, *shape, staged_bias, *options)


def _width(features: Features) -> int:
    return next(size for size in HEAD_SIZES if size >= features.head_size)


def _value_width(features: Features) -> int:
    """The same lanes copy the rows of K and of V, so both need the same swizzle. That of 96 columns is its own."""
    if (width := _width(features)) % 64:
        return width
    return next(size for size in HEAD_SIZES if size >= features.value_size and size % 64 == 0)


def _offsets(features: Features, tile_keys: int, q_stages: int, staged_bias: bool) -> SharedOffsets:
    row = 2 * _width(features)
    bias = TILE_ROWS * (features.mask.itemsize if features.mask and staged_bias else 0)
    sizes = (
        q_stages * TILE_ROWS * row,
        *(STAGES * tile_keys * each for each in (row, 2 * _value_width(features), bias)),
        q_stages * WORK_BYTES,
        STAGES * TILE_INFO_BYTES,
        8,
        16 * (q_stages + 2 * STAGES),
    )
    return SharedOffsets(*accumulate(sizes, initial=0))
