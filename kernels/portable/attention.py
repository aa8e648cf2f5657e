"""Launches `attention` in Triton, on any card."""

import torch

from cutlass_ops.kernels.common.attention.arguments import DropoutArgs
from cutlass_ops.kernels.common.attention.request import AttentionRequest, broadcast_view
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.attend import config as rules
from cutlass_ops.kernels.portable.attend.config import Config, Form
from cutlass_ops.kernels.portable.attend.plan import PlanForm, list_keys, no_lists
from cutlass_ops.kernels.portable.attend.prefill import cutlass_ops_portable_attention
from cutlass_ops.kernels.portable.attend.problem import outputs_of, problem_of
from cutlass_ops.kernels.runtime.layout import ceil_div, has_aligned_rows
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target


def describe(target: Target, head_size: int, bias: torch.dtype | None, narrow_values: int | None = None) -> str:
    config = rules.for_prefill(target, head_size, bias is not None)
    return f"portable_attention_{config.rows}x{config.keys}"


def loses_to_stock(
    target: Target,
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    length: int,
    head_size: int,
    bias: torch.dtype | None,
    causal: bool,
    dropout: bool,
    saves_copy: bool,
) -> str | None:
    return "with many queries, the Triton kernel is not known to beat PyTorch's"


def launch(plan: Plan, request: AttentionRequest, config: Config | None = None) -> None:
    (batch, heads, queries, head_size), bias = request.q.shape, request.mask
    if request.out.numel() == 0 or request.capacity == 0:
        request.write_no_keys(plan)
        return
    config = config or rules.for_prefill(plan.target, head_size, bias is not None)
    blocks = ceil_div(queries, config.rows)
    paged, listed = request.page_table is not None, request.is_mask_worth_planning
    run, value_size = 1, request.v.shape[3]
    if bias is not None and broadcast_view(bias).stride3 == 1:
        run = 16 // bias.itemsize if has_aligned_rows(bias) and request.capacity * bias.itemsize % 16 == 0 else 1
    form = Form(
        config.rows, config.keys, rules.padded(head_size), config.warps, rules.stages(config, paged),
        paged=paged, listed=listed, masked=bias is not None, mask_run=run, dropout=request.seed is not None,
        softcap=request.softcap is not None, value_dims=rules.padded(value_size) if value_size < head_size else 0,
    )  # fmt: skip
    dropout = DropoutArgs(program.null(torch.int64) if request.seed is None else request.seed, *request.dropout_terms)

    with request.aligned(plan, out=16, q=16, cache=16) as request:
        problem, lists = problem_of(request, blocks), no_lists()
        if listed:
            lists = list_keys(plan, problem, PlanForm(config.keys, rows=16, keys=512, mask_run=run), 1, config.rows)
        arguments = problem, outputs_of(request), lists, dropout, float(request.softcap or 0)
        program.launch(plan, cutlass_ops_portable_attention, batch * heads * blocks, form, *arguments)
