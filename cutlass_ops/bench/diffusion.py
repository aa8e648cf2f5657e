"""Transformer blocks of a diffusion model in plain PyTorch, shaped as Flux's single-stream ones, and a step on them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutlass_ops.bench.plain_decoder import rotate
from cutlass_ops.bench.workloads import FLOAT32, Setup, Step

FLUX = {"blocks": 2, "heads": 24, "head_size": 128}


class Block(nn.Module):
    """Attention and the MLP run side by side, on tokens that a condition shifts and scales."""

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads, width = heads, heads * head_size
        self.modulation = nn.Linear(width, 3 * width)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.q_norm, self.k_norm = (nn.RMSNorm(head_size, eps=1e-6) for _ in range(2))
        self.up, self.out = nn.Linear(width, 4 * width), nn.Linear(5 * width, width)

    def forward(self, x: Tensor, condition: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(F.silu(condition))[:, None].chunk(3, -1)
        normed = F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift
        q, k, v = (each(normed).unflatten(-1, (self.heads, -1)) for each in (self.q, self.k, self.v))
        q, k = rotate(self.q_norm(q), turns), rotate(self.k_norm(k), turns)
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        inner = F.gelu(self.up(normed), approximate="tanh")
        return x + gate * self.out(torch.cat([attended.transpose(1, 2).flatten(2), inner], -1))


class Blocks(nn.ModuleList):
    def forward(self, x: Tensor, condition: Tensor, turns: Tensor) -> Tensor:
        for block in self:
            x = block(x, condition, turns)
        return x


class Denoiser(Step):
    """A step takes all the tokens of an image through the blocks."""

    def __init__(self, setup: Setup, variant: str) -> None:
        super().__init__(setup, variant)
        head_size, dtype = setup.config["head_size"], torch.float32 if variant == FLOAT32 else torch.bfloat16
        width = setup.config["heads"] * head_size
        torch.manual_seed(1)
        with torch.device(setup.device):
            x, condition = torch.randn(setup.batch, setup.capacity, width), 4 * torch.randn(setup.batch, width)
            angles = 2 * torch.pi * torch.rand(setup.capacity, head_size // 2)
        turns = torch.stack([angles.cos(), angles.sin()], -1)
        self._inputs = x.bfloat16().to(dtype), condition.bfloat16().to(dtype), turns

    def outputs(self, length: int) -> Tensor:
        """Returns what the blocks add to each token. The token itself would hide an error."""
        return (self._step().float() - self._inputs[0]).flatten(0, 1).cpu()

    def _step(self) -> Tensor:
        return self._forward(*self._inputs)

    def _rewind(self, length: int, steps: int) -> None:
        """No step leaves a state."""

    def _make_model(self) -> Any:
        config = self._setup.config
        torch.manual_seed(0)
        with torch.device(self._setup.device):
            model = Blocks(Block(config["heads"], config["head_size"]) for _ in range(config["blocks"]))
        model.bfloat16().requires_grad_(False)
        if self._variant == FLOAT32:
            model.float()
        elif self._setup.weights == "fp8":
            self._to_fp8(model)
        return model
