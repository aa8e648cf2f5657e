"""A Llama in plain PyTorch, in the style of gpt-fast. It knows nothing of cutlass_ops or of transformers."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    """By default, those of Llama-3.2-1B."""

    layers: int = 16
    width: int = 2048
    mlp: int = 8192
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 64
    vocabulary: int = 128256
    slots: int = 2304


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turns each pair of adjacent columns of `[B, Q, H, D]`. `turns` has each token's and pair's cosine and sine."""
    x, y = heads.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = turns[:, None].unbind(-1)
    return torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(-2).to(heads.dtype)


class Layer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, sizes: Sizes, batch: int) -> None:
        super().__init__()
        self.head_size, self.counts = sizes.head_size, [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(sizes.width, eps=1e-5) for _ in range(2))
        self.qkv = nn.Linear(sizes.width, sum(self.counts) * sizes.head_size, bias=False)
        self.out = nn.Linear(sizes.heads * sizes.head_size, sizes.width, bias=False)
        self.gate, self.up = (nn.Linear(sizes.width, sizes.mlp, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.mlp, sizes.width, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(batch, sizes.kv_heads, sizes.slots, sizes.head_size))

    def forward(self, x: Tensor, positions: Tensor, turns: Tensor, mask: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).split([count * self.head_size for count in self.counts], -1)
        q, k, v = (part.unflatten(-1, (-1, self.head_size)) for part in parts)
        self.keys[:, :, positions] = rotate(k, turns).transpose(1, 2)
        self.values[:, :, positions] = v.transpose(1, 2)
        keys, values = (each.repeat_interleave(q.shape[2] // k.shape[2], 1) for each in (self.keys, self.values))
        attended = F.scaled_dot_product_attention(rotate(q, turns).transpose(1, 2), keys, values, mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    turns: Tensor

    def __init__(self, sizes: Sizes, batch: int = 1) -> None:
        super().__init__()
        self.slots = sizes.slots
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes, batch) for _ in range(sizes.layers))
        self.norm, self.head = nn.RMSNorm(sizes.width, eps=1e-5), nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        rates = 500_000 ** -(torch.arange(0, sizes.head_size, 2) / sizes.head_size)
        angles = torch.arange(sizes.slots)[:, None] * rates
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], -1))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Returns the logits after `[B, Q]` tokens, which go to these `[Q]` slots of the cache."""
        x, turns = self.embedding(tokens), self.turns[positions]
        mask = torch.arange(self.slots, device=tokens.device) <= positions[None, None, :, None]
        for layer in self.layers:
            x = layer(x, positions, turns, mask)
        return self.head(self.norm(x[:, -1]))
