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


def tolerances(run: Callable[[Disturb], Sequence[Tensor]], stock: Sequence[Tensor]) -> list[Tensor]:
    """Returns, for each element of stock's results, how far ours may be from it."""
    return [_tolerance(result, spread) for result, spread in zip(stock, _spreads(run, stock, (1,)), strict=True)]


def spreads_of_a_graph(run: Callable[[Disturb], Sequence[Tensor]], stock: Sequence[Tensor]) -> list[Tensor]:
    """Returns how far roundings move each element. A graph may hold steps, so they are pushed both up and down."""
    return _spreads(run, stock, (1, -1))


def _spreads(
    run: Callable[[Disturb], Sequence[Tensor]], stock: Sequence[Tensor], directions: Sequence[int]
) -> list[Tensor]:
    generators: dict[torch.device, torch.Generator] = {}  # The model's own random numbers must not change.

    def pushed(direction: int) -> Disturb:
        return lambda result, error: result * (1 + direction * error)

    def at_random(result: Tensor, error: float) -> Tensor:
        generator = generators.setdefault(result.device, torch.Generator(result.device).manual_seed(0))
        signs = torch.empty_like(result).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
        return result.addcmul(result, signs, value=error)

    spreads = [torch.zeros_like(result, dtype=torch.float32) for result in stock]
    for disturb in (*map(pushed, directions), *[at_random] * _RANDOM_RUNS):
        for spread, moved, result in zip(spreads, run(disturb), stock, strict=True):
            # An element that a rounding can turn into NaN, as in a row with every key masked, may be any number.
            step = (moved.float() - result.float()).abs().nan_to_num(torch.inf, torch.inf)
            torch.maximum(spread, step.masked_fill(~result.float().isfinite(), 0), out=spread)
    return spreads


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


def row_distance(ours: Tensor, stock: Tensor, spread: Tensor) -> Distance:
    """Compares the norms of rows' errors. Far from its cause, one rounding may move a single element by any amount."""
    if not ours.numel():
        return Distance(0, "")
    limits, is_promised = torch.finfo(stock.dtype), stock.isfinite()
    steps = stock.float().abs().clamp(min=limits.smallest_normal) * limits.eps
    error, size, allowed = (
        x.double().where(is_promised, 0).reshape(-1, stock.shape[_row_start(stock) :].numel()).norm(dim=1)
        for x in (ours.float() - stock.float(), stock, steps + _ROW_SPREADS * spread)
    )
    shares = (error / allowed).nan_to_num(torch.inf, torch.inf).masked_fill(error == 0, 0)
    row = int(shares.argmax())
    return Distance(
        shares[row].item(),
        f"{int((shares > 1).sum())} of the {len(shares)} rows of a result {list(stock.shape)} are off; row {row} has "
        f"the norm {size[row].item():.3g} and is off by {error[row].item():.3g}, not {allowed[row].item():.2g} at most",
    )


def _row_start(tensor: Tensor) -> int:
    """Returns a row's first dimension. Rows too short for a mean count with the dimensions before them."""
    first = max(tensor.ndim - 1, 0)
    while first > 0 and tensor.shape[first:].numel() < _SHORT_ROW:
        first -= 1
    return first


def _tolerance(stock: Tensor, spread: Tensor) -> Tensor:
    if stock.is_floating_point():
        limits = torch.finfo(stock.dtype)
        step = stock.float().abs().clamp(min=limits.smallest_normal) * limits.eps
    elif stock.dtype == torch.int8:  # a quantized value
        step = torch.ones_like(spread)
    else:
        return torch.zeros_like(spread)
    typical = spread.mean(tuple(range(_row_start(spread), spread.ndim)), keepdim=True) if spread.ndim else spread
    return step + _OWN_SPREADS * spread + _ROW_SPREADS * typical
