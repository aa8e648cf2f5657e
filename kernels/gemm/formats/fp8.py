"""Weights in e4m3 beside 16-bit inputs, which are not quantized."""

from cutlass_ops.kernels.gemm.formats.encoding import Encoding

FP8 = Encoding("fp8", "e4m3", bits=(8,), groups=(0, 32, 64, 128))
