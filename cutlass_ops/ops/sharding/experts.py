"""`grouped_mm` where a rank has only some of the experts. The others' rows come out zero, for the ranks to sum."""

from collections.abc import Callable

import torch
from torch import Tensor

from cutlass_ops.ops.matmul import group_bounds
from cutlass_ops.ops.sharding.rules import Arguments


def run_own_experts(op: Callable[..., Tensor], shards: Arguments, own_part: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs this rank's experts on all the rows. `own_part` slices them from a vector over all experts.

    The first group starts at row 0, so the rows are rotated until this rank's come first. The host reads no offset.
    """
    gather, row_weight = shards["gather"], shards["row_weight"]
    rows = (shards["a"] if gather is None else gather).shape[0]
    bounds = group_bounds(shards["offs"], rows)
    start, ends = own_part(bounds[:-1])[:1], own_part(bounds[1:])
    position = torch.arange(rows, device=bounds.device)
    source = (position + start) % rows
    rotated = {
        "offs": ends - start,
        "gather": source if gather is None else gather[source],
        "row_weight": None if row_weight is None else row_weight[source],
    }
    return op(**shards | rotated)[(position - start) % rows]
