"""Calls of vLLM, FBGEMM and FlashAttention, under their own signatures, on our ops."""

from cutlass_ops.compat.fbgemm import f8f8bf16_rowwise, f8f8bf16_rowwise_grouped, f8f8bf16_rowwise_grouped_stacked
from cutlass_ops.compat.flash_attn import flash_attn_with_kvcache
from cutlass_ops.compat.flash_attn_varlen import flash_attn_varlen_func
from cutlass_ops.compat.vllm import cutlass_scaled_mm, cutlass_scaled_mm_azp

__all__ = [
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_stacked",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]
