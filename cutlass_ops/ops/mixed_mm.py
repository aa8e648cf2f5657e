"""`mixed_mm`: bf16 or fp16 activations by a weight of 4-bit or 8-bit integers."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import affine, finish
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, limits, packed_layout, shortcut
from cutlass_ops.ops.checks import (
    HALF,
    check_activation,
    check_are_tensors,
    check_bias,
    check_option_types,
    check_tensor,
    refuse_shape,
    refuse_type,
)
from cutlass_ops.ops.packed_weight import PackedWeight


def mixed_mm(a: Tensor, weight: PackedWeight, *, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """Returns `activation(a @ weight + bias)`, summed in fp32, as `[..., N]` in the dtype of `a`.

    Args:
        a: `[..., K]`, bf16 or fp16.
        weight: `[K, N]`, from `pack_weight`, `from_gptq` or `from_awq`.
        bias: `[N]` or `[1, N]`; bf16, fp16 or fp32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
    """
    check_are_tensors({"a": a}, {"bias": bias})
    if not isinstance(weight, PackedWeight):
        refuse_type("weight", weight, "a PackedWeight, such as pack_weight returns")
    check_option_types(activation)
    shape, data, permutation = a.shape, weight.data, weight.permutation
    if not shape or shape[-1] != weight.k:
        refuse_shape("a", a, f"[..., K] with K = {weight.k}, as in weight")
    if data.device != a.device:
        raise ValueError(f"weight is on {data.device}; it must be on {a.device}, with the first argument")
    rows = a if len(shape) == 2 else a.flatten(0, -2) if len(shape) > 2 else a.unsqueeze(0)
    if permutation is not None:
        rows = rows.index_select(1, permutation)
    out = OP(rows, data, weight.scales, weight.zeros, weight.bits, weight.signed, bias, activation)
    return out if len(shape) == 2 else out.view(*shape[:-1], out.shape[1])


def run_into(
    out: Tensor,
    a: Tensor,
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    signed: bool,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """Writes the result to `out`, which is `[M, N]` with rows contiguous. The arguments are already checked."""
    if bias is not None and bias.ndim == 2:
        bias = bias[0]
    kernel = dispatch.kernel_for("mixed_mm", out.device)
    if kernel is None:
        out.copy_(reference(a, data, scales, zeros, bits, signed, bias, activation))
    else:
        kernel(out, a, data, scales, zeros, bits, signed, bias, activation)


def reference(
    a: Tensor,
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    signed: bool,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """The op in plain PyTorch, in fp32. It is what runs on a CPU, and it does widen the weight in memory."""
    q = packed_layout.unpack(data, a.shape[1], scales.shape[1], bits, signed)
    with torch.autocast(a.device.type, enabled=False):
        product = a.float() @ packed_layout.dequantize(q, scales, zeros)
    return finish(torch, [affine(product, bias=bias)], activation).to(a.dtype)


def _checked_output(
    a: Tensor,
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    signed: bool,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Checks the arguments and returns the output, unwritten. This is also the op's fake."""
    device = a.device
    check_tensor("a", a, HALF, device)
    if a.ndim != 2:
        refuse_shape("a", a, "[M, K]")
    m, k = a.shape
    packed_layout.check_tensors(data, scales, zeros, k, bits, signed, device)
    n = scales.shape[1]
    limits.check_dimensions("a", a)
    limits.check_count("weight", n, "columns")
    if bias is not None:
        check_bias("bias", bias, n, device)
    check_activation(activation)
    return torch.empty(m, n, dtype=a.dtype, device=device)


def _run(
    a: Tensor,
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    signed: bool,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    out = _checked_output(a, data, scales, zeros, bits, signed, bias, activation)
    run_into(out, a, data, scales, zeros, bits, signed, bias, activation)
    return out


OP = library.define(
    "mixed_mm(Tensor a, Tensor data, Tensor scales, Tensor? zeros, int bits, bool signed, Tensor? bias=None,"
    " str? activation=None) -> Tensor",
    shortcut.replayed("mixed_mm", _run),
    _checked_output,
)
