"""One new token for each sequence, which a decode kernel prepares and writes to the cache before it attends."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import ABSENT, AppendVariant, Strided

MAX_RATIO = 16  # query heads for each KV head
HEAD_MULTIPLE = 32


class AppendArguments(NamedTuple):
    k: Strided = ABSENT
    v: Strided = ABSENT
    positions: Strided = ABSENT
    position_offset: Any = 0
    q_weight: Strided = ABSENT
    k_weight: Strided = ABSENT
    eps: Any = 0.0
    cos: Strided = ABSENT
    sin: Strided = ABSENT


@dataclass(frozen=True)
class Append:
    """The arguments of `fused_decode_attention`, which has their meanings."""

    k: Tensor
    v: Tensor
    positions: Tensor
    position_offset: int
    wraps: bool
    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float
    adds_one: bool
    cos: Tensor | None
    sin: Tensor | None
    rotary: int
    interleaved: bool

    def variant(self, ratio: int) -> AppendVariant:
        def dtype(tensor: Tensor | None) -> torch.dtype | None:
            return None if tensor is None else tensor.dtype

        by_pair = self.cos is not None and self.cos.shape[1] != self.rotary
        return AppendVariant(
            ratio, self.positions.dtype, self.wraps, dtype(self.q_weight), self.adds_one, dtype(self.cos), self.rotary,
            self.interleaved, by_pair,
        )  # fmt: skip

    def arguments(self) -> AppendArguments:
        def field(value: Any) -> Any:
            return Strided(value, *value.stride()) if isinstance(value, Tensor) else ABSENT if value is None else value

        given = AppendArguments(*(field(getattr(self, name)) for name in AppendArguments._fields))
        return given._replace(eps=float(self.eps))
