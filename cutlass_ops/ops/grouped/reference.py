"""The grouped matmuls in plain PyTorch, in fp32. They are what runs on a CPU.

The arguments are those that the kernels get: scales and biases are full vectors, for each group where they differ.
Blockwise scales are told from those by having as many dimensions as their operands.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import PLAIN_GATE, Gate, affine, finish
from cutlass_ops.ops.scales import blockwise_product


def one_group(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    gate: Gate = PLAIN_GATE,
) -> Tensor:
    """`[M, K]` by `[K, N]`, or a batch of them."""
    added = None if bias is None else bias.unsqueeze(-2)
    if scale_a is not None and scale_b is not None and scale_b.ndim == b.ndim:
        return activate(affine(blockwise_product(a, b, scale_a, scale_b), bias=added), activation, gated, gate)
    with torch.autocast(a.device.type, enabled=False):
        product = a.float() @ b.float()
    by_row = None if scale_a is None else scale_a.unsqueeze(-1)
    by_column = None if scale_b is None else scale_b.unsqueeze(-2)
    return activate(affine(product, by_row, by_column, added), activation, gated, gate)


def activate(sums: Tensor, activation: str | None, gated: bool, gate: Gate = PLAIN_GATE) -> Tensor:
    sides = [sums[..., share] for share in gate.columns(sums.shape[-1])] if gated else [sums]
    return finish(torch, sides, activation, gate=gate)


def stacked(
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
    gate: Gate = PLAIN_GATE,
) -> Tensor:
    if offs is None:
        return one_group(a, b, scale_a, scale_b, bias, activation, gated, gate)
    if a.ndim == 3:  # Groups of columns are groups of rows of the transpose.
        return stacked(b.T, a.mT, offs, scale_b, scale_a, None, activation, False, None, None).T
    if b.ndim == 2:
        out = a.new_zeros(len(offs), len(a), b.shape[1], dtype=torch.float32)
        for group, (span, inside) in enumerate(_groups(offs, len(b))):
            left, right = a[:, span].float().where(inside.T, 0), b[span].float().where(inside, 0)
            result = one_group(left, right, _at(scale_a, group), _at(scale_b, group), None, activation, False)
            out[group] = result.where(inside.any(), 0)
        return out

    if gather is not None:
        a = take_rows(a.float(), gather)
        scale_a = None if scale_a is None else take_rows(scale_a, gather)
    out = a.new_zeros(len(a), b.shape[2] // (2 if gated else 1), dtype=torch.float32)
    for group, (span, inside) in enumerate(_groups(offs, len(a))):
        if len(inside):
            vectors = _at(scale_a, span), _at(scale_b, group), _at(bias, group)
            result = one_group(a[span], b[group], *vectors, activation, gated, gate)
            if row_weight is not None:
                result = result * row_weight[span, None]
            out[span] = result.where(inside, out[span])
    return out


def source_rows(gather: Tensor, rows: int) -> Tensor:
    """The indices counted from the start, with `rows` for every one that is out of range."""
    index = gather.long()
    index = index.where(index >= 0, index + rows)
    return index.where((index >= 0) & (index < rows), rows)


def take_rows(tensor: Tensor, gather: Tensor) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])[source_rows(gather, tensor.shape[0])]


def group_bounds(offs: Tensor, extent: int) -> Tensor:
    """`[G + 1]`: group `g` runs from entry `g` to entry `g + 1`, however bad the offsets are."""
    return F.pad(offs, (1, 0)).cummax(0).values.clamp(max=extent)


def _groups(offs: Tensor, extent: int) -> Iterator[tuple[slice, Tensor]]:
    """For each group, a span that covers it, and a column that tells which positions of the span are its own."""
    bounds = group_bounds(offs, extent)
    position = torch.arange(extent, device=offs.device).unsqueeze(1)
    # While a graph is captured the offsets cannot be read, so every group spans everything.
    known = None if offs.is_cuda and torch.cuda.is_current_stream_capturing() else bounds.tolist()
    for group in range(len(offs)):
        span = slice(None) if known is None else slice(known[group], known[group + 1])
        yield span, (position[span] >= bounds[group]) & (position[span] < bounds[group + 1])


def _at(tensor: Tensor | None, index: int | slice) -> Tensor | None:
    return None if tensor is None else tensor[index]
