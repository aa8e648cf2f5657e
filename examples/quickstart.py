"""Compiles one decode step of a small FP8 model, shows what was routed where, and checks it against eager.

The model is plain PyTorch and knows nothing of cutlass_ops. Nothing is downloaded.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cutlass_ops
from cutlass_ops.bench import time_interleaved

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
WIDTH = HEADS * HEAD_SIZE
BATCH, CAPACITY, FILLED = 4, 4096, 1500
TOLERANCE = 2**-6  # a few roundings to bf16


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


class FP8Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        weight, scale = quantize_rows(torch.randn(outputs, inputs) * inputs**-0.5)
        self.weight, self.scale, self.one = nn.Buffer(weight), nn.Buffer(scale.T), nn.Buffer(torch.ones(()))
        self.bias = nn.Buffer(0.1 * torch.randn(outputs))

    def forward(self, x: Tensor) -> Tensor:
        quantized, scale = quantize_rows(x)
        product = torch._scaled_mm(quantized, self.weight.T, self.one, self.one, out_dtype=torch.float32)
        return (product * scale * self.scale + self.bias).to(x.dtype)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.feed_forward = FP8Linear(WIDTH, WIDTH), FP8Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        q = self.query(x).view(-1, HEADS, 1, HEAD_SIZE)
        keys, values = (cache.repeat_interleave(HEADS // KV_HEADS, dim=1) for cache in (keys, values))
        attended = F.scaled_dot_product_attention(q, keys, values, attn_mask=mask, scale=0.3)
        return F.silu(self.feed_forward(x)) + attended.flatten(1)


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
    if device == "cpu":
        print("No Hopper GPU: the ops run their PyTorch references on the CPU, and nothing is timed.")
        os.environ.setdefault("CUTLASS_OPS_ROUTE", "always")  # By default, only what gets faster is routed.

    torch.manual_seed(0)
    with torch.device(device):
        model = Block()
        x = torch.randn(BATCH, WIDTH, dtype=torch.bfloat16)
        keys, values = (torch.randn(BATCH, KV_HEADS, CAPACITY, HEAD_SIZE, dtype=torch.bfloat16) for _ in "kv")
        inputs = (x, keys, values, torch.arange(CAPACITY).view(1, 1, 1, -1) < FILLED)

    print("Compiling...\n", flush=True)
    ours = torch.compile(model, backend="cutlass_ops")
    with cutlass_ops.record() as report:
        result = ours(*inputs).float()
    print(report)

    eager = model(*inputs).float()
    error = ((result - eager).norm(dim=1) / eager.norm(dim=1)).max().item()
    if not error <= TOLERANCE:
        sys.exit(f"The result differs from eager by {error:.1%} in its worst row.")
    print(f"\nMatches eager: the worst row differs by {error:.1%}.")

    if device == "cuda":
        stock = torch.compile(model)
        times = time_interleaved({"stock": [lambda: stock(*inputs)], "ours": [lambda: ours(*inputs)]})
        print(f"torch.compile: {times['stock']:.1f} µs a step; with cutlass_ops: {times['ours']:.1f} µs.")


if __name__ == "__main__":
    main()
