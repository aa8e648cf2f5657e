"""Brings a checkpoint's groups to the sizes that the kernels take."""

import torch
from torch import Tensor

from cutlass_ops.hf.routes import LayoutError
from cutlass_ops.ops.packed_layout import GROUP_SIZES
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.packing.pack import pack_permuted


def groups_in_order(k: int, group_size: int, device: torch.device) -> Tensor:
    """Returns the group of each row. A `group_size` of -1 makes one group, and the last group may be short."""
    return torch.arange(k, device=device) // (group_size if group_size > 0 else max(k, 1))


def pack_groups(
    q: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor, bits: int, encoding: str = "int"
) -> PackedWeight:
    """Packs `q`, `[K, N]`, whose row `i` has row `g_idx[i]` of `scales` and of `zeros`.

    A group that is larger than the kernels' is cut into several, which repeat its scale.
    """
    ordered, permutation = g_idx.long().sort(stable=True)
    if (int(ordered[0]), int(ordered[-1])) != (0, len(scales) - 1):
        span = f"{int(ordered[0])} to {int(ordered[-1])}"
        raise LayoutError(f"its rows are in groups {span}, but it has scales for {len(scales)} groups")
    if len(scales) == 1:
        return pack_permuted(q, scales, zeros, bits, None, encoding)
    for size in sorted(GROUP_SIZES, reverse=True):
        if len(q) % size == 0 and torch.equal(rows := ordered[::size], ordered[size - 1 :: size]):
            order = None if torch.equal(ordered, g_idx.long()) else permutation.int()
            return pack_permuted(q, scales[rows], None if zeros is None else zeros[rows], bits, order, encoding)
    sizes = ", ".join(map(str, ordered.bincount().unique().tolist()))
    raise LayoutError(f"its groups have {sizes} rows; each must have a multiple of {min(GROUP_SIZES)}")


def as_signed(q: Tensor, bits: int) -> Tensor:
    """Returns unsigned integers less the middle of their range."""
    return (q - 2 ** (bits - 1)).view(torch.int8)
