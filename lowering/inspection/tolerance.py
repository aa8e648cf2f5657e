"""How far a rewrite's result may lie from stock's: as far as stock's own roundings could move it.

A fixed tolerance would be too loose for a plain matmul and too tight where a residual cancels the product. So stock
runs again with each rounding made a whole step off, and how far that moves each element is the measure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.lowering.inspection.stock import Disturb

_RANDOM_RUNS = 2
_OWN_SPREADS = 2
_ROW_SPREADS = 3  # A sum's error follows the size of its terms, which its row shows better than a result near 0.
_SHORT_ROW = 16


@dataclass(frozen=True)
class Distance:
    """Of one result from stock's, at the element that is farthest for its tolerance."""

    share: float  # of the tolerance
    detail: str


def allowances(run: Callable[[Disturb], Sequence[Tensor]], stock: Sequence[Tensor]) -> list[Tensor]:
    """For each element of stock's results, how far ours may be from it."""
    generators: dict[torch.device, torch.Generator] = {}  # The model's own random numbers must not change.

    def upwards(result: Tensor, error: float) -> Tensor:
        return result * (1 + error)

    def at_random(result: Tensor, error: float) -> Tensor:
        generator = generators.setdefault(result.device, torch.Generator(result.device).manual_seed(0))
        signs = torch.empty_like(result).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
        return result.addcmul(result, signs, value=error)

    spreads = [torch.zeros_like(result, dtype=torch.float32) for result in stock]
    for disturb in (upwards, *[at_random] * _RANDOM_RUNS):
        for spread, moved, result in zip(spreads, run(disturb), stock, strict=True):
            # An element that a rounding can turn into NaN, as in a row with every key masked, may be any number.
            step = (moved.float() - result.float()).abs().nan_to_num(torch.inf, torch.inf)
            torch.maximum(spread, step.masked_fill(~result.float().isfinite(), 0), out=spread)
    return [_allowance(result, spread) for result, spread in zip(stock, spreads, strict=True)]


def distance(ours: Tensor, stock: Tensor, allowed: Tensor) -> Distance:
    if (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return Distance(torch.inf, f"it is {ours.dtype} {list(ours.shape)}, not {stock.dtype} {list(stock.shape)}")
    if not ours.numel():
        return Distance(0, "")
    wide = torch.float32 if stock.is_floating_point() else torch.float64
    ours, stock = ours.to(wide), stock.to(wide)
    # Where stock gives NaN or overflows there is nothing to agree with. A NaN of ours alone is infinitely far.
    shares = ((ours - stock).abs() / allowed).nan_to_num(torch.inf, torch.inf)
    shares = shares.masked_fill((ours == stock) | ~stock.isfinite(), 0)
    at = tuple(int(index) for index in torch.unravel_index(shares.argmax(), shares.shape))
    return Distance(
        shares[at].item(),
        f"{int((shares > 1).sum())} of {shares.numel()} values are off; at {list(at)} it gave {ours[at].item():.6g}, "
        f"and stock {stock[at].item():.6g} ± {allowed[at].item():.2g}",
    )


def _allowance(stock: Tensor, spread: Tensor) -> Tensor:
    if stock.is_floating_point():
        limits = torch.finfo(stock.dtype)
        step = stock.float().abs().clamp(min=limits.smallest_normal) * limits.eps
    elif stock.dtype == torch.int8:  # a quantized value
        step = torch.ones_like(spread)
    else:
        return torch.zeros_like(spread)
    # Dimensions of one entry, and rows too short for a mean, count with the dimensions before them.
    first = spread.ndim - 1
    while first > 0 and spread.shape[first:].numel() < _SHORT_ROW:
        first -= 1
    typical = spread.mean(tuple(range(first, spread.ndim)), keepdim=True) if spread.ndim else spread
    return step + _OWN_SPREADS * spread + _ROW_SPREADS * typical
