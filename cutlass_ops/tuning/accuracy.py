"""Random inputs for a kernel, and the comparison of its result with the reference's."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SHORT_ROW = 32
# Of an element's magnitude plus its row's typical one, by the element's bytes. Each is about two roundings.
_TOLERANCES = {1: 2**-3, 2: 2**-6, 4: 2**-7}


class WrongResultError(Exception):
    """A kernel disagrees with its reference, or with its own earlier result."""


class Draw:
    """Makes seeded random tensors on a device."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self._rng = torch.Generator(self.device).manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._rng, device=self.device).to(dtype)

    def integers(self, shape: Sequence[int], dtype: torch.dtype, low: int, high: int, step: float = 1) -> Tensor:
        """Returns `step` times random integers from `low` to `high`, both included."""
        numbers = torch.randint(low, high + 1, shape, generator=self._rng, dtype=torch.int16, device=self.device)
        return (numbers * step).to(dtype)

    def around(self, shape: Sequence[int], middle: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.integers(shape, dtype, 64, 192, middle / 128)

    def permutation(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.randperm(size, generator=self._rng, device=self.device).to(dtype)

    def given(self, values: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


def compare(actual: Tensor, expected: Tensor) -> None:
    """Raises WrongResultError if any value is further from the reference than rounding explains."""
    tolerance = _TOLERANCES[expected.itemsize]
    actual, expected = actual.float(), expected.float()
    if expected.ndim == 0 or expected.shape[-1] < _SHORT_ROW:
        actual, expected = actual.flatten(), expected.flatten()
    finite = expected.nan_to_num(0, 0, 0)  # An empty row's log-sum-exp is -inf.
    allowed = tolerance * (finite.abs() + finite.square().mean(-1, keepdim=True).sqrt())
    is_wrong = ~((actual == expected) | ((actual - expected).abs() <= allowed))
    if count := int(is_wrong.sum()):
        where = tuple(int(i) for i in torch.unravel_index(is_wrong.flatten().byte().argmax(), is_wrong.shape))
        raise WrongResultError(
            f"{count} of {is_wrong.numel()} values differ from the reference; "
            f"at {list(where)} it has {expected[where]:.5g}, and the kernel gave {actual[where]:.5g}"
        )
