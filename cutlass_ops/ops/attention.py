"""`attention`: any number of queries, with a bias, dropout, and a dense or paged prefix."""

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, limits, shortcut
from cutlass_ops.ops.attend import checks
from cutlass_ops.ops.attend.backward import with_gradient
from cutlass_ops.ops.attend.dropout import draw_seed, dropout_factors
from cutlass_ops.ops.attend.reference import attend, dense_cache, keys_in_reach
from cutlass_ops.ops.checks import check_are_tensors, check_tensor, refuse_shape, refuse_type


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last `Q` tokens of each sequence. Query `i` sits at position `length - Q + i`.

    A row with no live key gives 0, and -inf as its log-sum-exp. Slots past `seqlens` and unused pages may hold
    anything, NaN included. The result has a gradient unless there is dropout; the log-sum-exp has none.

    Args:
        q: `[B, Hq, Q, D]`, bf16 or fp16, with `D` a multiple of 8 up to 256.
        k: `[B, Hkv, S, D]`, or pages `[P, Hkv, page, D]`; of q's dtype, with any outer strides.
        v: like `k`.
        bias: bool, or additive in q's dtype or fp32; broadcast to `[B, Hq, Q, S]`. Only False and -inf drop a key.
        dropout_p: the share of the softmax's weights to drop, from 0 to 1. It follows `torch.manual_seed`.
        causal: hide the keys after a query's own.
        window: hide the keys that are this many or more before a query's own. It does not imply `causal`.
        scale: multiplies the logits, before the bias is added; `D ** -0.5` by default.
        seqlens: integers `[B]`, the keys in use, the new tokens included. Clamped to the cache's capacity.
        page_table: integers `[B, pages]`; needs `seqlens`. A page number outside the pool reads as zeros.
        return_lse: also return the natural log of the softmax's denominator, before dropout, fp32 `[B, Hq, Q]`.
    """
    check_are_tensors({"q": q, "k": k, "v": v}, {"bias": bias, "seqlens": seqlens, "page_table": page_table})
    if isinstance(dropout_p, bool) or not isinstance(dropout_p, (int, float)):
        refuse_type("dropout_p", dropout_p, "a number from 0 to 1")
    checks.check_number("scale", scale)
    checks.check_count("window", window)
    checks.check_flag("causal", causal)
    checks.check_flag("return_lse", return_lse)
    seed = draw_seed(q.device) if dropout_p > 0 else None
    out, lse = OP(q, k, v, bias, seqlens, page_table, scale, window, causal, dropout_p, seed, return_lse)
    return (out, lse) if return_lse else out


def run_into(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = False,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
) -> None:
    """Writes the result to `out`, with D innermost, and to a contiguous `lse`. The arguments are checked."""
    limits.check_prefill(q, k, page_table, bias)
    if scale is None:
        scale = q.shape[3] ** -0.5
    arguments = (q, k, v, bias, seqlens, page_table, scale, window, causal, dropout_p, seed)
    kernel = dispatch.kernel_for("attention", out.device)
    if kernel is None:
        result, log_sum = reference(*arguments)
        out.copy_(result)
        if lse is not None:
            lse.copy_(log_sum)
    else:
        kernel(out, lse, *arguments)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seqlens: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    dropout_p: float,
    seed: Tensor | None,
    origin: tuple[int, int] = (0, 0),
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp in plain PyTorch, in fp32. It is what runs on a CPU.

    For a slice of a larger call with dropout, `origin` is its first sequence and query head.
    """
    keys, values = dense_cache(k, page_table), dense_cache(v, page_table)
    capacity = keys.shape[2]
    factors = None if seed is None else dropout_factors(seed, (*q.shape[:3], capacity), dropout_p, origin)
    return attend(q, keys, values, keys_in_reach(q, capacity, seqlens, window, causal), bias, scale, factors=factors)


def _checked_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = False,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Checks the arguments and returns the outputs, unwritten. This is also the op's fake."""
    capacity = checks.checked_capacity(q, k, v, seqlens, page_table, (q.dtype,))
    if bias is not None:
        checks.check_mask("bias", bias, (torch.bool, q.dtype, torch.float32), q, capacity)
    limits.check_prefill(q, k, page_table, bias)
    checks.check_scale_and_window(scale, window)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
    if seed is None:
        if dropout_p:
            raise ValueError("seed is None; it must be given with a dropout_p above 0")
    elif not dropout_p:
        raise ValueError("seed was given, but dropout_p is 0; it must be None")
    else:
        check_tensor("seed", seed, (torch.int64,), q.device)
        if seed.numel() != 1:
            refuse_shape("seed", seed, "one value")
    return checks.empty_outputs(q, return_lse)


def _run(*args: object) -> tuple[Tensor, Tensor]:
    out, lse = _checked_outputs(*args)  # type: ignore[arg-type]
    run_into(out, lse if lse.ndim == 3 else None, *args[:11])  # type: ignore[arg-type]
    return out, lse


# The op is pure: the same seed drops the same weights. The second output is the log-sum-exp, empty unless asked for.
OP = library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? bias=None, Tensor? seqlens=None, Tensor? page_table=None,"
    " float? scale=None, SymInt? window=None, bool causal=False, float dropout_p=0.0, Tensor? seed=None,"
    " bool return_lse=False) -> (Tensor, Tensor)",
    shortcut.replayed("attention", _run),
    _checked_outputs,
    with_gradient,
)
