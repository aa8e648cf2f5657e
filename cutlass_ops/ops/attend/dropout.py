"""Which attention weights dropout keeps. The kernels draw the same numbers, whatever their tiles."""

from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 2**32 - 1
_LEVELS = 2**16  # A weight is decided by half a word.
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def draw_seed(device: torch.device) -> Tensor:
    """Draws a seed from the device's generator, so it follows `manual_seed` and changes at each replay of a graph."""
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Computes Philox4x32-10 on unsigned 32-bit words that are held in int64 tensors and broadcast."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(_ROUNDS):
        # A product may wrap into the sign, which leaves its 64 bits as they are.
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c2 = ((second >> 32) ^ c1 ^ k0) & _WORD, ((first >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = second & _WORD, first & _WORD
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def keep_mask(seed: Tensor, shape: Sequence[int], p: float, origin: tuple[int, int] = (0, 0)) -> Tensor:
    """Returns bool `[B, Hq, Q, S]`. For a slice of a larger call, `origin` is its first sequence and head.

    Key `j` of query `i` takes the counter `(j // 32 * 4 + j % 8 // 2, i, head, sequence)`, the word `j % 32 // 8` of
    its output, and of that the low half if `j` is even.
    """
    batch, heads, queries, keys = shape
    blocks = (keys + 31) // 32

    def count(size: int, inner_dims: int, start: int = 0) -> Tensor:
        return torch.arange(start, start + size, device=seed.device).view(size, *[1] * inner_dims)

    column = count(4 * blocks, 0).view(blocks, 4)
    counter = column, count(queries, 2), count(heads, 3, origin[1]), count(batch, 4, origin[0])
    seed = seed.reshape(())
    words = philox(counter, (seed & _WORD, (seed >> 32) & _WORD))
    threshold = round(p * _LEVELS)
    kept = [torch.stack([word % _LEVELS >= threshold, word >> 16 >= threshold], dim=-1) for word in words]
    return torch.stack(kept, dim=-3).flatten(-4)[..., :keys]


def dropout_factors(seed: Tensor, shape: Sequence[int], p: float, origin: tuple[int, int] = (0, 0)) -> Tensor:
    """Returns the fp32 factor that dropout multiplies each weight by."""
    return keep_mask(seed, shape, p, origin).float() * (0 if p == 1 else 1 / (1 - p))
