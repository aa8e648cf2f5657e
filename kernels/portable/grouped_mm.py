"""Launches the stacked forms of `grouped_mm` in Triton. Each block finds its own group among the offsets."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import PLAIN_GATE, Epilogue, Gate
from cutlass_ops.kernels.common.gemm_arguments import Form, Grouping, Side
from cutlass_ops.kernels.portable.gemm import host
from cutlass_ops.kernels.portable.gemm.arguments import Arguments, Matmul
from cutlass_ops.kernels.portable.gemm.spec import Config, Layout, Variant
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, capability
from cutlass_ops.kernels.sm90.gemm.host import (
    by_column,
    by_columns,
    by_row,
    check_sizes,
    dtype_of,
    matrix_view,
    scale_views,
)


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
    variant = Variant(dtype, dtype, Epilogue(torch.bfloat16, gated=sides == 2), Form.RAGGED_M, fast_accum)
    return host.describe(target, variant, ceil_div(m, max(groups, 1)), n // sides, k, min(groups, m)) + "_grouped"


def loses_to_stock(
    target: Target, m: int, n: int, k: int, groups: int, dtype: torch.dtype, fast_accum: bool, **fused: int
) -> str | None:
    # On other cards PyTorch refuses FP8, and for 16 bits reads the offsets on the host and loops over the groups.
    return host.STOCK_IS_AS_FAST if 90 <= capability(target.arch) < 110 else None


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
    config: Config | None = None,
    blockwise: bool = False,
    gate: Gate = PLAIN_GATE,
) -> None:
    """The scales and the bias are `[G, M]` and `[G, N]`, or 1D along a ragged dimension. Or they are blocks."""
    if a.ndim == 3 and b.ndim == 2:  # Ragged along N, which is the transpose of ragged along M.
        out, a, b, scale_a, scale_b = out.mT, b.mT, a.mT, scale_b, scale_a
    form = Form.BATCHED if a.ndim == 3 else Form.RAGGED_M if b.ndim == 3 else Form.RAGGED_K
    (m, n), k, groups = out.shape[-2:], a.shape[-1], len(b if offs is None else offs)
    if out.numel() == 0:
        return
    if groups == 0:
        out.zero_()
        return
    check_sizes(m, b.shape[-1], k)

    a_layout = host.layout_of([a])
    if gather is not None and a_layout is Layout.ROW_MAJOR:
        a_layout = Layout.STRIDED
    halves = gated and not gate.interleaved
    layouts, aligned = host.access([a_layout, host.layout_of(host.weights_of(b, halves))], [out])
    scaled = scale_a is not None and not blockwise
    epilogue = Epilogue(out.dtype, scaled, dtype_of(bias), activation, gated, None, dtype_of(row_weight), gate=gate)
    variant = Variant(
        a.dtype, b.dtype, epilogue, form, fast_accum, blockwise, halves, dtype_of(gather), None, layouts, aligned
    )
    if form == Form.RAGGED_M:
        spec = host.specify(out.device, variant, config, ceil_div(m, groups), n, k, min(groups, m))
        # The number of tiles is on the device. Each cut adds at most a tile of rows, and what its rounding repeats.
        cuts = min(groups, m)
        tiles = spec.tiles(m + cuts * (spec.row_grain - 1), n) + cuts * spec.tiles(1, n)
    else:
        spec = host.specify(out.device, variant, config, m, n, k, groups)
        tiles = groups * spec.tiles(m, n)

    scale_a_view, scale_b_view = scale_views(scale_a, scale_b, blockwise)
    weight = matrix_view(b.mT)
    if gate.interleaved:
        sides = tuple(Side(weight, by_columns(scale_b, each), by_columns(bias, each)) for each in gate.columns(2 * n))
    else:
        sides = (Side(weight, scale_b_view, by_column(bias)),)
    matmul = Matmul(m, n, k, matrix_view(a), scale_a_view, matrix_view(out), sides)
    grouping = Grouping(by_row(offs), by_row(gather), a.shape[-2], by_row(row_weight))
    host.launch(spec, tiles, Arguments(matmul, groups, grouping=grouping), out.device)
