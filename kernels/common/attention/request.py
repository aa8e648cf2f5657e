"""A call of an attention op, as its launchers and its reference take it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.append import Append
from cutlass_ops.kernels.common.attention.arguments import ABSENT, AttentionArguments, Features, Sizes, Strided, Work
from cutlass_ops.kernels.runtime.layout import has_aligned_rows
from cutlass_ops.kernels.runtime.limits import MAX_HEAD_SIZE
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError

_DROPOUT_LEVELS = 2**16


class Latent(NamedTuple):
    """What `latent_attention` has beyond `decode_attention`."""

    q_rope: Tensor
    k_rope: Tensor
    weight: Tensor | None
    weight_scale: Tensor | None


@dataclass(frozen=True, kw_only=True)
class AttentionRequest:
    """The fields are the ops' checked arguments, with their defaults worked out. `mask` is `attention`'s bias."""

    out: Tensor  # with D innermost
    lse: Tensor | None = None  # contiguous
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool
    window: int | None = None
    seqlens: Tensor | None = None
    mask: Tensor | None = None
    page_table: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    num_splits: int | None = None
    nan_if_masked: bool = False
    dropout_p: float = 0.0
    seed: Tensor | None = None
    mask_plan: Tensor | None = None
    append: Append | None = None
    latent: Latent | None = None

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def rows(self) -> int:
        """The number of query rows that attend to one KV head."""
        return self.q.shape[1] // self.k.shape[1] * self.q.shape[2]

    @property
    def features(self) -> Features:
        optional = {name: getattr(self, name) for name in ("seqlens", "mask", "page_table", "sinks")}
        dtypes = {name: tensor.dtype for name, tensor in optional.items() if tensor is not None}
        append = None if self.append is None else self.append.variant(self.rows)
        softcap = self.softcap is not None
        head_size, narrow = self.q.shape[3], self.v.shape[3] if self.v.shape[3] < self.q.shape[3] else None
        rope = self.latent.k_rope.shape[3] if self.latent else 0
        return Features(
            self.q.dtype, self.k.dtype, head_size, softcap=softcap, append=append, rope=rope,
            narrow_values=None if rope else narrow, **dtypes,
        )  # fmt: skip

    @property
    def is_mask_worth_planning(self) -> bool:
        """Whether to classify a prefill's mask first. That reads it again, so an additive one must be broadcast."""
        view = broadcast_view(self.mask)
        return self.mask is not None and (self.mask.dtype == torch.bool or not (view.stride1 and view.stride2))

    @property
    def dropout_terms(self) -> tuple[int, float]:
        """The threshold and the factor of `DropoutArgs`."""
        threshold = round(self.dropout_p * _DROPOUT_LEVELS)
        return threshold, 0.0 if threshold == _DROPOUT_LEVELS else 1 / (1 - self.dropout_p)

    def sizes(self, row_blocks: int) -> Sizes:
        (batch, heads, queries, _), (pool_pages, kv_heads, page_size, _) = self.q.shape, self.k.shape
        window = min(self.window or self.capacity + queries, self.capacity + queries)
        lookahead, page_shift = 0 if self.causal else queries, page_size.bit_length() - 1
        ratio = heads // kv_heads
        return Sizes(
            batch, kv_heads, ratio, queries, row_blocks, self.capacity, window, lookahead, page_shift, pool_pages
        )

    def arguments(self, row_blocks: int, work: Work) -> AttentionArguments:
        """Returns the arguments of a CuTe kernel."""
        views = {
            name: view(getattr(self, name)) for name in ("q", "k", "v", "out", "lse", "seqlens", "page_table", "sinks")
        }
        return AttentionArguments(
            self.sizes(row_blocks), work, float(self.scale), float(self.softcap or 0), **views,
            mask=broadcast_view(self.mask), k_scale=per_head(self.k_scale), v_scale=per_head(self.v_scale),
            nan_if_masked=int(self.nan_if_masked), append=self.append.arguments() if self.append else (),
            q_rope=view(self.latent.q_rope) if self.latent else (),
        )  # fmt: skip

    @contextmanager
    def aligned(self, plan: Plan, *, out: int, q: int, cache: int) -> Iterator["AttentionRequest"]:
        """Yields the request with rows aligned to the given bytes. An unaligned tensor is written through a copy."""
        result = self.out if has_aligned_rows(self.out, out) else plan.empty(self.out.shape, self.out.dtype)
        k, v = (plan.with_aligned_rows(each, cache) for each in (self.k, self.v))
        yield replace(self, out=result, q=plan.with_aligned_rows(self.q, q), k=k, v=v)
        copies = [(self.out, result), *([(self.k, k), (self.v, v)] if self.append else [])]
        for written, copy in copies:
            if copy is not written:
                plan.call(Tensor.copy_, written, copy)

    def write_no_keys(self, plan: Plan) -> None:
        plan.call(Tensor.zero_, self.out)
        if self.lse is not None:
            plan.call(Tensor.fill_, self.lse, -math.inf)


def refuse_wide_heads(head_size: int) -> None:
    if head_size > MAX_HEAD_SIZE:
        raise UnsupportedError(f"the head size is {head_size}, and the CuTe kernels take up to {MAX_HEAD_SIZE}")


def view(tensor: Tensor | None) -> Strided:
    return ABSENT if tensor is None else Strided(tensor, *tensor.stride()[:4])


def broadcast_view(tensor: Tensor | None) -> Strided:
    """Returns a view with four dimensions, and stride 0 in those of one entry."""
    if tensor is None:
        return ABSENT
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return Strided(tensor, *[0] * (4 - len(strides)), *strides)


def per_head(scale: Tensor | None) -> Strided:
    return Strided(scale) if scale is not None and scale.numel() == 1 else view(scale)
