"""NVFP4: e2m1 values, with an e4m3 scale for each 16, and one in fp32 for the whole weight.

The latter is kept for each column, so that weights with different ones can be joined along N.
"""

import torch

from cutlass_ops.kernels.gemm.formats.encoding import Encoding
from cutlass_ops.kernels.gemm.formats.mxfp4 import E2M1

NVFP4 = Encoding(
    "nvfp4", "e2m1", bits=(4,), groups=(16,), scales=(torch.float8_e4m3fn,), values=E2M1, has_column_scales=True,
)  # fmt: skip
