"""NF4, of QLoRA: each code picks one of 16 quantiles of the normal distribution, which its group's absmax scales."""

from cutlass_ops.kernels.gemm.formats.encoding import Encoding

_QUANTILES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

NF4 = Encoding("nf4", "table", bits=(4,), groups=(0, 32, 64, 128), values=_QUANTILES)
