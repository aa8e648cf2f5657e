"""Launches `quantize` and `rms_norm` on Hopper."""

from dataclasses import replace

from cutlass_ops.kernels.common import rows
from cutlass_ops.kernels.common.rows import RUN, RowRequest
from cutlass_ops.kernels.gemm.arguments import view_of
from cutlass_ops.kernels.runtime.layout import ceil_div, round_up
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.rows.config import MAX_THREADS, RowArguments, RowSpec

_MAX_RUNS = 4
_FEW_ROWS = 512


def launch(plan: Plan, request: RowRequest) -> None:
    x, aligned, (m, k) = request.x, request.is_aligned, request.x.shape
    # A few rows are done soonest by many threads each; many rows need many loads in flight.
    wanted = 512 if m <= _FEW_ROWS else 128
    most = _MAX_RUNS if aligned and x.itemsize == 2 else 2
    runs = next((runs for runs in (1, 2) if k <= runs * wanted * RUN), most)
    threads = min(round_up(ceil_div(k, runs * RUN), 32), MAX_THREADS)
    for scales, ctas, amaxes in request.passes(plan):
        addresses = (0 if each is None else each for each in (request.out, request.scale, amaxes))
        numbers = m, k, ctas, threads, float(request.eps), float(request.zero_scale)
        spec = RowSpec(
            **vars(replace(request.variant, scales=scales)),
            runs=runs,
            resident=k <= runs * threads * RUN,
            aligned=aligned,
        )
        plan.launch(spec, RowArguments(*numbers, *map(view_of, (x, request.weight, request.residual)), *addresses))


def describe(target: Target, m: int, k: int, granularity: str | None = None, norm: bool = True) -> str:
    return rows.describe("sm90", granularity, norm)


def loses_to_stock(target: Target, m: int, k: int, granularity: str | None = None, norm: bool = True) -> str | None:
    if granularity == "tensor" and m > 128:
        return "Inductor's two passes over a whole tensor are as fast with more than 128 rows"
    return None
