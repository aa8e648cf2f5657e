"""Launches the matmuls on Blackwell. Its tensor cores sum FP8 products in full, so `fast_accum` changes nothing."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutlass_ops.kernels.gemm.cute import launch as cute
from cutlass_ops.kernels.gemm.cute.spec import KNOWN_SIZES, Problem, Variant
from cutlass_ops.kernels.gemm.query import Query, has_too_many_rows
from cutlass_ops.kernels.gemm.request import Request
from cutlass_ops.kernels.runtime import tuned
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig, GemmSpec
from cutlass_ops.kernels.sm100.gemm.heuristics import choose, choose_grouped, specify, to_try


def launch(plan: Plan, request: Request | list[Request], config: GemmConfig | None = None) -> None:
    first = request[0] if isinstance(request, list) else request
    _check_supported(first.a.dtype, first.blockwise is not None)
    cute.launch(plan, request, partial(_select, plan.target, config))


def _select(target: Target, config: Any, problem: Problem, variant: Variant, widths: tuple[int, ...]) -> GemmSpec:
    problem, variant = problem._replace(promote=False), replace(variant, promote=False)
    default = choose(target.sm_count, problem) if variant.form in KNOWN_SIZES else choose_grouped(problem)
    return tuned.pick(
        target, config, default, partial(to_try, problem, variant.form), partial(specify, target.arch, variant),
        kernel="sm100_gemm", **cute.tuning_subject(problem, variant, widths),
    )  # fmt: skip


def describe(target: Target, **sizes: Any) -> str:
    query = Query(**sizes)
    _check_supported(query.dtype, query.blockwise)
    problem = Problem(query.rows_per_group, query.columns, query.k * query.dtype.itemsize, False, sides=query.sides)
    config = choose_grouped(problem) if query.op == "grouped_mm" else choose(target.sm_count, problem)
    return config.name + query.suffix


def loses_to_stock(target: Target, **sizes: Any) -> str | None:
    query = Query(**sizes)
    _check_supported(query.dtype, query.blockwise)
    return has_too_many_rows(query.m) if query.op == "mm" else None


def _check_supported(dtype: torch.dtype, blockwise: bool) -> None:
    if blockwise:
        raise UnsupportedError("the Blackwell matmul has no blockwise scales")
    if not dtype.is_floating_point:
        raise UnsupportedError("the Blackwell matmul has no int8 operands")
