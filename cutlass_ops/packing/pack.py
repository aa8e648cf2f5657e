"""`pack_weight`: from plain integers to the weight of `mixed_mm`."""

import torch
from torch import Tensor

from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.checks import FLOATS, check_are_tensors, check_tensor, refuse_shape
from cutlass_ops.ops.packed_weight import PackedWeight

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def pack_weight(q: Tensor, scales: Tensor, zeros: Tensor | None = None, *, bits: int = 4) -> PackedWeight:
    """Packs the weight `(q - zeros) * scales`, on the device of `q`. It copies its arguments, and may synchronize.

    Args:
        q: `[K, N]`, one integer an element: int8 if they are signed, else uint8.
        scales: `[1, N]`, or `[K / group, N]` for groups of 32, 64 or 128; bf16, fp16 or fp32.
        zeros: shaped like `scales`, in the units of `q`; integers or floats.
        bits: 4 or 8.
    """
    return pack_permuted(q, scales, zeros, bits, None)


def pack_permuted(
    q: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, permutation: Tensor | None
) -> PackedWeight:
    """The groups are of the rows of `q[permutation]`."""
    check_are_tensors({"q": q, "scales": scales}, {"zeros": zeros})
    packed_layout.check_bits(bits)
    check_tensor("q", q, (torch.int8, torch.uint8), q.device)
    if q.ndim != 2:
        refuse_shape("q", q, "[K, N]")
    (k, n), signed = q.shape, q.dtype == torch.int8
    packed_layout.check_scales(scales, k, n, q.device)
    packed_layout.check_integers("q", q, bits, signed)
    if zeros is not None:
        check_tensor("zeros", zeros, (*_INTEGERS, *FLOATS), q.device)
        if not zeros.is_floating_point():  # before the cast, which would wrap
            packed_layout.check_integers("zeros", zeros, bits, signed, is_zero_point=True)
        zeros = _own_copy(zeros, torch.float32 if zeros.is_floating_point() else torch.int16)
    data = packed_layout.pack(q if permutation is None else q[permutation], bits)
    return PackedWeight(data, _own_copy(scales, scales.dtype), zeros, permutation, k=k, bits=bits, signed=signed)


def _own_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
