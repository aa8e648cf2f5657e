"""Experts in act-order. Each stores its rows in an order of its own, so the inputs' columns are gathered to match."""

import torch
import torch.nn.functional as F
from torch import Tensor


def in_stored_order(a: Tensor, permutation: Tensor, offs: Tensor, gather: Tensor | None) -> Tensor:
    """Returns `a[gather]`, each row with its columns in its expert's order. The arguments are `grouped_mm`'s."""
    count = a.shape[0]
    rows = torch.arange(count if gather is None else gather.shape[0], device=a.device)
    experts = torch.searchsorted(offs.cummax(0).values.long(), rows, right=True).clamp(max=offs.shape[0] - 1)
    if gather is not None:  # An index out of range reads an added row of zeros.
        a, rows = F.pad(a, (0, 0, 0, 1)), torch.where(gather < 0, gather + count, gather)
        rows = torch.where((rows >= 0) & (rows < count), rows, count)
    return a[rows[:, None], permutation[experts]]
