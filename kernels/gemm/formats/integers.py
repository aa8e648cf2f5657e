"""Integers of 4 or 8 bits, signed or not, with optional zero points: `(q - zeros) * scales`."""

from cutlass_ops.kernels.gemm.formats.encoding import Encoding

INTEGERS = Encoding("int", "int", bits=(4, 8), groups=(0, 32, 64, 128))
