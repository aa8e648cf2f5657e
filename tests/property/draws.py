"""Seeded choices of options, sizes and layouts.

CUTLASS_OPS_PROPERTY_SEED decides them all, and CUTLASS_OPS_PROPERTY_CASES is about how many cases of the ops are run.
"""

import math
import os
import random

import torch

from tests.helpers import restride

SEED = int(os.environ.get("CUTLASS_OPS_PROPERTY_SEED") or 0)
CASES = int(os.environ.get("CUTLASS_OPS_PROPERTY_CASES") or 300)


def stream(*name):
    return random.Random(repr((SEED, *name)))


class Dealer:
    """Picks for one variant of an op. Each option has a shuffled deck, so no value recurs before all have come."""

    def __init__(self, op, index):
        self.op, self.index = op, index

    def __call__(self, name, *values):
        deal, place = divmod(self.index, len(values))
        return stream(self.op, name, deal).sample(values, len(values))[place]


def size(rng, low, high, multiple=1):
    """Small sizes are as likely as large ones, and a third lie at or beside the edge of a tile."""
    drawn = round(math.exp(rng.uniform(math.log(low + 4), math.log(high + 4)))) - 4
    if rng.random() < 1 / 3:
        tile = rng.choice((8, 32, 64, 128))
        drawn = round(rng.randint(low, high) / tile) * tile + rng.randint(-1, 1)
    return min(max(drawn // multiple, -(-low // multiple)), high // multiple) * multiple


def width(rng, low, high, aligned):
    """Rows of this many elements are whole runs of 16 bytes in every dtype, or in none."""
    drawn = size(rng, low, high, 16 if aligned else 1)
    return drawn if aligned or drawn % 4 else drawn + 1


def rarely_zero(rng, value):
    return 0 if rng.random() < 0.02 else value


def tidy(rng, tensor, innermost=None):
    """Part of a larger tensor, whose innermost runs are contiguous and aligned."""
    if tensor.ndim == 0:
        return tensor
    innermost = (tensor.ndim - 1 if innermost is None else innermost) % tensor.ndim
    outer = [dim for dim in range(tensor.ndim) if dim != innermost]
    run = 16 // tensor.itemsize
    strides, step = {innermost: 1}, (-(-tensor.shape[innermost] // run) + rng.choice((0, 0, 1, 3))) * run
    for dim in rng.sample(outer, len(outer)) if rng.random() < 0.3 else reversed(outer):
        strides[dim], step = step, step * (tensor.shape[dim] + rng.choice((0, 0, 1)))
    return restride(tensor, [max(strides[dim], 1) for dim in range(tensor.ndim)], run * rng.randint(0, 9))


def odd(rng, tensor):
    """Its dimensions in any order, with gaps, from an address that is not aligned."""
    strides, step = [0] * tensor.ndim, rng.choice((1, 1, 2, 3))
    for dim in rng.sample(range(tensor.ndim), tensor.ndim):
        strides[dim], step = step, step * max(tensor.shape[dim], 1) + rng.choice((0, 0, 1, 5))
    return restride(tensor, strides, rng.choice((1, 3, 5)))


def transposed(rng, tensor):
    return tidy(rng, tensor, -2)


def anyhow(rng, tensor, innermost=None):
    chance = rng.random()
    return tensor if chance < 0.3 else odd(rng, tensor) if chance < 0.55 else tidy(rng, tensor, innermost)


def anyhow_transposed(rng, tensor):
    return anyhow(rng, tensor, -2)


def broadcast(rng, tensor):
    """With stride 0 in one dimension whose stride was not 1."""
    dims = [dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1 and tensor.stride(dim) != 1]
    return tensor.narrow(rng.choice(dims), 0, 1).expand_as(tensor) if dims else tensor


def moved(tensor, device):
    """With its strides, its offset and all that lies around it."""
    memory = storage_of(tensor).to(device, non_blocking=True, copy=True).untyped_storage()
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def storage_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
