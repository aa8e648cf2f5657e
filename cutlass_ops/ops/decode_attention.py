"""`decode_attention`: a few new tokens attend to a dense or paged KV cache."""

import math

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, limits, shortcut
from cutlass_ops.ops.attend import checks
from cutlass_ops.ops.attend.reference import attend, dense_cache, keys_in_reach
from cutlass_ops.ops.checks import FLOATS, FP8, check_are_tensors, check_tensor, refuse_shape, refuse_type

MAX_QUERIES = 16
MAX_SPLITS = 256


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last `Q` tokens of each sequence. Query `i` sits at position `length - Q + i`.

    A row with no live key gives 0, and -inf as its log-sum-exp. Slots that no query of a KV head sees may
    hold anything, NaN included.

    Args:
        q: `[B, Hq, Q, D]`, bf16 or fp16, with `Q` at most 16 and `D` a multiple of 8 up to 256.
        k: `[B, Hkv, S, D]`, or pages `[P, Hkv, page, D]`; of q's dtype or FP8, with any outer strides.
        v: like `k`.
        seqlens: integers `[B]`, the keys in use, the new tokens included. Clamped to the cache's capacity.
        mask: bool or additive, broadcast to `[B, Hq, Q, S]`. Only False and -inf drop a key.
        page_table: integers `[B, pages]`; needs `seqlens`. A page number outside the pool reads as zeros.
        scale: multiplies the logits; `D ** -0.5` by default.
        window: how many keys a query sees, counting back from and including its own.
        causal: hide the keys after a query's own. By default, on if `seqlens` or `window` is given.
        softcap: logits become `softcap * tanh(logit / softcap)`, before the mask is added.
        sinks: `[Hq]`, one more logit for each head that counts in the softmax's denominator only.
        k_scale: float32, one value or `[Hkv]`; multiplies `k`.
        v_scale: likewise for `v`.
        num_splits: cut each sequence into this many parts, so that its bits do not depend on the rest of
            the batch. By default the batch's work is shared evenly over the chip.
        return_lse: also return the natural log of the softmax's denominator, fp32 `[B, Hq, Q]`.
    """
    check_are_tensors(
        {"q": q, "k": k, "v": v},
        dict(seqlens=seqlens, mask=mask, page_table=page_table, sinks=sinks, k_scale=k_scale, v_scale=v_scale),
    )
    checks.check_number("scale", scale)
    checks.check_number("softcap", softcap)
    checks.check_count("window", window)
    checks.check_count("num_splits", num_splits)
    if causal is not None and not isinstance(causal, bool):
        refuse_type("causal", causal, "True, False or None")
    checks.check_flag("return_lse", return_lse)
    out, lse = _call(
        q, k, v, seqlens, mask, page_table, scale, window, causal, softcap, sinks, k_scale, v_scale, num_splits,
        return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def run_into(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    nan_if_masked: bool = False,
) -> None:
    """Writes the result to `out`, dense with D innermost, and to a contiguous `lse`. The arguments are checked."""
    limits.check_decode(q, k, page_table, num_splits)
    if scale is None:
        scale = q.shape[3] ** -0.5
    if causal is None:
        causal = seqlens is not None or window is not None
    arguments = (q, k, v, seqlens, mask, page_table, scale, window, causal, softcap, sinks, k_scale, v_scale)
    kernel = dispatch.kernel_for("decode_attention", out.device)
    if kernel is None:
        result, log_sum = reference(*arguments)
        out.copy_(result.masked_fill(log_sum[..., None] == -math.inf, math.nan) if nan_if_masked else result)
        if lse is not None:
            lse.copy_(log_sum)
    else:
        kernel(out, lse, *arguments, num_splits, nan_if_masked)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None,
    mask: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp in plain PyTorch, in fp32. It is what runs on a CPU."""
    keys, values = dense_cache(k, page_table, k_scale), dense_cache(v, page_table, v_scale)
    in_reach = keys_in_reach(q, keys.shape[2], seqlens, window, causal)
    return attend(q, keys, values, in_reach, mask, scale, softcap, sinks)


def _checked_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    nan_if_masked: bool = False,
) -> tuple[Tensor, Tensor]:
    """Checks the arguments and returns the outputs, unwritten. This is also the op's fake."""
    if q.ndim != 4 or q.shape[2] > MAX_QUERIES:
        refuse_shape("q", q, f"[B, Hq, Q, D] with Q at most {MAX_QUERIES}")
    capacity = checks.checked_capacity(q, k, v, seqlens, page_table, (q.dtype, *FP8))
    device, heads, kv_heads = q.device, q.shape[1], k.shape[1]
    if mask is not None:
        checks.check_mask("mask", mask, (torch.bool, *FLOATS), q, capacity)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, device)
        if sinks.shape != (heads,):
            refuse_shape("sinks", sinks, f"[Hq] = [{heads}]")
    for name, factor in (("k_scale", k_scale), ("v_scale", v_scale)):
        if factor is not None:
            check_tensor(name, factor, (torch.float32,), device)
            if factor.shape != (kv_heads,) and factor.numel() != 1:
                refuse_shape(name, factor, f"one value or [Hkv] = [{kv_heads}]")
    checks.check_scale_and_window(scale, window)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or None")
    if num_splits is not None and not 1 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits}; it must be from 1 to {MAX_SPLITS}, or None")
    limits.check_decode(q, k, page_table, num_splits)
    return checks.empty_outputs(q, return_lse)


def _run(*args: object) -> tuple[Tensor, Tensor]:
    out, lse = _checked_outputs(*args)  # type: ignore[arg-type]
    run_into(out, lse if lse.ndim == 3 else None, *args[:14], *args[15:])  # type: ignore[arg-type]
    return out, lse


# The second output is the log-sum-exp, and is empty unless asked for. `nan_if_masked` is for the pass: a row
# with no live key and no sink then gives NaN, as a plain softmax does.
OP = library.define(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor? seqlens=None, Tensor? mask=None,"
    " Tensor? page_table=None, float? scale=None, SymInt? window=None, bool? causal=None, float? softcap=None,"
    " Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, int? num_splits=None,"
    " bool return_lse=False, bool nan_if_masked=False) -> (Tensor, Tensor)",
    shortcut.replayed("decode_attention", _run),
    _checked_outputs,
)
_call = shortcut.past_the_dispatcher(OP, _run)
