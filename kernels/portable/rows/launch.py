"""Launches `quantize` and `rms_norm` in Triton, on any card."""

import torch

from cutlass_ops.kernels.common import rows
from cutlass_ops.kernels.common.rows import RUN, RowRequest
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.rows.kernel import RowForm, cutlass_ops_portable_rows
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError

_CODES = {torch.float8_e4m3fn: ("e4m3", 448.0), torch.float8_e5m2: ("e5m2", 57344.0), torch.int8: ("int8", 127.0)}


def launch(plan: Plan, request: RowRequest) -> None:
    if request.adds_one:  # Only graphs for Hopper ask for it.
        raise UnsupportedError("the Triton norm adds nothing to its weight")
    weight, aligned, (m, k) = request.weight, request.is_aligned, request.x.shape
    columns, warps = (4096, 16) if aligned and k > 2048 else (1024, 4)
    code, largest = _CODES.get(request.out.dtype, ("", 0.0))
    for scales, programs, amaxes in request.passes(plan):
        form = RowForm(scales.name.lower(), weight is not None, code, largest, RUN if aligned else 1, columns, warps)
        tensors = request.out, request.x, None if weight is None else weight[None], request.scale, amaxes
        numbers = *divmod(m, programs), k, float(request.eps), float(request.zero_scale)
        program.launch(plan, cutlass_ops_portable_rows, programs, form, *map(program.strided, tensors), *numbers)


def describe(target: Target, m: int, k: int, granularity: str | None = None, norm: bool = True) -> str:
    return rows.describe("portable", granularity, norm)


def loses_to_stock(target: Target, m: int, k: int, granularity: str | None = None, norm: bool = True) -> str | None:
    return "Inductor writes a Triton kernel like ours, and may fuse it with its neighbours"
