"""Turns a stage of packed weights into the register operand of WGMMA, two values at a time.

`stage` reads the words and the tables. A file for each kind of element says how they become weights.
"""

from cutlass_ops.kernels.sm90.gemm.widen.stage import Widener

__all__ = ["Widener"]
