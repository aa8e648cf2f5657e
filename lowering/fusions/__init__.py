"""What joins several calls once the rewrites have run. One fusion a file, each with `fuse(node)`.

`fuse` gives None where its pattern is absent, a `Skip` where it is there but stays, and else a `Fusion`.
"""

from collections.abc import Callable

from torch.fx import Node

from cutlass_ops.lowering.fusions import dual_mm, merged_mm, norm, quantize
from cutlass_ops.lowering.outcome import Fusion, Skip

# In this order: gate and up are siblings too, and a norm is a call of its own only if no quantization takes it.
FUSIONS: dict[str, Callable[[Node], Fusion | Skip | None]] = {
    "dual_mm": dual_mm.fuse,
    "merged_mm": merged_mm.fuse,
    "quantize": quantize.fuse,
    "norm": norm.fuse,
}
