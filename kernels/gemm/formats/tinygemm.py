"""The int4 of PyTorch's `_weight_int4pack_mm`, which torchao uses, read where it lies: `(q - 8) * scale + offset`.

A block is 8 columns by 128 of K. Each lane of a warp has four words of it, and a word has the lane's pairs of two
tensor-core fragments. A "scale" is a word too, with the scale in its low half and the offset in its high one, in bf16.
"""

import torch

from cutlass_ops.kernels.gemm.formats.encoding import Encoding

TINYGEMM = Encoding("tinygemm", "offset", bits=(4,), groups=(32, 64, 128), scales=(torch.int32,), block_n=8)
