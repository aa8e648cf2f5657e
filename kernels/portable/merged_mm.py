"""Launches `merged_mm` in Triton: one matmul whose tiles belong to several weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import Form, Side
from cutlass_ops.kernels.portable import scaled_mm
from cutlass_ops.kernels.portable.gemm import host
from cutlass_ops.kernels.portable.gemm.arguments import MAX_MEMBERS, Arguments, Matmul
from cutlass_ops.kernels.portable.gemm.spec import Config, Layout, Variant
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.gemm.host import by_column, by_row, check_sizes, matrix_view


def describe(target: Target, m: int, ns: Sequence[int], k: int, dtype: torch.dtype, fast_accum: bool) -> str:
    return scaled_mm.describe(target, m, sum(ns), k, fast_accum, dtype) + "_merged"


def loses_to_stock(
    target: Target, m: int, ns: Sequence[int], k: int, dtype: torch.dtype, fast_accum: bool
) -> str | None:
    return scaled_mm.unless_stock_lacks(target, dtype)


def launch(
    out: Tensor,
    a: Tensor,
    bs: Sequence[Tensor],
    scale_a: Tensor | None,
    scales_b: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    fast_accum: bool,
    config: Config | None = None,
) -> None:
    """The scales and biases are 1D, and the biases have one dtype."""
    if out.numel() == 0:
        return
    m, k = a.shape
    check_sizes(m, out.shape[1], k)
    # Neighbours with the same layout share a launch.
    runs: list[tuple[Layout, list[tuple[int, Side]]]] = []
    for b, scale, bias in zip(bs, scales_b, biases, strict=True):
        if b.shape[1] > 0:
            layout = host.layout_of([b.mT])
            if not runs or runs[-1][0] is not layout or len(runs[-1][1]) == MAX_MEMBERS:
                runs.append((layout, []))
            runs[-1][1].append((b.shape[1], Side(matrix_view(b.mT), by_column(scale), by_column(bias))))

    epilogue = Epilogue(out.dtype, scale_a is not None, next((x.dtype for x in biases if x is not None), None))
    column = 0
    for layout, members in runs:
        widths, sides = zip(*members, *[(0, Side())] * (MAX_MEMBERS - len(members)), strict=True)
        n = sum(widths)
        part, column = out[:, column : column + n], column + n
        layouts, aligned = host.access([host.layout_of([a]), layout], part.split(widths[: len(members)], 1))
        variant = Variant(a.dtype, bs[0].dtype, epilogue, Form.MERGED, fast_accum, layouts=layouts, aligned=aligned)
        spec = host.specify(out.device, variant, config, m, n, k)
        args = Arguments(Matmul(m, n, k, matrix_view(a), by_row(scale_a), matrix_view(part), sides), widths=widths)
        host.launch(spec, sum(spec.tiles(m, width) for width in widths), args, out.device)
