"""GPU kernels that make unmodified PyTorch models faster."""

from cutlass_ops.ops.decode_attention import decode_attention
from cutlass_ops.ops.scaled_mm import scaled_mm

__all__ = ["decode_attention", "scaled_mm"]
