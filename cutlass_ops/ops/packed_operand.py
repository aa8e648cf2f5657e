"""A packed weight as the ops take it: its tensors and its format, with no module around them."""

from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.scale import ColumnScale
from cutlass_ops.kernels.gemm.formats.integers import INTEGERS
from cutlass_ops.kernels.gemm.formats.packed import ENCODINGS, Packed
from cutlass_ops.kernels.gemm.request import Weight
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.checks import check_tensor, refuse_shape


class PackedOperand(NamedTuple):
    """The tensors of a stack of experts have its dimension first."""

    data: Tensor
    scales: Tensor
    zeros: Tensor | None
    bits: int
    signed: bool
    encoding: str = INTEGERS.name
    column_scales: Tensor | None = None

    def check(self, k: int, device: torch.device, stack: tuple[int, ...] = ()) -> int:
        """Checks dtypes, shapes and devices, reads no value, and returns N."""
        data, scales, zeros, bits, signed, _, column_scales = self
        encoding = packed_layout.encoding_of(self.encoding)
        packed_layout.check_bits(bits, encoding)
        if encoding is not INTEGERS and (signed or zeros is not None):
            name, accepted = ("signed", "False") if signed else ("zeros", "None")
            raise ValueError(f"{name} was given with {encoding.name}; it must be {accepted} except with integers")
        packed_layout.check_scales(scales, k, None, device, encoding, stack)
        n = scales.shape[-1]
        shape, dtype = packed_layout.data_like(k, n, bits, signed, encoding)
        check_tensor("data", data, (dtype,), device)
        if data.ndim != len(stack) + len(shape) or data.shape != (*stack, *shape):
            refuse_shape("data", data, f"{[*stack, *shape]} for {bits} bits, K = {k} and the N = {n} of scales")
        if zeros is not None:
            check_tensor("zeros", zeros, packed_layout.ZERO_DTYPES, device)
            if zeros.ndim != scales.ndim or zeros.shape != scales.shape:
                refuse_shape("zeros", zeros, f"{list(scales.shape)}, as scales")
        if (column_scales is not None) != encoding.has_column_scales:
            came, accepted = ("is None", "given") if column_scales is None else ("was given", "None")
            raise ValueError(f"column_scales {came}; it must be {accepted} with {encoding.name}")
        if column_scales is not None:
            check_tensor("column_scales", column_scales, (torch.float32,), device)
            if column_scales.ndim != len(stack) + 1 or column_scales.shape != (*stack, n):
                refuse_shape("column_scales", column_scales, f"{[*stack, n]}, one for each column")
        return n

    def format(self, k: int) -> Packed:
        groups = self.scales.shape[-2]
        group = 0 if groups == 1 and 0 in ENCODINGS[self.encoding].groups else k // groups
        zeros = None if self.zeros is None else self.zeros.dtype
        return Packed(self.bits, self.signed, group, self.scales.dtype, zeros, self.encoding)

    @property
    def weight(self) -> Weight:
        """A row of 4-bit blocks becomes one row of words. That is a view, if the data is `readable`."""
        return Weight((self.data.flatten(-2) if self.bits == 4 else self.data).mT, self.scales, self.zeros)

    def epilogue_scales(self, k: int) -> Tensor | None:
        """Returns the scales that do not vary along K, as `[..., 1, N]`."""
        if self.column_scales is not None:
            return self.column_scales.unsqueeze(-2)
        return None if self.format(k).group else self.scales


def scale_term(k: int, *operands: PackedOperand) -> ColumnScale | None:
    scales = tuple(operand.epilogue_scales(k) for operand in operands)
    return None if scales[0] is None else ColumnScale(scales)


def readable(plan: Plan, data: Tensor) -> Tensor:
    """Returns the data, copied if the words of a row of 4-bit blocks are not evenly spaced."""
    if data.dtype != torch.int32 or data.shape[-2] <= 1 or data.stride(-2) == data.shape[-1] * data.stride(-1):
        return data
    return plan.copy(data)
