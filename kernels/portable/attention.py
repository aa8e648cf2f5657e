"""Launches `attention` in Triton, on any card."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention import prefill_host
from cutlass_ops.kernels.common.attention.arguments import Dropping
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.attend import config as rules
from cutlass_ops.kernels.portable.attend.config import Config, Form
from cutlass_ops.kernels.portable.attend.plan import PlanForm, make_plan, no_plan
from cutlass_ops.kernels.portable.attend.prefill import cutlass_ops_portable_attention
from cutlass_ops.kernels.portable.attend.problem import Results, capacity_of, problem_of
from cutlass_ops.kernels.portable.program import strided
from cutlass_ops.kernels.runtime import layout
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target


def describe(target: Target, head_size: int, bias: torch.dtype | None) -> str:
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


def launch(
    out: Tensor,
    lse: Tensor | None,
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
    config: Config | None = None,
) -> None:
    batch, heads, queries, head_size = q.shape
    capacity, device = capacity_of(k, page_table), out.device
    if out.numel() == 0 or capacity == 0:
        prefill_host.write_no_keys(out, lse)
        return
    result = out if layout.has_aligned_rows(out) else torch.empty_like(out, memory_format=torch.contiguous_format)
    q, k, v = map(layout.with_aligned_rows, (q, k, v))

    config = config or rules.for_prefill(program.target_for(device), head_size, bias is not None)
    blocks = ceil_div(queries, config.rows)
    problem = problem_of(q, k, v, seqlens, bias, page_table, scale, window, causal, blocks)
    plan, listed, paged, run = no_plan(), False, page_table is not None, 1
    if bias is not None:
        if problem.mask.stride3 == 1 and layout.has_aligned_rows(bias) and capacity * bias.itemsize % 16 == 0:
            run = 16 // bias.itemsize
        listed = prefill_host.is_worth_planning(bias.dtype, problem.mask.stride1, problem.mask.stride2)
        if listed:
            plan = make_plan(problem, PlanForm(config.keys, rows=16, keys=512, mask_run=run), 1, config.rows)
    form = Form(
        config.rows, config.keys, rules.padded(head_size), config.warps, rules.stages(config, paged),
        paged=paged, listed=listed, masked=bias is not None, mask_run=run, dropout=seed is not None,
    )  # fmt: skip

    dropping = Dropping(program.null(torch.int64) if seed is None else seed, *prefill_host.dropout_terms(dropout_p))
    results = Results(strided(result), strided(lse), strided(None), strided(None))
    program.run(cutlass_ops_portable_attention, device, batch * heads * blocks, form, problem, results, plan, dropping)
    if result is not out:
        out.copy_(result)
