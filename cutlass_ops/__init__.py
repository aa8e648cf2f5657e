"""GPU kernels that make unmodified PyTorch models faster."""

from cutlass_ops.compiler import disable, enable, explain, record
from cutlass_ops.lowering.registration import register_backend
from cutlass_ops.ops.decode_attention import decode_attention
from cutlass_ops.ops.grouped_mm import grouped_mm
from cutlass_ops.ops.scaled_mm import scaled_mm
from cutlass_ops.report import Report

__all__ = ["Report", "decode_attention", "disable", "enable", "explain", "grouped_mm", "record", "scaled_mm"]

register_backend()
