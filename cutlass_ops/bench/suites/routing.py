"""Shapes that the kernels are not tuned for. Where stock wins here, the routing rule must leave it alone."""

from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.suites.attention import Decode
from cutlass_ops.bench.suites.matmul import Matmul

# M, N, K. Stock needs N and K to be multiples of 16.
_TINY = ((1, 16, 16), (1, 256, 256), (16, 576, 576), (16, 1024, 4096), (128, 128, 128), (512, 512, 512))
_ODD = (
    (3, 1008, 1376), (33, 3584, 18944), (65, 4096, 4096), (100, 5120, 13824), (129, 4096, 4096), (200, 1024, 4096),
    (384, 6144, 4096), (777, 3072, 3088), (2048, 1024, 4096), (4096, 4096, 256), (4096, 128, 4096), (256, 256, 16384),
)  # fmt: skip
_TENSORWISE = (
    (1, 1024, 4096), (1, 4096, 4096), (16, 28672, 4096), (64, 4096, 14336), (128, 4096, 4096), (256, 4096, 4096),
    (1024, 4096, 4096), (4096, 8192, 8192),
)  # fmt: skip
_MODES = ("fast", "exact")
_SHORT = [Decode(batch, length) for batch in (1, 16, 256) for length in (16, 128)] + [
    Decode(1, 256, mask_keeps=1.0), Decode(16, 512, mask_keeps=1.0),
    Decode(1, 128, heads=9, kv_heads=3, head_size=64), Decode(16, 512, heads=12, kv_heads=12, head_size=64),
]  # fmt: skip
_MANY_ROWS = [
    Decode(batch, 4096, heads=heads, kv_heads=kv_heads, queries=queries)
    for heads, kv_heads, queries in ((32, 8, 4), (32, 8, 8), (32, 8, 16), (64, 8, 16), (64, 1, 1), (32, 1, 16))
    for batch in (1, 16)
]

SUITE = Suite(
    "routing",
    "Off-table shapes: below 0.97×, stock should stay",
    [
        Target("tiny matmuls", [Matmul(*shape, accum) for accum in _MODES for shape in _TINY]),
        Target("odd matmuls", [Matmul(*shape, accum) for accum in _MODES for shape in _ODD]),
        Target("tensorwise scales", [Matmul(*shape, accum, "tensor") for accum in _MODES for shape in _TENSORWISE]),
        Target("short caches", _SHORT),
        Target("a mask that keeps everything", [Decode(batch, 8192, mask_keeps=1.0) for batch in (1, 16)]),
        Target("many query rows", _MANY_ROWS),
    ],
)
