"""What joins several calls or steps. One fusion a file, each with `fuse(node)`.

`fuse` gives None where its pattern is absent, a `Skip` where it is there but stays, and else a `Fusion`.
"""

from collections.abc import Callable

from torch.fx import Node

from cutlass_ops.lowering.fusions import (
    attention_prologue,
    delta_net,
    dual_mm,
    expert_combine,
    expert_sum,
    latent_attention,
    mask_plan,
    matmul_prologue,
    merged_mm,
    norm,
    quantize,
)
from cutlass_ops.lowering.outcome import Fusion, Skip

Fuse = Callable[[Node], Fusion | Skip | None]

# Before the rewrites, which would fold their first steps into the matmuls that feed them. Their calls write only to
# inputs that nothing else in the graph reads.
EARLY_FUSIONS: dict[str, Fuse] = {"delta_net": delta_net.fuse}

# In this order: gate and up are siblings too, and a norm is a call of its own only if no quantization takes it.
# The last one adds calls that write to a tensor, which no other expects.
FUSIONS: dict[str, Fuse] = {
    "latent_attention": latent_attention.fuse,
    "expert_combine": expert_combine.fuse,
    "expert_sum": expert_sum.fuse,
    "dual_mm": dual_mm.fuse,
    "merged_mm": merged_mm.fuse,
    "quantize": quantize.fuse,
    "norm": norm.fuse,
    "matmul_prologue": matmul_prologue.fuse,
    "mask_plan": mask_plan.fuse,
    "attention_prologue": attention_prologue.fuse,
}
