"""`latent_attention`: a few new tokens attend to the compressed cache of multi-head latent attention (MLA)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.request import AttentionRequest, Latent
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.ops import limits
from cutlass_ops.ops.attend import checks
from cutlass_ops.ops.attend.call import AttentionCall
from cutlass_ops.ops.attend.reference import compute
from cutlass_ops.ops.checks import FLOATS, FP8, check_tensor, refuse_shape
from cutlass_ops.ops.decode_attention import MAX_QUERIES, check_splits
from cutlass_ops.ops.operator import Operator, Output
from cutlass_ops.ops.scales import block_count

MAX_LATENT_SIZE = 512
MAX_ROPE_SIZE = 64
MAX_PROJECTED_SIZE = 256


def latent_attention(
    q: Tensor,
    q_rope: Tensor,
    k: Tensor,
    k_rope: Tensor,
    *,
    scale: float,
    weight: Tensor | None = None,
    weight_scale: Tensor | None = None,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `decode_attention`, where all heads share the keys `cat([k, k_rope], -1)` and the values `k`.

    With a `weight`, each head has the keys `cat([k @ w[:N].T, k_rope], -1)` and the values `k @ w[N:].T`, where `w` is
    its `N + V` rows of the weight. Those are never stored. The result is `[B, H, Q, C]`, or then `[B, H, Q, V]`.

    Args:
        q: `[B, H, Q, C]`, or with a weight `[B, H, Q, N]`; bf16 or fp16, with `Q` at most 16.
        q_rope: `[B, H, Q, R]`, with `R` a multiple of 8 up to 64.
        k: the latent cache, `[B, 1, S, C]` or pages `[P, 1, page, C]`, with `C` a multiple of 16 up to 512.
        k_rope: like `k`, with `R` columns. The two may be slices of one tensor.
        scale: multiplies the logits. The model sets it by `N + R`, so it has no default.
        weight: the up-projection `[H * (N + V), C]`, of q's dtype or FP8. `N` and `V` are multiples of 8 up to 256.
        weight_scale: float32, for an FP8 weight: one value, one for each row, or one for each block of 128×128.
        seqlens: integers `[B]`, the keys in use, the new tokens included. Clamped to the cache's capacity.
        mask: bool or additive, broadcast to `[B, H, Q, S]`. Only False and -inf drop a key.
        page_table: integers `[B, pages]`; needs `seqlens`. A page number outside the pool reads as zeros.
        causal: hide the keys after a query's own. By default, on if `seqlens` is given.
        num_splits: cut each sequence into this many parts, so that its bits do not depend on the rest of the batch.
        return_lse: also return the natural log of the softmax's denominator, fp32 `[B, H, Q]`.
    """
    out, lse = OPERATOR(
        q, q_rope, k, k_rope, scale, weight, weight_scale, seqlens, mask, page_table, causal, num_splits, return_lse
    )
    return (out, lse) if return_lse else out


@dataclass
class LatentAttention(AttentionCall):
    q: Tensor
    q_rope: Tensor
    k: Tensor
    k_rope: Tensor
    scale: float
    weight: Tensor | None = None
    weight_scale: Tensor | None = None
    seqlens: Tensor | None = None
    mask: Tensor | None = None
    page_table: Tensor | None = None
    causal: bool | None = None
    num_splits: int | None = None
    return_lse: bool = False
    nan_if_masked: bool = False  # for the pass, as in `decode_attention`

    name = "latent_attention"

    def check(self) -> list[Output]:
        q, q_rope, k, k_rope = self.q, self.q_rope, self.k, self.k_rope
        checks.check_query("q", q, MAX_LATENT_SIZE if self.weight is None else MAX_PROJECTED_SIZE)
        if q.shape[2] > MAX_QUERIES:
            refuse_shape("q", q, f"[B, H, Q, D] with Q at most {MAX_QUERIES}")
        for name, tensor in (("q_rope", q_rope), ("k", k), ("k_rope", k_rope)):
            check_tensor(name, tensor, (q.dtype,), q.device)
        checks.check_query("q_rope", q_rope, MAX_ROPE_SIZE)
        if q_rope.shape[:3] != q.shape[:3]:
            refuse_shape("q_rope", q_rope, f"[B, H, Q, R] with [B, H, Q] = {list(q.shape[:3])}, as in q")
        if k.ndim != 4 or k.shape[1] != 1 or (self.page_table is None and k.shape[0] != q.shape[0]):
            refuse_shape("k", k, f"[B, 1, S, C] with B = {q.shape[0]}, or pages with a page_table")
        if k.shape[3] % 16 != 0 or not 0 < k.shape[3] <= MAX_LATENT_SIZE:
            refuse_shape("k", k, f"[B, 1, S, C] with C a multiple of 16 from 16 to {MAX_LATENT_SIZE}")
        if k_rope.shape != (wanted := (*k.shape[:3], q_rope.shape[3])):
            refuse_shape("k_rope", k_rope, f"{list(wanted)}, as k with the columns of q_rope")
        width = self._checked_width()
        capacity = checks.checked_lengths(q, k, self.seqlens, self.page_table)
        if self.mask is not None:
            checks.check_mask("mask", self.mask, (torch.bool, *FLOATS), q, capacity)
        checks.check_scale_and_window(self.scale, None)
        check_splits(self.num_splits)
        limits.check_decode(q, k, self.page_table, self.num_splits)
        return self.outputs(width)

    def _checked_width(self) -> int:
        """Returns that of the result."""
        q, weight, scale, columns = self.q, self.weight, self.weight_scale, self.k.shape[3]
        if (scale is not None) != (weight is not None and weight.dtype in FP8):
            given = "is None" if scale is None else "was given"
            raise ValueError(f"weight_scale {given}; it must be given with an FP8 weight, and only then")
        if weight is None:
            if q.shape[3] != columns:
                refuse_shape("q", q, f"[B, H, Q, C] with C = {columns} as in k, unless a weight is given")
            return columns
        check_tensor("weight", weight, (q.dtype, *FP8), q.device)
        _, heads, _, depth = q.shape
        if weight.ndim != 2 or weight.shape[1] != columns or heads == 0 or weight.shape[0] % heads != 0:
            refuse_shape("weight", weight, f"[H * (N + V), C] with H = {heads} and C = {columns}")
        rows, width = weight.shape[0], weight.shape[0] // heads - depth
        if width % 8 != 0 or not 0 < width <= MAX_PROJECTED_SIZE:
            refuse_shape("weight", weight, f"[{heads} * ({depth} + V), C], V a multiple of 8 to {MAX_PROJECTED_SIZE}")
        if scale is not None:
            check_tensor("weight_scale", scale, (torch.float32,), q.device)
            by_row, by_block = [rows, 1], [block_count(rows), block_count(columns)]
            if list(scale.shape) not in ([], [1], [1, 1], by_row, by_block):
                refuse_shape("weight_scale", scale, f"one value, {by_row}, or in blocks {by_block}")
        return width

    def request(self, out: Tensor, lse: Tensor | None) -> AttentionRequest:
        return AttentionRequest(
            out=out, lse=lse, q=self.q, k=self.k, v=self.k, scale=self.scale, seqlens=self.seqlens, mask=self.mask,
            causal=self.seqlens is not None if self.causal is None else self.causal, page_table=self.page_table,
            num_splits=self.num_splits, nan_if_masked=self.nan_if_masked,
            latent=Latent(self.q_rope, self.k_rope, self.weight, self.weight_scale),
        )  # fmt: skip

    def compute(self, request: AttentionRequest) -> tuple[Tensor, Tensor]:
        q, (_, heads, _, depth) = self.q.float(), self.q.shape
        weight = None if self.weight is None else _widened(self.weight, self.weight_scale).unflatten(0, (heads, -1))
        with torch.autocast(q.device.type, enabled=False):
            q = torch.cat([q if weight is None else q @ weight[:, :depth], self.q_rope.float()], -1)
            out, lse = compute(replace(request, q=q, k=torch.cat([self.k, self.k_rope], -1)))
            return out if weight is None else out @ weight[:, depth:].mT, lse


def _widened(weight: Tensor, scale: Tensor | None) -> Tensor:
    if scale is not None and scale.numel() > 1 and len(scale) != len(weight):
        scale = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
    return weight.float() if scale is None else weight.float() * scale


OPERATOR = Operator(LatentAttention)
OP = OPERATOR.overload
