"""What the matmul ops share: each says its call as requests, for a kernel or for the reference here."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.activation import Activation
from cutlass_ops.kernels.gemm.epilogue.bias import Bias
from cutlass_ops.kernels.gemm.epilogue.scale import ColumnScale, RowScale
from cutlass_ops.kernels.gemm.epilogue.term import Operand, Staging, Term
from cutlass_ops.kernels.gemm.formats import blockwise
from cutlass_ops.kernels.gemm.formats.packed import ENCODINGS
from cutlass_ops.kernels.gemm.request import Form, Request, Weight
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.operator import Call, Launch

# The namespace that the epilogue's terms take, in plain PyTorch.
TORCH_MATH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("clamp", "erf", "exp", "reciprocal", "relu", "sigmoid", "tanh")},
    to_float32=Tensor.float,
    to_int64=Tensor.long,
)


class MatmulCall(Call):
    """A subclass defines `requests(*outs)`, which says the call as matmuls and may only take views of the tensors."""

    requests: ClassVar[Callable[..., Iterable[Request]]]

    def launch(self, kernel: Launch, plan: Plan, *outs: Tensor) -> None:
        for request in self.requests(*outs):
            kernel(plan, request)

    def reference(self, *outs: Tensor) -> None:
        for request in self.requests(*outs):
            with torch.autocast(request.out.device.type, enabled=False):
                result = _compute(request)
            if request.out.itemsize == 1:  # A cast to FP8 saturates.
                result = result.clamp(torch.finfo(request.out.dtype).min, torch.finfo(request.out.dtype).max)
            request.out.copy_(result)


def scaled(
    out: Tensor,
    a: Tensor,
    bs: Iterable[Tensor],
    scale_a: Tensor | None,
    scales_b: Iterable[Tensor | None],
    terms: Iterable[Term | None],
    *,
    before: Term | None = None,
    is_blockwise: bool = False,
    **fields: Any,
) -> Request:
    """Returns a request whose scales, if it has any, are its format or come before `terms`. None is no term."""
    if is_blockwise:
        fields |= {"format": blockwise.Blockwise(), "a_scales": scale_a}
        weights = tuple(map(Weight, bs, scales_b))
    else:
        weights = tuple(map(Weight, bs))
        if scale_a is not None:
            terms = RowScale(scale_a), ColumnScale(tuple(scales_b)), *terms
    return Request(out, a, weights, tuple(filter(None, (before, *terms))), **fields)


def bias_term(*biases: Tensor | None) -> Bias | None:
    """Takes a bias or None for each weight."""
    return Bias(biases) if any(bias is not None for bias in biases) else None


def activation_term(name: str | None) -> Activation | None:
    return None if name is None else Activation(name)


def group_bounds(offs: Tensor, extent: int) -> Tensor:
    """Returns `[G + 1]`: group `g` runs from entry `g` to entry `g + 1`, however bad the offsets are."""
    return F.pad(offs, (1, 0)).cummax(0).values.clamp(max=extent)


def _compute(request: Request) -> Tensor:
    """Returns the output in fp32."""
    if request.form == Form.MERGED:
        return torch.cat([_one_group(request.members([i])) for i in range(len(request.weights))], 1)
    if (offsets := request.offsets) is None:
        return _one_group(request)
    out = torch.zeros(request.out.shape, device=request.out.device, dtype=torch.float32)
    if request.form == Form.RAGGED_K:
        for group, (span, inside) in enumerate(_spans(offsets, request.a.shape[1])):
            a, b = request.a[:, span].float().where(inside.T, 0), request.weights[0].data[span].float().where(inside, 0)
            out[group] = _one_group(request, _of_group(group), a, (Weight(b),)).where(inside.any(), 0)
        return out
    request = _gathered(request)
    for group, (span, inside) in enumerate(_spans(offsets, len(out))):
        if len(inside):
            weights = tuple(Weight._make(x if x is None else x[group] for x in weight) for weight in request.weights)
            result = _one_group(request, _of_group(group, span), request.a[span], weights)
            out[span] = result.where(inside, out[span])
    return out


def _one_group(
    request: Request,
    select: Callable[[Tensor, bool], Tensor] = lambda tensor, has_rows: tensor,
    a: Tensor | None = None,
    weights: tuple[Weight, ...] = (),
) -> Tensor:
    """Returns one matmul, or a batch of them. `select` takes the group's share of a tensor."""
    a, a_scales = request.a if a is None else a, None if request.a_scales is None else select(request.a_scales, True)
    products = [_product(request, a, a_scales, weight) for weight in weights or request.weights]
    if (gate := request.epilogue.gate) and len(products) == 1:
        products = [products[0][..., share] for share in gate.columns(products[0].shape[-1])]

    def load(operand: Operand, side: int) -> Any:
        tensor = operand.content[side] if operand.is_by_column else operand.content
        if tensor is None:
            return 0
        return tensor.reshape(()) if tensor.numel() == 1 else select(tensor, not operand.is_by_column)

    return request.with_sides_apart().epilogue.apply(TORCH_MATH, products, load)


def _product(request: Request, a: Tensor, a_scales: Tensor | None, weight: Weight) -> Tensor:
    b, scales, zeros = weight
    if a_scales is not None and scales is not None:
        return blockwise.product(a, b, a_scales, scales)
    if packed := request.packed:  # Unlike the kernels, this does widen the weight in memory.
        data = b.mT.unflatten(1, (len(b) // packed.block_words, packed.block_words)) if packed.bits == 4 else b.mT
        q = packed_layout.unpack(data, a.shape[1], request.width_of(weight), packed.bits, packed.signed)
        scales = scales if packed.group and scales is not None else a.new_ones(1, q.shape[1])
        return a.float() @ packed_layout.dequantize(q, scales, zeros, ENCODINGS[packed.encoding])
    if a.dtype == torch.int8:
        return (a.double() @ b.double()).long()  # Exact, and CUDA has no integer matmul for every shape.
    return a.float() @ b.float()


def _gathered(request: Request) -> Request:
    if (gather := request.gather) is None:
        return request

    def rows(operand: Operand) -> object:
        follows_a = operand.staging is Staging.A_ROW
        return gather.apply(operand.content.expand(len(request.a), 1)) if follows_a else operand.content

    a_scales = None if request.a_scales is None else gather.apply(request.a_scales)
    return replace(request.map_operands(rows), a=gather.apply(request.a.float()), a_scales=a_scales)


def _of_group(group: int, span: slice = slice(None)) -> Callable[[Tensor, bool], Tensor]:
    def select(tensor: Tensor, has_rows: bool) -> Tensor:
        tensor = tensor[group] if tensor.ndim == 3 else tensor
        return tensor[span] if has_rows else tensor

    return select


def _spans(offs: Tensor, extent: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields for each group a span that covers it, and a column that tells which positions of the span are its own."""
    bounds = group_bounds(offs, extent)
    position = torch.arange(extent, device=offs.device).unsqueeze(1)
    # While a graph is captured the offsets cannot be read, so every group spans everything.
    known = None if offs.is_cuda and torch.cuda.is_current_stream_capturing() else bounds.tolist()
    for group in range(len(offs)):
        span = slice(None) if known is None else slice(known[group], known[group + 1])
        yield span, (position[span] >= bounds[group]) & (position[span] < bounds[group + 1])
