"""The expected results in fp32, written apart from the ops' own code, and the error by which a result is judged."""

import itertools
import math

import torch
from torch import Tensor

from cutlass_ops.ops.attend.dropout import keep_mask

BLOCK = 128  # elements that share a blockwise scale, along each dimension
EPS = 1e-6  # of the RMS norm
_SCORES_A_SLICE = 2**26


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the largest relative error of any row. NaN counts as infinite."""
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {list(actual.shape)}, not {list(expected.shape)}")
    distances = (actual.float() - expected).norm(dim=-1)
    errors = (distances / expected.norm(dim=-1)).where(distances != 0, 0)  # Dropout may leave a row of zeros.
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def dequantize(x: Tensor, scale: Tensor | None) -> Tensor:
    """Multiplies a matrix by a scale for the whole, or by one for each row, column or block."""
    if scale is None:
        return x.float()
    for dim in range(scale.ndim):
        if scale.shape[dim] not in (1, x.shape[dim]):
            scale = scale.repeat_interleave(BLOCK, dim)
    return x.float() * scale


def matmul(a: Tensor, b: Tensor, scale_a: Tensor | None = None, scale_b: Tensor | None = None) -> Tensor:
    return dequantize(a, scale_a) @ dequantize(b, scale_b)


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, p: float = 0, seed: Tensor | None = None) -> Tensor:
    """Attends with an additive bias and, given a seed, dropout. It takes a few heads at a time, to bound the memory."""
    group, length = q.shape[1] // k.shape[1], k.shape[2]
    step = max(1, _SCORES_A_SLICE // (group * q.shape[2] * length))
    out = torch.empty_like(q, dtype=torch.float32)
    for b, head in itertools.product(range(len(q)), range(0, k.shape[1], step)):
        rows = slice(b, b + 1), slice(head * group, (head + step) * group)
        keys, values = (x[b, head : head + step].float().repeat_interleave(group, 0) for x in (k, v))
        logits = q[rows].float() @ keys.mT / math.sqrt(q.shape[3])
        weights = (logits if bias is None else logits + bias.expand(*q.shape[:3], length)[rows]).softmax(-1)
        if seed is not None:
            weights = weights * keep_mask(seed, weights.shape, p, (b, head * group)) / (1 - p)
        out[rows] = weights @ values
    return out
