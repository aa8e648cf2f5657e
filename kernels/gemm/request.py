"""A matmul as an op asks for it. Every family of kernels has one `launch` that takes this, and so has the reference."""

import enum
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.rows import RowRequest
from cutlass_ops.kernels.gemm.combine import Combine
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.term import Operand, Term
from cutlass_ops.kernels.gemm.formats.blockwise import Blockwise
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.prologue.gather import Gather
from cutlass_ops.kernels.runtime.plan import Plan

MAX_MEMBERS = 4  # of one launch of a merged matmul; each has a tensor map among the kernel's parameters


class Form(enum.Enum):
    """What tells one group's matmul from another's."""

    DENSE = "nothing: there is one"
    BATCHED = "an index"
    MERGED = "a weight of its own, and its place along N"
    RAGGED_M = "offsets along M"
    RAGGED_K = "offsets along K"
    LIST = "a record with its own sizes and addresses"


class Weight(NamedTuple):
    data: Tensor  # [K, N] or [groups, K, N], unless the format says otherwise
    scales: Tensor | None = None  # These two belong to the format.
    zeros: Tensor | None = None


@dataclass(frozen=True)
class Request:
    """`out = epilogue(prologue(a) @ weights)`. The op has checked it, and its tensors may have any strides.

    There are several weights in a merged matmul, and for a gate whose sides are tensors of their own. The form LIST is
    a list of requests with one weight each, which agree in their dtypes, terms and format.
    """

    out: Tensor  # [M, N] or [groups, M, N]
    a: Tensor  # [M, K] or [groups, M, K]
    weights: tuple[Weight, ...]
    terms: tuple[Term, ...] = ()
    form: Form = Form.DENSE
    offsets: Tensor | None = None  # [groups], where each ends along the ragged dimension
    gather: Gather | None = None
    format: Blockwise | Packed | None = None
    a_scales: Tensor | None = None  # belongs to the format
    fast_accum: bool = False
    prologue: tuple[RowRequest, ...] = ()  # what writes `a` and its scales first, on Hopper
    combine: Combine | None = None  # what then reads the rows of `out`, on Hopper; they may never be stored

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M and N of the output, and K."""
        return self.out.shape[-2], self.out.shape[-1], self.a.shape[-1]

    @property
    def groups(self) -> int:
        if self.offsets is not None:
            return self.offsets.shape[0]
        return self.out.shape[0] if self.out.ndim == 3 else 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The output's columns for each member of a merged matmul, and else all of them."""
        if self.form != Form.MERGED:
            return (self.out.shape[-1],)
        return tuple(map(self.width_of, self.weights))

    def width_of(self, weight: Weight) -> int:
        """Returns a weight's N. Packed data does not tell it, but always comes with its scales."""
        return (weight.scales if self.packed and weight.scales is not None else weight.data).shape[-1]

    @property
    def epilogue(self) -> Epilogue:
        """The epilogue with its tensors."""
        return Epilogue(self.out.dtype, self.terms)

    @property
    def epilogue_spec(self) -> Epilogue:
        """The epilogue with dtypes in place of its tensors, as a kernel is compiled for it."""
        return self.epilogue.map(lambda operand: _dtypes(operand).pop())

    @property
    def blockwise(self) -> Blockwise | None:
        return self.format if isinstance(self.format, Blockwise) else None

    @property
    def packed(self) -> Packed | None:
        return self.format if isinstance(self.format, Packed) else None

    def map_operands(self, function: Callable[[Operand], object]) -> "Request":
        """Returns the request with each operand of its epilogue replaced by what `function` makes of it."""
        return replace(self, terms=self.epilogue.map(function).terms)

    def with_sides_apart(self) -> "Request":
        """Returns the request with a weight for each side, if its gate takes both from one.

        Interleaved weights and blockwise scales stay whole, since a kernel reads them as they lie.
        """
        gate = self.epilogue.gate
        if gate is None or len(self.weights) == 2:
            return self
        shares, (weight,) = gate.columns(2 * self.out.shape[-1]), self.weights

        def split(operand: Operand) -> object:
            if not operand.is_by_column:
                return operand.content
            (whole,) = operand.content
            return tuple(whole if whole.numel() == 1 else whole[..., share] for share in shares)

        def side(share: slice) -> Weight:
            if gate.interleaved:
                return weight
            if self.packed is None:
                return weight._replace(data=weight.data[..., share])
            blocks = slice(share.start // self.packed.block_n, share.stop // self.packed.block_n)
            return Weight(weight.data[..., blocks], *(x if x is None else x[..., share] for x in weight[1:]))

        return replace(self.map_operands(split), weights=tuple(map(side, shares)))

    def members(self, indices: list[int]) -> "Request":
        """Returns the part of a merged matmul that has these weights. Any between them must have no columns."""

        def chosen(operand: Operand) -> object:
            return tuple(operand.content[i] for i in indices) if operand.is_by_column else operand.content

        first, widths = indices[0], self.widths
        out = self.out[:, sum(widths[:first]) : sum(widths[: indices[-1] + 1])]
        terms = tuple(term for term in self.epilogue.map(chosen).terms if all(map(_dtypes, term.operands())))
        return replace(self, out=out, weights=tuple(self.weights[i] for i in indices), terms=terms)


def launchable(plan: Plan, request: Request, layout_of: Callable[[Tensor], Hashable]) -> Iterator[Request]:
    """Yields the parts of a request that each take one launch. They are not empty, and an operand has one dtype.

    Neighbours in a merged matmul share a launch if `layout_of` gives the same for their weights.
    """
    if request.out.numel() == 0:
        return
    if request.groups == 0:
        plan.call(Tensor.zero_, request.out)
        return

    def in_one_dtype(operand: Operand) -> object:
        if len(_dtypes(operand)) == 1:
            return operand.content
        return tuple(None if each is None else plan.copy(each, torch.float32) for each in operand.content)

    request = request.map_operands(in_one_dtype)
    if request.form != Form.MERGED:
        yield request
        return
    used = (i for i, width in enumerate(request.widths) if width)
    for _, group in itertools.groupby(used, lambda i: layout_of(request.weights[i].data.mT)):
        run = list(group)
        for first in range(0, len(run), MAX_MEMBERS):
            yield request.members(run[first : first + MAX_MEMBERS])


def promotes(dtype: torch.dtype, fast_accum: bool) -> bool:
    """Returns whether sums move to fp32 registers as they go. Only the FP8 tensor cores lose terms of a running sum."""
    return dtype.itemsize == 1 and dtype.is_floating_point and not fast_accum


def _dtypes(operand: Operand) -> set[torch.dtype]:
    tensors = operand.content if operand.is_by_column else (operand.content,)
    return {tensor.dtype for tensor in tensors if tensor is not None}
