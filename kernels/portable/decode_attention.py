"""Launches `decode_attention` in Triton, on any card."""

import math

import torch
from torch import Tensor

from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.attend import config as rules
from cutlass_ops.kernels.portable.attend import decode
from cutlass_ops.kernels.portable.attend.config import Config, Form
from cutlass_ops.kernels.portable.attend.plan import PlanForm, make_plan, no_plan
from cutlass_ops.kernels.portable.attend.problem import Results, broadcast, capacity_of, per_head, problem_of
from cutlass_ops.kernels.portable.program import strided
from cutlass_ops.kernels.runtime import layout, tuned
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, capability

_PLAN = PlanForm(granule=1, rows=1, keys=4096)
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def describe(target: Target, heads: int, kv_heads: int, queries: int, head_size: int) -> str:
    config = rules.for_decode(target, heads // kv_heads * queries, head_size, 2)
    return f"portable_decode_{config.rows}x{config.keys}"


def loses_to_stock(
    target: Target,
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    length: int,
    head_size: int,
    masked: bool,
    saves_copy: bool,
) -> str | None:
    if saves_copy or masked:
        return None
    return "with no copy of the cache to save and no mask to skip by, the Triton kernel gains nothing on PyTorch's"


def launch(
    out: Tensor,
    lse: Tensor | None,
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
    num_splits: int | None,
    nan_if_masked: bool = False,
    config: Config | None = None,
) -> None:
    batch, heads, queries, head_size = q.shape
    kv_heads, capacity, device = k.shape[1], capacity_of(k, page_table), out.device
    if out.numel() == 0:
        return
    if capacity == 0:  # There is nothing to plan.
        mask = None
    result = out if layout.has_aligned_rows(out) else torch.empty_like(out, memory_format=torch.contiguous_format)
    alignment = 16
    if k.itemsize == 1 and not (head_size % 16 == 0 and layout.has_aligned_rows(k) and layout.has_aligned_rows(v)):
        alignment = 8
    q, k, v = layout.with_aligned_rows(q), *(layout.with_aligned_rows(cache, alignment) for cache in (k, v))

    target, rows = program.target_for(device), heads // kv_heads * queries
    config = config or rules.for_decode(target, rows, head_size, k.itemsize)
    row_blocks = ceil_div(rows, config.rows)
    problem = problem_of(q, k, v, seqlens, mask, page_table, scale, window, causal, row_blocks)
    results = Results(
        strided(result), strided(lse), strided(sinks), per_head(v_scale), math.nan if nan_if_masked else 0.0
    )
    plan, listed, paged = no_plan(), mask is not None, page_table is not None
    if mask is not None:
        plan = make_plan(problem, _PLAN, heads // kv_heads, queries)
        if mask.dtype == torch.bool and not (problem.mask.stride1 or problem.mask.stride2):
            mask, problem = None, problem._replace(mask=broadcast(None))  # The plan says all there is to it.
    form = Form(
        config.rows, config.keys, rules.padded(head_size), config.warps, rules.stages(config, listed + paged),
        fp8=_FP8.get(k.dtype, ""), native_fp8=capability(target.arch) >= 89, cache_alignment=alignment, paged=paged,
        listed=listed, masked=mask is not None, softcap=softcap is not None,
    )  # fmt: skip

    units, reach = batch * kv_heads * row_blocks, min(capacity, problem.sizes.window + queries - 1)
    if tuned.steers(num_splits):
        num_splits = tuned.pick_splits(
            target, num_splits, units, reach,
            kernel="triton_decode", q=q.shape, kv_heads=kv_heads, cache=k.dtype, seqlens=seqlens is not None,
            paged=paged, masked=listed,
        )  # fmt: skip
    splits = num_splits or rules.splits(target, config, units, reach)
    pieces = decode.pieces_for(q, splits)
    arguments = problem, results, plan, pieces, per_head(k_scale), float(softcap or 0)
    program.run(decode.cutlass_ops_portable_decode, device, units * splits, form, *arguments)
    if splits > 1:
        combine, combine_form = decode.cutlass_ops_portable_combine, decode.CombineForm(form.dims)
        program.run(combine, device, batch * heads * queries, combine_form, problem.sizes, head_size, results, pieces)
    if result is not out:
        out.copy_(result)
