"""Launches `grouped_mm` on lists in Triton: a small kernel writes a table of the groups, then one matmul walks it.

The records reach the table as that kernel's parameters, so a CUDA graph keeps its own copy of them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import Form, Grouping, Side
from cutlass_ops.kernels.portable.gemm import compiler, host
from cutlass_ops.kernels.portable.gemm.arguments import RECORD_WORDS, Arguments, Matmul, record
from cutlass_ops.kernels.portable.gemm.kernel import cutlass_ops_matmul_table
from cutlass_ops.kernels.portable.gemm.spec import Config, Variant
from cutlass_ops.kernels.runtime.layout import ceil_div, round_up
from cutlass_ops.kernels.sm90.gemm.host import by_column, check_sizes, matrix_view, scale_views

_WORDS_A_LAUNCH = 16 * RECORD_WORDS  # within the 4 KiB of parameters that every driver takes


def launch(
    outs: Sequence[Tensor],
    a_list: Sequence[Tensor],
    b_list: Sequence[Tensor],
    scales_a: Sequence[Tensor] | None,
    scales_b: Sequence[Tensor] | None,
    biases: Sequence[Tensor] | None,
    activation: str | None,
    gated: bool,
    fast_accum: bool,
    config: Config | None = None,
    blockwise: bool = False,
) -> None:
    """The scales and biases are 1D, or the scales are blocks."""
    groups = [i for i, out in enumerate(outs) if out.numel()]
    if not groups:
        return
    matmuls = []
    for i in groups:
        (m, n), k = outs[i].shape, a_list[i].shape[1]
        check_sizes(m, b_list[i].shape[1], k)
        scale_a, scale_b, bias = (each[i] if each else None for each in (scales_a, scales_b, biases))
        scale_a_view, scale_b_view = scale_views(scale_a, scale_b, blockwise)
        side = Side(matrix_view(b_list[i].mT), scale_b_view, by_column(bias))
        views = matrix_view(a_list[i]), scale_a_view, matrix_view(outs[i]), (side,)
        matmuls.append(Matmul(m, n, k, *views))

    device = outs[0].device
    weights = (weight for i in groups for weight in host.weights_of(b_list[i], gated))
    layouts, aligned = host.access(
        [host.layout_of(a_list[i] for i in groups), host.layout_of(weights)], (outs[i] for i in groups)
    )
    scaled = scales_a is not None and not blockwise
    epilogue = Epilogue(outs[0].dtype, scaled, biases[0].dtype if biases else None, activation, gated)
    dtypes = a_list[0].dtype, b_list[0].dtype
    variant = Variant(*dtypes, epilogue, Form.LIST, fast_accum, blockwise, gated, layouts=layouts, aligned=aligned)
    m, n, k = (ceil_div(sum(sizes), len(groups)) for sizes in zip(*(x[:3] for x in matmuls), strict=True))
    spec = host.specify(device, variant, config, m, n, k, len(groups))

    words: list[int] = []
    tiles = 0
    for matmul in matmuls:
        words += record(tiles, matmul)
        tiles += spec.tiles(matmul.m, matmul.n)
    table = _written(words, device)
    host.launch(spec, tiles, Arguments(groups=len(groups), grouping=Grouping(table=table.data_ptr())), device)


def _written(words: list[int], device: torch.device) -> Tensor:
    table = torch.empty(round_up(len(words), _WORDS_A_LAUNCH), dtype=torch.int64, device=device)
    words = words + [0] * (len(table) - len(words))
    for first in range(0, len(words), _WORDS_A_LAUNCH):
        args = table.data_ptr() + first * table.itemsize, *words[first : first + _WORDS_A_LAUNCH]
        compiler.run(cutlass_ops_matmul_table, (1, 1), args, None, device)
    return table
