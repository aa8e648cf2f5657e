"""Launches `decode_attention` in Triton, on any card."""

from dataclasses import replace

import torch

from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.attend import config as rules
from cutlass_ops.kernels.portable.attend import decode
from cutlass_ops.kernels.portable.attend.config import Config, Form
from cutlass_ops.kernels.portable.attend.plan import PlanForm, list_keys, no_lists
from cutlass_ops.kernels.portable.attend.problem import broadcast, outputs_of, per_head, problem_of, rope_of
from cutlass_ops.kernels.runtime import tuned
from cutlass_ops.kernels.runtime.layout import ceil_div, has_aligned_rows
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target, capability

_PLAN = PlanForm(granule=1, rows=1, keys=4096)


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


def launch(plan: Plan, request: AttentionRequest, config: Config | None = None) -> None:
    if request.out.numel() == 0:
        return
    if request.capacity == 0:  # There is nothing to list.
        request = replace(request, mask=None)
    k, v = request.k, request.v
    is_aligned = k.itemsize > 1 or (k.shape[3] % 16 == 0 and has_aligned_rows(k) and has_aligned_rows(v))
    alignment = 16 if is_aligned else 8
    with request.aligned(plan, out=16, q=16, cache=alignment) as request:
        _launch_aligned(
            plan, request, config or rules.for_decode(plan.target, request.rows, k.shape[3], k.itemsize), alignment
        )


def _launch_aligned(plan: Plan, request: AttentionRequest, config: Config, alignment: int) -> None:
    q, k, mask, target = request.q, request.k, request.mask, plan.target
    (batch, heads, queries, head_size), kv_heads = q.shape, k.shape[1]
    row_blocks = ceil_div(request.rows, config.rows)
    problem, outputs = problem_of(request, row_blocks), outputs_of(request)
    lists, listed, paged = no_lists(), mask is not None, request.page_table is not None
    if mask is not None:
        lists = list_keys(plan, problem, _PLAN, heads // kv_heads, queries)
        if mask.dtype == torch.bool and not (problem.mask.stride1 or problem.mask.stride2):
            mask, problem = None, problem._replace(mask=broadcast(None))  # The lists replace the mask.
    form = Form(
        config.rows, config.keys, rules.padded(head_size), config.warps, rules.stages(config, listed + paged),
        fp8=rules.FP8_CODES.get(k.dtype, ""), native_fp8=capability(target.arch) >= 89, cache_alignment=alignment,
        paged=paged, listed=listed, masked=mask is not None, softcap=request.softcap is not None,
        rope_dims=rules.ROPE_DIMS if request.latent else 0, keys_first=config.keys_first,
        is_dependent=target.arch == "sm90",
    )  # fmt: skip

    units, reach = batch * kv_heads * row_blocks, min(request.capacity, problem.sizes.window + queries - 1)
    splits = tuned.pick_splits(
        target, request.num_splits, units, reach, kernel="triton_decode", q=q.shape, kv_heads=kv_heads, cache=k.dtype,
        seqlens=request.seqlens is not None, paged=paged, masked=listed,
    ) or rules.splits(target, config, units, reach)  # fmt: skip
    partials = decode.partials_for(plan, q, splits)
    arguments = problem, outputs, lists, partials, per_head(request.k_scale), float(request.softcap or 0)
    rope = rope_of(plan, request.latent)
    program.launch(plan, decode.cutlass_ops_portable_decode, units * splits, form, *arguments, rope)
    if splits > 1:
        combine = decode.cutlass_ops_portable_combine
        combine_form = replace(decode.CombineForm.of(form.dims, splits), is_dependent=form.is_dependent)
        program.launch(
            plan, combine, batch * heads * queries, combine_form, problem.sizes, head_size, outputs, partials
        )
