"""Launches the stacked forms of `grouped_mm` on Hopper."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import PLAIN_GATE, Epilogue, Gate
from cutlass_ops.kernels.common.gemm_arguments import ABSENT, Form, GemmArguments, Grouping, Side
from cutlass_ops.kernels.runtime import compiler, tuned
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90.gemm import candidates, host
from cutlass_ops.kernels.sm90.gemm.choice import Problem, choose, choose_grouped, specify
from cutlass_ops.kernels.sm90.gemm.config import Blockwise, GemmConfig, GemmSpec
from cutlass_ops.kernels.sm90.gemm.host import by_columns, by_row, dtype_of, matrix_view


def describe(
    target: Target,
    m: int,
    n: int,
    k: int,
    groups: int,
    dtype: torch.dtype,
    fast_accum: bool,
    sides: int = 1,
    gathers: bool = False,
) -> str:
    promote = host.promotes(dtype, fast_accum)
    problem = Problem(ceil_div(m, max(groups, 1)), n, k * dtype.itemsize, promote, groups, sides)
    return f"{choose_grouped(problem, gathers).name}_grouped"


def loses_to_stock(
    target: Target, m: int, n: int, k: int, groups: int, dtype: torch.dtype, fast_accum: bool, **fused: int
) -> str | None:
    return None


def launch(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    gather: Tensor | None,
    row_weight: Tensor | None,
    fast_accum: bool,
    config: Any = None,
    blockwise: bool = False,
    specifier: Callable[..., Any] | None = None,
    gate: Gate = PLAIN_GATE,
) -> None:
    """The scales and the bias are `[G, M]` and `[G, N]`, or 1D along a ragged dimension. Or they are blocks.

    `specifier` is another architecture's `grouped_spec`.
    """
    if a.ndim == 3 and b.ndim == 2:  # Ragged along N, which is the transpose of ragged along M.
        out, a, b, scale_a, scale_b = out.mT, b.mT, a.mT, scale_b, scale_a
    form = Form.BATCHED if a.ndim == 3 else Form.RAGGED_M if b.ndim == 3 else Form.RAGGED_K
    (m, n), k, groups = out.shape[-2:], a.shape[-1], len(b if offs is None else offs)
    if out.numel() == 0:
        return
    if groups == 0:
        out.zero_()
        return
    if a.shape[-2] == 0:  # Every index of the gather is out of range.
        a, scale_a = a.new_zeros(1, k), None if scale_a is None else scale_a.new_zeros(1, *scale_a.shape[1:])
    if k == 0:
        k, (a, b) = 16, host.with_some_k(a, b)
        scale_a, scale_b, blockwise = (None, None, False) if blockwise else (scale_a, scale_b, False)
    host.check_sizes(max(m, a.shape[-2]), 2 * n if gate.interleaved else n, k)

    shares = gate.columns(2 * n) if gated else (slice(0, n),)
    weights = [b[..., share].mT for share in shares] if gated and not gate.interleaved else [b.mT]
    k_major = (gather is not None or host.is_k_major(a), host.is_k_major(weights[0]))
    a, weights = host.readable(a, k_major[0]), [host.readable(weight, k_major[1]) for weight in weights]
    if gate.interleaved:  # It is loaded as it lies, half a tile for each side.
        weights *= 2
    scale_a_view, blocks = host.scale_views(scale_a, scale_b, blockwise)
    sides = tuple(
        Side(matrix_view(weight.mT), blocks if blockwise else by_columns(scale_b, share), by_columns(bias, share))
        for weight, share in zip(weights, shares, strict=True)
    )

    device = out.get_device()
    scaled = scale_a is not None and not blockwise
    epilogue = Epilogue(out.dtype, scaled, dtype_of(bias), activation, gated, None, dtype_of(row_weight), gate=gate)
    each = ceil_div(m, groups) if form == Form.RAGGED_M else m
    depth = ceil_div(k, groups) if form == Form.RAGGED_K else k
    promote = host.promotes(a.dtype, fast_accum)
    problem = Problem(each, n * len(sides), depth * a.itemsize, promote, groups, len(sides), k_major)
    target = gpu_target(device)
    blocks_form = Blockwise.of_one_weight(gated, [n]) if blockwise else None
    variant = a.dtype, b.dtype, epilogue, host.is_aligned_output(out), form, dtype_of(gather), blocks_form
    spec, sm_count = (specifier or grouped_spec)(target, problem, config, *variant), target.sm_count

    if form == Form.RAGGED_M:  # The number of tiles is on the device. This many there can be.
        clusters = min(spec.resident_clusters(sm_count), spec.tiles(m, n) + min(groups, m) * spec.tiles(1, n))
    else:
        clusters = spec.clusters(sm_count, groups * spec.tiles(m, n))
    grouping = () if offs is None else Grouping(by_row(offs), by_row(gather), a.shape[-2], by_row(row_weight))
    arguments = GemmArguments(
        m, n, k, groups, clusters, matrix_view(a), scale_a_view, sides, matrix_view(out), ABSENT, 0, grouping
    )
    compiler.launch(spec, device, arguments)


@tuned.remembered
def grouped_spec(
    target: Target,
    problem: Problem,
    config: GemmConfig | None,
    a: torch.dtype,
    b: torch.dtype,
    epilogue: Epilogue,
    aligned: bool,
    form: Form,
    gather: torch.dtype | None,
    blockwise: Blockwise | None,
) -> GemmSpec:
    gathers, is_batched, sm_count = gather is not None, form == Form.BATCHED, target.sm_count
    variant = {"form": form, "k_major": problem.k_major, "gather": gather, "blockwise": blockwise}

    def spec_of(config: GemmConfig) -> GemmSpec:
        return specify(config, a, b, epilogue, problem.promote, aligned, **variant)

    def to_try() -> list[GemmConfig]:
        return candidates.dense(sm_count, problem) if is_batched else candidates.grouped(problem, gathers)

    # Level tiles have an epilogue for each height, so it must be a short one: staged, and with no activation.
    may_level = form != Form.RAGGED_K and aligned and epilogue.out.itemsize == 2 and not epilogue.activation
    default = choose(sm_count, problem) if is_batched else choose_grouped(problem, gathers, may_level)
    return tuned.pick(
        target, config, default, to_try, spec_of,
        kernel="sm90_grouped", form=form, problem=problem, a=a, b=b, epilogue=epilogue, gather=gather,
        blockwise=blockwise is not None,
    )  # fmt: skip
