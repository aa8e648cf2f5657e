"""A mixture-of-experts layer in two calls of `grouped_mm`: in bf16, with gradients, and in FP8.

Each result is checked against a plain loop over the experts. Nothing is downloaded.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import time_interleaved

TOKENS, TOP = 128, 8
BF16_TOLERANCE = 2**-6  # a few roundings to bf16
FP8_TOLERANCE = 2**-3  # four quantizations to 4 bits of precision


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the (token, choice) pairs by expert, and where each expert's rows end in it."""
    by_expert, order = choices.flatten().sort()
    return order, torch.searchsorted(by_expert, torch.arange(experts, device=order.device), right=True, out_int32=True)


def sum_by_token(rows: Tensor, order: Tensor) -> Tensor:
    return rows[order.argsort()].unflatten(0, (-1, TOP)).sum(1)


def moe(x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """`gate_up` is `[experts, 2 * inner, width]` and `down` is `[experts, width, inner]`, as transformers has them."""
    order, offs = sort_by_expert(choices, len(down))
    hidden = cutlass_ops.grouped_mm(x, gate_up.mT, offs, gather=order // TOP, activation="silu", gated=True)
    return sum_by_token(cutlass_ops.grouped_mm(hidden, down.mT, offs, row_weight=weights.flatten()[order]), order)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1).float().clamp(min=1e-12) / 448
    return (x / scale.unsqueeze(-1)).to(torch.float8_e4m3fn), scale


def fp8_matmul(x: Tensor, weight: tuple[Tensor, Tensor], offs: Tensor, **fused: object) -> Tensor:
    rows, scale = quantize_rows(x)
    return cutlass_ops.grouped_mm(rows, weight[0].mT, offs, scale_a=scale, scale_b=weight[1], **fused)


def fp8_moe(
    x: Tensor, gate_up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor], choices: Tensor, weights: Tensor
) -> Tensor:
    """The weights come from `quantize_rows`. A token is quantized once: its scale is gathered with it."""
    order, offs = sort_by_expert(choices, len(down[0]))
    hidden = fp8_matmul(x, gate_up, offs, gather=order // TOP, activation="silu", gated=True)
    return sum_by_token(fp8_matmul(hidden, down, offs, row_weight=weights.flatten()[order]), order)


def stock_moe(x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    order, offs = sort_by_expert(choices, len(down))
    gate, up = F.grouped_mm(x[order // TOP], gate_up.mT, offs=offs).chunk(2, dim=1)
    return sum_by_token(F.grouped_mm(F.silu(gate) * up, down.mT, offs=offs) * weights.flatten()[order, None], order)


def looped_moe(x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """One expert at a time, in fp32."""
    x = x.float()
    out = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, choice = torch.where(choices == expert)
        gate, up = F.linear(x[token], first.float()).chunk(2, dim=1)
        out = out.index_add(0, token, F.linear(F.silu(gate) * up, second.float()) * weights[token, choice, None])
    return out


def check(what: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    """The worst token or expert is judged."""
    result, expected = result.float().flatten(1), expected.float().flatten(1)
    error = ((result - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max().item()
    if not error <= tolerance:
        sys.exit(f"{what} differs from the loop by {error:.1%}.")
    print(f"{what} matches the loop to {error:.1%}.")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
    experts, width, inner = 128, 2048, 768  # a layer of Qwen3-30B-A3B
    if device == "cpu":
        print("No Hopper GPU: a smaller layer runs on the PyTorch reference, and nothing is timed.")
        experts, width, inner = 32, 256, 96

    torch.manual_seed(0)
    with torch.device(device):
        x = torch.randn(TOKENS, width, dtype=torch.bfloat16)
        gate_up = torch.randn(experts, 2 * inner, width, dtype=torch.bfloat16) * width**-0.5
        down = torch.randn(experts, width, inner, dtype=torch.bfloat16) * inner**-0.5
        weights, choices = torch.randn(TOKENS, experts).softmax(1).bfloat16().topk(TOP)
    learned = {"x": x, "gate_up": gate_up, "down": down, "the routing weights": weights}
    leaves = [tensor.requires_grad_() for tensor in learned.values()]
    inputs = (x, gate_up, down, choices, weights)

    result, expected = moe(*inputs), looped_moe(*inputs)
    check("bf16", result, expected, BF16_TOLERANCE)
    upstream = torch.randn_like(result)
    found, wanted = (torch.autograd.grad(out, leaves, upstream.to(out.dtype)) for out in (result, expected))
    for name, *gradients in zip(learned, found, wanted, strict=True):
        check(f"The gradient of {name}", *gradients, BF16_TOLERANCE)

    with torch.no_grad():
        quantized = (x, quantize_rows(gate_up), quantize_rows(down), choices, weights)
        check("FP8", fp8_moe(*quantized), expected, FP8_TOLERANCE)
        if device == "cuda":
            layers = {"stock bf16": (stock_moe, inputs), "bf16": (moe, inputs), "FP8": (fp8_moe, quantized)}
            times = time_interleaved({name: [partial(layer, *args)] for name, (layer, args) in layers.items()})
            print("One layer, not compiled: " + "; ".join(f"{name} {us:.0f} µs" for name, us in times.items()))


if __name__ == "__main__":
    main()
