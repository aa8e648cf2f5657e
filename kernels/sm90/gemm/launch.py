"""Launches every matmul on Hopper."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutlass_ops.kernels.gemm.combine import fits_a_cluster
from cutlass_ops.kernels.gemm.cute import launch as cute
from cutlass_ops.kernels.gemm.cute.spec import KNOWN_SIZES, Problem, Variant
from cutlass_ops.kernels.gemm.epilogue.activation import Activation
from cutlass_ops.kernels.gemm.prologue import rows as prologue
from cutlass_ops.kernels.gemm.query import Query, has_too_many_rows
from cutlass_ops.kernels.gemm.request import Form, Request, promotes
from cutlass_ops.kernels.runtime import tuned
from cutlass_ops.kernels.runtime.overlap import Overlap
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.gemm import candidates
from cutlass_ops.kernels.sm90.gemm.config import CombineSpec, GemmConfig, GemmSpec
from cutlass_ops.kernels.sm90.gemm.heuristics import (
    TOKEN_TILES,
    choose,
    choose_grouped,
    choose_packed,
    choose_packed_grouped,
    choose_packed_lean,
    choose_summed,
    specify,
)
from cutlass_ops.kernels.sm90.rows import launch as rows

_MANY_ROWS = 2048
_HUGE_WEIGHT = 250_000_000


def launch(plan: Plan, request: Request | list[Request], config: GemmConfig | None = None) -> None:
    if isinstance(request, Request) and request.prologue and not prologue.fits(request.prologue):
        for step in request.prologue:
            rows.launch(plan, step)
        request = replace(request, prologue=())
    select, combine = partial(_select, plan, config), request.combine if isinstance(request, Request) else None
    if isinstance(request, Request) and combine and not (request.groups and fits_a_cluster(*combine.places.shape)):
        cute.launch(plan, replace(request, combine=None), select)
        plan.launch(CombineSpec(combine.variant), combine.arguments)
    else:
        cute.launch(plan, request, select)


def _select(plan: Plan, config: Any, problem: Problem, variant: Variant, widths: tuple[int, ...]) -> GemmSpec:
    # For these, the heuristics' config is the only kind that will do.
    if variant.combine:
        spec = specify(variant, choose_summed(plan.target.sm_count, problem.n, variant.combine.terms))
    elif variant.prologue and variant.packed:
        spec = specify(variant, choose_packed_lean(plan.target.sm_count, 8, problem.n, problem.k_bytes // 2))
    elif variant.prologue:
        spec = specify(variant, choose(plan.target.sm_count, problem, problem.m == 1 and variant.prologue.is_short))
    else:
        spec = _tuned_or_default(plan.target, config, problem, variant, widths)
    streams_packed = bool(variant.packed) and plan.overlap != Overlap.PREFETCH
    return replace(spec, streams_packed=streams_packed)


def _tuned_or_default(
    target: Target, config: Any, problem: Problem, variant: Variant, widths: tuple[int, ...]
) -> GemmSpec:
    sm_count, (m, n, k_bytes), gathers = target.sm_count, problem[:3], variant.gather is not None
    if variant.packed and variant.form == Form.RAGGED_M:
        default, to_try = choose_packed_grouped(problem, sm_count), partial(candidates.packed_grouped, problem)
    elif variant.packed:
        default = choose_packed(sm_count, m, n, k_bytes // 2, problem.sides)
        to_try = partial(candidates.packed, m, k_bytes // 2, problem.sides)
    elif variant.form in KNOWN_SIZES:
        # A batch fills the chip in other ways than one matmul, so more tiles are worth timing on it.
        wider = problem._replace(blockwise=False) if variant.form == Form.BATCHED else problem
        default, to_try = choose(sm_count, problem), partial(candidates.dense, sm_count, wider)
    else:
        # Level tiles have an epilogue for each height, so it must be a short one: staged, and with no activation.
        is_short = variant.aligned_out and variant.epilogue.out.itemsize == 2 and not variant.epilogue.has(Activation)
        default = choose_grouped(problem, gathers, is_short and variant.form != Form.RAGGED_K, sm_count)
        to_try = partial(candidates.grouped, problem, gathers)
    subject = cute.tuning_subject(problem, variant, widths)
    return tuned.pick(target, config, default, to_try, partial(specify, variant), kernel="sm90_gemm", **subject)


def describe(target: Target, **sizes: Any) -> str:
    query = Query(**sizes)
    m, n, promote = query.rows_per_group, query.columns, promotes(query.dtype, query.fast_accum)
    problem = Problem(m, n, query.k * query.dtype.itemsize, promote, query.groups, query.gate_sides)
    problem = problem._replace(row_tiles=query.m if query.is_grouped and query.m <= query.groups else 0)
    is_summed = query.terms > 0 and fits_a_cluster(query.m // query.terms, query.terms)
    if is_summed:
        config = choose_summed(target.sm_count, n, query.terms)
    elif query.is_grouped and query.bits:
        config = choose_packed_grouped(problem, target.sm_count)
    elif query.bits:
        config = choose_packed(target.sm_count, m, n, query.k, query.gate_sides)
    elif query.is_grouped:
        config = choose_grouped(problem, query.gathers, sm_count=target.sm_count)
    else:
        config = choose(target.sm_count, problem._replace(blockwise=query.blockwise))
    return config.name + "_blockwise" * query.blockwise + query.suffix + "_summed" * is_summed


def loses_to_stock(target: Target, **sizes: Any) -> str | None:
    query = Query(**sizes)
    m, n, k = query.m, query.n, query.k
    match query.op:
        case "dual_mm" | "merged_mm" | "fused_mixed_mm" if query.bits:
            return f"packed weights are fused for up to {TOKEN_TILES[-1]} rows" if m > TOKEN_TILES[-1] else None
        case "scaled_mm" if query.dtype != torch.int8 and not query.stock_is_triton:
            if query.blockwise and m > 512 and (m < _MANY_ROWS or n <= 5120):
                return "on blockwise scales cuBLAS is as fast from 512 rows, unless rows and columns are both many"
            is_huge = n * k >= _HUGE_WEIGHT or (k >= 8192 and not (query.rowwise or query.blockwise))
            saves_a_pass = query.has_scales and k <= 8192
            if (m >= 4 * _MANY_ROWS or (m > _MANY_ROWS and is_huge)) and not saves_a_pass:
                return "at this size both run into the card's power limit, and stock is a few percent faster"
            if query.fast_accum and 256 < m < 1024 and k >= 32768:
                return "with fast accumulation, stock is a few percent faster on so few rows and so long a K"
            if m > 256 and k % 32:
                return "stock is faster on many rows that do not start on 32 bytes"
        # The pass that stock makes for these costs more than cuBLAS gains, unless K is long.
        case "mm" if m >= 1024 and ((query.has_activation and k <= 4096) or (query.has_residual and k <= 3072)):
            return None
        case "mm" | "merged_mm" if query.dtype.itemsize == 2:
            return has_too_many_rows(m)
        # With very many rows the pass over both products that stock needs costs more than cuBLAS gains.
        case "dual_mm" if query.dtype.itemsize == 2 and m < _MANY_ROWS:
            return has_too_many_rows(m)
        case "mixed_mm" if m > _MANY_ROWS:
            return f"with more than {_MANY_ROWS} rows, widening the weight once for cuBLAS is faster"
    return None
