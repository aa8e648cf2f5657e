"""`pack_weight` and `stack_weights`: from plain codes to the weights of `mixed_mm` and `grouped_mm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.formats.integers import INTEGERS
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.checks import FLOATS, check_are_tensors, check_tensor, refuse_shape, refuse_type
from cutlass_ops.ops.packed_weight import PackedWeight

_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def pack_weight(
    q: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int | None = None,
    encoding: str = INTEGERS.name,
    column_scales: Tensor | None = None,
) -> PackedWeight:
    """Packs the weight `(q - zeros) * scales`, on the device of `q`. It copies its arguments, and may synchronize.

    Args:
        q: `[K, N]`, one code an element: int8 for signed integers, e4m3 for "fp8", and else uint8.
        scales: `[1, N]`, or `[K / group, N]` for groups of 32, 64 or 128; bf16, fp16 or fp32. "mxfp4" has uint8
            exponents for groups of 32, and "nvfp4" has e4m3 for groups of 16.
        zeros: for integers; shaped like `scales`, in the units of `q`; integers or floats.
        bits: 4 or 8. By default it is 8 for "fp8", and else 4.
        encoding: "int", "mxfp4", "nvfp4", "nf4" or "fp8".
        column_scales: for "nvfp4", its second scale, which multiplies: fp32, one value or `[N]`.
    """
    bits = packed_layout.encoding_of(encoding).bits[0] if bits is None else bits
    return pack_permuted(q, scales, zeros, bits, None, encoding, column_scales)


def pack_permuted(
    q: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    permutation: Tensor | None,
    encoding: str = INTEGERS.name,
    column_scales: Tensor | None = None,
) -> PackedWeight:
    """The groups are of the rows of `q[permutation]`."""
    check_are_tensors({"q": q, "scales": scales}, {"zeros": zeros, "column_scales": column_scales})
    kind = packed_layout.encoding_of(encoding)
    packed_layout.check_bits(bits, kind)
    check_tensor("q", q, [torch.int8] * (kind is INTEGERS) + [packed_layout.code_dtype(False, kind)], q.device)
    if q.ndim != 2:
        refuse_shape("q", q, "[K, N]")
    (k, n), signed = q.shape, q.dtype == torch.int8
    packed_layout.check_scales(scales, k, n, q.device, kind)
    if not q.is_floating_point():
        packed_layout.check_integers("q", q, bits, signed)
    if zeros is not None:
        check_tensor("zeros", zeros, (*_INTEGERS, *FLOATS), q.device)
        if not zeros.is_floating_point():  # before the cast, which would wrap
            packed_layout.check_integers("zeros", zeros, bits, signed, is_zero_point=True)
        zeros = _own_copy(zeros, torch.float32 if zeros.is_floating_point() else torch.int16)
    if column_scales is not None:
        by_column = column_scales.reshape(1).expand(n) if column_scales.numel() == 1 else column_scales
        column_scales = _own_copy(by_column, by_column.dtype)
    data = packed_layout.pack(q if permutation is None else q[permutation], bits, kind.block_n)
    return PackedWeight(
        data, _own_copy(scales, scales.dtype), zeros, permutation, k=k, bits=bits, signed=signed, encoding=encoding,
        column_scales=column_scales,
    )  # fmt: skip


def stack_weights(weights: Sequence[PackedWeight | Sequence[PackedWeight]]) -> PackedWeight:
    """Returns a copy of the weights as `[G, K, N]`, for `grouped_mm`. They must agree in shape and format.

    An expert may be a list of weights, such as its gate and up projections, which are joined along N. In act-order,
    they must have the same permutation.
    """
    if not isinstance(weights, (list, tuple)):
        refuse_type("weights", weights, "a list")
    experts = [each if isinstance(each, (list, tuple)) else [each] for each in weights]
    parts = [part for expert in experts for part in expert]
    if len(set(map(len, experts))) != 1 or not parts:
        raise ValueError("weights has no experts, or some with more parts than others; it must be as many for each")
    for part in parts:
        _check_can_stack(part, parts[0], is_joined=len(experts[0]) > 1)
    if not all(map(share_an_order, experts)):
        raise ValueError("weights has an expert whose parts differ in act-order; it must be the same for all of them")

    def stacked(name: str, dim: int) -> Tensor | None:
        if (like := getattr(first, name)) is None:
            return None
        shape = list(like.shape)
        shape[dim] *= len(experts[0])
        stack = like.new_empty(len(experts), *shape)
        for place, expert in zip(stack, experts, strict=True):
            for share, part in zip(place.tensor_split(len(expert), dim), expert, strict=True):
                share.copy_(getattr(part, name))
        return stack

    first = parts[0]
    data, scales = stacked("data", 0), stacked("scales", 1)
    assert data is not None and scales is not None
    is_reordered = any(part.permutation is not None for part in parts)
    permutation = torch.stack([_order(expert[0]) for expert in experts]) if is_reordered else None
    return PackedWeight(
        data, scales, stacked("zeros", 1), permutation, k=first.k, bits=first.bits, signed=first.signed,
        encoding=first.encoding, column_scales=stacked("column_scales", 0),
    )  # fmt: skip


def share_an_order(weights: Sequence[PackedWeight]) -> bool:
    """Returns whether the weights store their rows in the same order."""
    first, *others = weights
    return all(x.permutation is first.permutation or torch.equal(_order(x), _order(first)) for x in others)


def _order(weight: PackedWeight) -> Tensor:
    if weight.permutation is None:
        return torch.arange(weight.k, dtype=torch.int32, device=weight.device)
    return weight.permutation


def _check_can_stack(weight: PackedWeight, first: PackedWeight, is_joined: bool) -> None:
    if not isinstance(weight, PackedWeight):
        refuse_type("weights", weight, "a list of PackedWeights")
    if weight.experts:
        raise ValueError("weights has a stack; it must be of [K, N] weights")
    mine, theirs = ((x.shape, x.device, x.operand.format(x.k)) for x in (weight, first))
    if mine != theirs:
        raise ValueError(f"weights has both {first} and {weight}; it must be of one shape, format and device")
    if is_joined and weight.n % mine[2].block_n:
        raise ValueError(f"weights has parts of {weight.n} columns; it must be multiples of {mine[2].block_n}")


def _own_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
