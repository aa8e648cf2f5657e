"""An RMS norm, a quantization, or both, with a program for each row.

The norm multiplies a whole row by one positive factor, so one pass finds the sum of squares and the amax together, and
a second, which the cache serves, writes the result. Amaxes are compared as bits, in whose order NaN comes last.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from cutlass_ops.kernels.common.attention.arguments import Strided
from cutlass_ops.kernels.common.rows import MAX_AMAXES
from cutlass_ops.kernels.portable.arithmetic import bound, narrow, to_fp8, to_fp32
from cutlass_ops.kernels.portable.attend.tensors import at


@dataclass(frozen=True)
class RowForm:
    """`scales` is "none", "row" or "block"; or "measure", which writes each program's amax, and then "tensor"."""

    scales: str
    norm: bool
    code: str  # the quantized format
    largest: float  # of that format
    run: int  # This many adjacent elements are aligned, and all inside a row or all outside.
    columns: int  # read at once
    warps: int
    stages: int = 1
    amaxes: int = MAX_AMAXES


@triton.jit
def cutlass_ops_portable_rows(
    out: Strided,
    x: Strided,
    weight: Strided,
    scale: Strided,
    amaxes: Strided,
    share: tl.tensor,
    spare: tl.tensor,
    k: tl.tensor,
    eps: tl.tensor,
    zero_scale: tl.tensor,
    form: tl.constexpr,
) -> None:
    """Processes `share` rows in each program, and one more in the first `spare` programs."""
    index, programs, steps = tl.program_id(0), tl.num_programs(0), tl.cdiv(k, form.columns)
    tensor_amax = tl.full([], 0, tl.int32)
    if form.scales == "tensor":
        each = tl.arange(0, form.amaxes)
        tensor_amax = tl.max(_magnitude(tl.load(at(amaxes, each), mask=each < programs, other=0)), 0)
        tl.store(scale.address, _scale(tensor_amax, zero_scale, form), mask=index == 0)

    for turn in range(bound(share + (index < spare).to(tl.int32))):
        row = tl.cast(turn, tl.int64) * programs + index
        amax = tensor_amax
        if form.norm or (form.scales == "row" or form.scales == "measure"):
            squares, amax_bits = tl.zeros([form.columns], tl.float32), tl.zeros([form.columns], tl.int32)
            for step in range(bound(steps)):
                values = _read(x, row, step, k, form)
                if form.norm:
                    squares += values * values
                    values *= _read(weight, 0, step, k, form)
                amax_bits = tl.maximum(amax_bits, _magnitude(values))
            amax = tl.max(amax_bits, 0)
        if form.norm:
            factor = tl.div_rn(1.0, tl.sqrt_rn(tl.sum(squares, 0) / k + eps))
            amax = _magnitude(amax.to(tl.float32, bitcast=True) * factor)

        if form.scales == "measure":
            tensor_amax = tl.maximum(tensor_amax, amax)
        else:
            if form.scales == "row":
                tl.store(at(scale, row), _scale(amax, zero_scale, form))
            for step in range(bound(steps)):
                values = _read(x, row, step, k, form)
                if form.norm:
                    values = values * _read(weight, 0, step, k, form) * factor
                if form.scales == "block":
                    values = _divide_blocks(values, scale, zero_scale, row, step, k, form)
                elif form.scales != "none":
                    values = tl.div_rn(values, _scale(amax, zero_scale, form))
                pointers, exists = _elements(out, row, step, k, form)
                tl.store(pointers, _encode(values, pointers.dtype.element_ty, form), mask=exists)

    if form.scales == "measure":
        tl.store(at(amaxes, index), tensor_amax.to(tl.float32, bitcast=True))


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
def _scale(amax: tl.tensor, zero_scale: tl.tensor, form: tl.constexpr) -> tl.tensor:
    scale = tl.div_rn(amax.to(tl.float32, bitcast=True), form.largest)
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
