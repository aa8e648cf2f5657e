"""Makes the weights of `mixed_mm`: from plain integers, from GPTQ and AWQ tensors, or from an `nn.Linear`."""

from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.packing.checkpoints import from_awq, from_gptq
from cutlass_ops.packing.linear import MixedLinear
from cutlass_ops.packing.pack import pack_weight, stack_weights

__all__ = ["MixedLinear", "PackedWeight", "from_awq", "from_gptq", "pack_weight", "stack_weights"]
