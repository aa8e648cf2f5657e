"""An RMS norm, a quantization, or both, with a program for each row.

The norm multiplies a whole row by one positive factor, so one pass finds the sum of squares and the peak together, and
a second, which the cache serves, writes the result. Peaks are compared as bits, in whose order NaN comes last.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import Strided
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.arithmetic import bound, narrow, to_fp8, to_fp32
from cutlass_ops.kernels.portable.attend.tensors import at
from cutlass_ops.kernels.runtime import layout
from cutlass_ops.kernels.runtime.limits import MAX_SIZE

MAX_PEAKS = 1024  # programs that measure a whole tensor
_MAX_PROGRAMS = 2**20
_RUN = 8
_CODES = {torch.float8_e4m3fn: ("e4m3", 448.0), torch.float8_e5m2: ("e5m2", 57344.0), torch.int8: ("int8", 127.0)}


@dataclass(frozen=True)
class RowForm:
    """`scales` is "none", "row" or "block"; or "measure", which writes each program's peak, and then "tensor"."""

    scales: str
    norm: bool
    code: str  # the quantized format
    largest: float  # of that format
    run: int  # This many adjacent elements are aligned, and all inside a row or all outside.
    columns: int  # read at once
    warps: int
    stages: int = 1
    peaks: int = MAX_PEAKS


def launch(
    scales: str,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    scale: Tensor | None = None,
    peaks: Tensor | None = None,
    zero_scale: float = 1.0,
) -> None:
    """`out` and `scale` are contiguous."""
    m, k = x.shape
    if k > MAX_SIZE:
        raise ValueError(f"x has rows of {k} elements; they must have at most {MAX_SIZE}")
    aligned = k % _RUN == 0 and out.data_ptr() % layout.ALIGNMENT == 0 and layout.has_aligned_rows(x)
    aligned = aligned and (weight is None or layout.has_aligned_rows(weight))
    columns, warps = (4096, 16) if aligned and k > 2048 else (1024, 4)
    code, largest = _CODES.get(out.dtype, ("", 0.0))
    form = RowForm(scales, weight is not None, code, largest, _RUN if aligned else 1, columns, warps)
    programs = min(m, _MAX_PROGRAMS) if peaks is None else len(peaks)
    tensors = map(program.strided, (out, x, None if weight is None else weight[None], scale, peaks))
    numbers = *divmod(m, programs), k, float(eps), float(zero_scale)
    program.run(cutlass_ops_portable_rows, x.device, programs, form, *tensors, *numbers)


@triton.jit
def cutlass_ops_portable_rows(
    out: Strided,
    x: Strided,
    weight: Strided,
    scale: Strided,
    peaks: Strided,
    share: tl.tensor,
    spare: tl.tensor,
    k: tl.tensor,
    eps: tl.tensor,
    zero_scale: tl.tensor,
    form: tl.constexpr,
) -> None:
    """Each program has `share` rows, and the first `spare` of them one more."""
    index, programs, steps = tl.program_id(0), tl.num_programs(0), tl.cdiv(k, form.columns)
    tensor_peak = tl.full([], 0, tl.int32)
    if form.scales == "tensor":
        each = tl.arange(0, form.peaks)
        tensor_peak = tl.max(_magnitude(tl.load(at(peaks, each), mask=each < programs, other=0)), 0)
        tl.store(scale.address, _scale(tensor_peak, zero_scale, form), mask=index == 0)

    for turn in range(bound(share + (index < spare).to(tl.int32))):
        row = tl.cast(turn, tl.int64) * programs + index
        peak = tensor_peak
        if form.norm or (form.scales == "row" or form.scales == "measure"):
            squares, highest = tl.zeros([form.columns], tl.float32), tl.zeros([form.columns], tl.int32)
            for step in range(bound(steps)):
                values = _read(x, row, step, k, form)
                if form.norm:
                    squares += values * values
                    values *= _read(weight, 0, step, k, form)
                highest = tl.maximum(highest, _magnitude(values))
            peak = tl.max(highest, 0)
        if form.norm:
            factor = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(squares, 0) / k + eps))
            peak = _magnitude(peak.to(tl.float32, bitcast=True) * factor)

        if form.scales == "measure":
            tensor_peak = tl.maximum(tensor_peak, peak)
        else:
            if form.scales == "row":
                tl.store(at(scale, row), _scale(peak, zero_scale, form))
            for step in range(bound(steps)):
                values = _read(x, row, step, k, form)
                if form.norm:
                    values = values * _read(weight, 0, step, k, form) * factor
                if form.scales == "block":
                    values = _divide_blocks(values, scale, zero_scale, row, step, k, form)
                elif form.scales != "none":
                    values = tl.div_rn(values, _scale(peak, zero_scale, form))
                pointers, exists = _elements(out, row, step, k, form)
                tl.store(pointers, _encode(values, pointers.dtype.element_ty, form), mask=exists)

    if form.scales == "measure":
        tl.store(at(peaks, index), tensor_peak.to(tl.float32, bitcast=True))


@triton.jit
def _elements(matrix: Strided, row: tl.tensor, step: tl.tensor, k: tl.tensor, form: tl.constexpr) -> tl.tuple:
    columns = step * form.columns + tl.arange(0, form.columns)
    if form.run > 1:
        alignment: tl.constexpr = form.run if matrix.address.dtype.element_ty == tl.uint8 else 16
        pointers = tl.multiple_of(at(matrix, row) + columns, alignment)
    else:
        pointers = at(matrix, row, columns)
    return pointers, columns < k // form.run * form.run


@triton.jit
def _read(matrix: Strided, row: tl.tensor, step: tl.tensor, k: tl.tensor, form: tl.constexpr) -> tl.tensor:
    pointers, exists = _elements(matrix, row, step, k, form)
    return to_fp32(tl.load(pointers, mask=exists, other=0))


@triton.jit
def _magnitude(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(peak: tl.tensor, zero_scale: tl.tensor, form: tl.constexpr) -> tl.tensor:
    scale = tl.div_rn(peak.to(tl.float32, bitcast=True), form.largest)
    return tl.where(scale == 0, zero_scale, scale)


@triton.jit
def _divide_blocks(
    values: tl.tensor,
    scale: Strided,
    zero_scale: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:
    count: tl.constexpr = form.columns // 128
    blocks, block = values.reshape(count, 128), step * count + tl.arange(0, count)
    scales = _scale(tl.max(_magnitude(blocks), 1), zero_scale, form)
    tl.store(at(scale, row, block), scales, mask=block * 128 < k)
    return tl.div_rn(blocks, scales[:, None]).reshape(form.columns)


@triton.jit
def _encode(values: tl.tensor, dtype: tl.constexpr, form: tl.constexpr) -> tl.tensor:
    if form.code == "int8":
        clamped = tl.minimum(tl.maximum(tl.where(values == values, values, 0.0), -128.0), 127.0)
        # Beside 1.5 * 2**23 no fraction is left, so the sum rounds to even and its lowest bits are the integer.
        return (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
    elif form.code != "":
        return to_fp8(values, form.code)
    else:
        return narrow(values, dtype)
