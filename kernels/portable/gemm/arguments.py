"""The run-time arguments of the matmul: ints on the host, and int64 scalars inside the kernel.

Triton sees no tensor and no literal size, so it specializes on nothing that the spec does not name.
"""

from typing import Any, NamedTuple

from cutlass_ops.kernels.common.gemm_arguments import ABSENT, Grouping, Side, View

MAX_MEMBERS = 4  # of one launch of a merged matmul


class Matmul(NamedTuple):
    """`a` is `[M, K]` and each `b` is `[N, K]`, where N is the output's width.

    Scales and biases are views of `[M, N]`, or in blocks `[M, blocks of K]` and `[blocks of K, blocks of N]`.
    """

    m: Any = 0
    n: Any = 0
    k: Any = 0
    a: View = ABSENT
    scale_a: View = ABSENT
    out: View = ABSENT
    sides: Any = (Side(),)


class Arguments(NamedTuple):
    matmul: Matmul = Matmul()
    groups: Any = 1
    splits: Any = 1
    workspace: Any = 0  # an address
    out_scale: Any = 0  # an address
    residual: View = ABSENT
    zeros: View = ABSENT  # azp, or those of a packed weight
    azp_adj: View = ABSENT
    grouping: Grouping = Grouping()
    widths: Any = (0,) * MAX_MEMBERS


# A list's record is the index of its first tile, then M, N and K, then its six views without their group strides.
RECORD_WORDS = 4 + 6 * 3


def record(first_tile: int, matmul: Matmul) -> list[int]:
    views = matmul.a, matmul.scale_a, matmul.out, *matmul.sides[0]
    return [first_tile, matmul.m, matmul.n, matmul.k, *(field for view in views for field in view[:3])]
