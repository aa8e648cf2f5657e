"""Types, pointers and loads through views. FP8 is stored as uint8 where the card or the interpreter lacks it."""

from typing import Any

import torch
import triton
import triton.language as tl

from cutlass_ops.kernels.gemm.arguments import View
from cutlass_ops.kernels.portable.arithmetic import from_fp8, narrow, to_fp8, to_fp32

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def element(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    return getattr(tl, {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}.get(name, name))


@triton.constexpr_function
def stored(dtype: Any, has_fp8: bool) -> Any:
    """Returns the element type of a pointer to `dtype`."""
    return tl.uint8 if dtype.is_fp8() and not has_fp8 else dtype


@triton.constexpr_function
def vector_size(dtype: Any) -> int:
    """Returns the number of elements in 16 bytes."""
    return 128 // dtype.primitive_bitwidth


@triton.jit
def align_up(x: tl.tensor, grain: tl.constexpr) -> tl.tensor:
    """Rounds `x` up to a multiple of `grain`. If it is one already, this only tells the compiler so."""
    return (x + (grain - 1)) // grain * grain


@triton.jit
def as_view(fields: tl.tuple) -> View:
    """Names the fields again. Triton 3.6 forgets the names inside a tuple that was made by `+`."""
    return View(fields[0], fields[1], fields[2], fields[3])


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(dtype))


@triton.jit
def aligned_pointer(view: View, group: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    address = view.address + align_up(view.group_stride, vector_size(dtype)) * group * (16 // vector_size(dtype))
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def load(
    view: View, dtype: tl.constexpr, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Loads elements at any strides, with 0 where the mask is off. Floats come as fp32."""
    start = view.address.to(tl.pointer_type(dtype)) + view.group_stride * group
    values = tl.load(start + view.row_stride * rows + view.column_stride * columns, mask, 0)
    if dtype.is_floating():
        values = to_fp32(values)
    return values


@triton.jit
def to_mma_type(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts from the stored type to one that holds the same values, and that the tensor cores take."""
    if x.dtype != dtype:
        x = from_fp8(x, "e5m2" if dtype.is_fp8e5() else "e4m3", False, tl.float16)
    elif INTERPRETED and dtype.is_bf16():
        x = to_fp32(x)
    return x


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the stored type, to nearest even. FP8 saturates."""
    if stored(dtype, has_fp8) == dtype:
        result = narrow(x, dtype)
    else:
        result = to_fp8(x, "e5m2" if dtype.is_fp8e5() else "e4m3")
    return result
