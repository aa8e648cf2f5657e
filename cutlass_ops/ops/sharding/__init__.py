"""Our ops on DTensors. This is imported only after something else has imported DTensor, which is slow to load.

`rules` names the axes of each op's tensors, `placing` picks the axis that each dimension of the mesh splits, and `call`
runs the op on each rank's shard. DTensor's own `register_sharding` cannot tell whether a shard is whole heads or
blocks, and caches a decision without regard to options such as the activation.
"""

import torch
from torch.distributed.tensor import DTensor

from cutlass_ops.ops import fusable  # noqa: F401  It defines some of the ops.
from cutlass_ops.ops.sharding.call import call_on_shards, refuse_gradient
from cutlass_ops.ops.sharding.rules import RULES

for _name in RULES:
    torch.library.register_torch_dispatch(f"cutlass_ops::{_name}", DTensor, call_on_shards)
torch.library.register_torch_dispatch("cutlass_ops::_refuse_gradient", DTensor, refuse_gradient)
