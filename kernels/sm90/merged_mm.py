"""Launches `merged_mm` on Hopper: one matmul whose tiles belong to several weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutlass_ops.kernels.common.gemm_arguments import Form, GemmArguments, Side, View
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.layout import ALIGNMENT
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90 import mm
from cutlass_ops.kernels.sm90.gemm import dense, host
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig

_MAX_MEMBERS = 4  # of one launch; each has a tensor map among the kernel's parameters


def describe(target: Target, m: int, ns: Sequence[int], k: int, dtype: torch.dtype, fast_accum: bool) -> str:
    return dense.describe(target, m, sum(ns), k, dtype, fast_accum) + "_merged"


def loses_to_stock(
    target: Target, m: int, ns: Sequence[int], k: int, dtype: torch.dtype, fast_accum: bool
) -> str | None:
    return mm.has_too_many_rows(m) if dtype.itemsize == 2 else None


def launch(
    out: Tensor,
    a: Tensor,
    bs: Sequence[Tensor],
    scale_a: Tensor | None,
    scales_b: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    fast_accum: bool,
    config: GemmConfig | None = None,
) -> None:
    """The scales and biases are 1D, and the biases have one dtype."""
    if out.numel() == 0:
        return
    if a.shape[1] == 0:
        a, *bs = host.with_some_k(a, *bs)
    a, a_k_major = host.in_best_layout(a)
    # Neighbours with the same layout and dtype share a launch.
    runs: list[tuple[tuple[bool, torch.dtype], list[tuple[Tensor, Side]]]] = []
    for b, scale, bias in zip(bs, scales_b, biases, strict=True):
        if b.shape[1] > 0:
            weight, k_major = host.in_best_layout(b.mT)
            if not runs or runs[-1][0] != (k_major, b.dtype) or len(runs[-1][1]) == _MAX_MEMBERS:
                runs.append(((k_major, b.dtype), []))
            runs[-1][1].append((weight, Side(host.matrix_view(weight.mT), host.by_column(scale), host.by_column(bias))))

    (m, k), device, address = a.shape, out.get_device(), out.data_ptr()
    terms = (out.dtype, scale_a is not None, next((bias.dtype for bias in biases if bias is not None), None))
    aligned = host.is_aligned_output(out) and not any(b.shape[1] * out.itemsize % ALIGNMENT for b in bs)
    for (k_major, dtype), members in runs:
        widths, sides = tuple(len(weight) for weight, _ in members), tuple(side for _, side in members)
        function, clusters = dense.prepare(
            device, m, widths, k, a.dtype, dtype, terms, fast_accum, aligned, config, (a_k_major, k_major), False,
            Form.MERGED,
        )  # fmt: skip
        views = host.matrix_view(a), host.by_row(scale_a), sides, View(address, out.stride(0), 1)
        compiler.run(function, device, GemmArguments(m, sum(widths), k, 1, clusters, *views, grouping=widths))
        address += sum(widths) * out.itemsize
