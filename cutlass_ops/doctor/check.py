"""A check is one call of an op on random inputs, with the result compared to that of the op's reference."""

import abc
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cutlass_ops.kernels.runtime import dispatch

_RUNS = 3  # A race seldom gives the same bits twice.
_SHORT_ROW = 32
# Of an element's magnitude plus its row's typical one, by the element's bytes. Each is about two roundings.
_TOLERANCES = {1: 2**-3, 2: 2**-6, 4: 2**-7}


class WrongResultError(Exception):
    pass


class Draw:
    """Random tensors on a device."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self._rng = torch.Generator(self.device).manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._rng, device=self.device).to(dtype)

    def integers(self, shape: Sequence[int], dtype: torch.dtype, low: int, high: int, step: float = 1) -> Tensor:
        """`step` times the numbers from `low` to `high`, both included."""
        numbers = torch.randint(low, high + 1, shape, generator=self._rng, dtype=torch.int16, device=self.device)
        return (numbers * step).to(dtype)

    def around(self, shape: Sequence[int], middle: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.integers(shape, dtype, 64, 192, middle / 128)

    def permutation(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.randperm(size, generator=self._rng, device=self.device).to(dtype)

    def given(self, values: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


@dataclass(frozen=True, kw_only=True)
class Check(abc.ABC):
    op: str
    name: str
    config: Any = None  # for the launcher, in place of its own choice
    is_optional: bool = False  # The family may lack this form, which Triton then takes.

    @abc.abstractmethod
    def call(self, draw: Draw) -> Callable[[], Any]:
        """The op's public function, bound to new inputs."""

    @contextmanager
    def with_config(self) -> Iterator[None]:
        if self.config is None:
            yield
            return
        real = dispatch.kernel_for

        def kernel_for(op: str, device: torch.device) -> Callable[..., None] | None:
            launch = real(op, device)
            return launch and functools.partial(launch, config=self.config)

        # The launch must not be recorded: a check of the same sizes would replay it, in place of its own config.
        with mock.patch.multiple(dispatch, kernel_for=kernel_for, runs_on_cute_alone=lambda op, device: False):
            yield

    def run(self, device: torch.device | str, family: str) -> None:
        """Raises WrongResultError, or whatever the kernel raises."""
        call = self.call(Draw(device))
        with self.with_config():
            # All stay alive, and the reference comes last: no output can find the right answer already in its memory.
            first, *others = [_results(call, family) for _ in range(_RUNS)]
        for actual, expected in zip(first, _results(call, "reference"), strict=True):
            compare(actual, expected)
        for other in others:
            if not all(torch.equal(x.float(), y.float()) for x, y in zip(first, other, strict=True)):
                raise WrongResultError("the same call gave two different results")


def _results(call: Callable[[], Any], family: str) -> list[Tensor]:
    with mock.patch.dict(os.environ, CUTLASS_OPS_KERNELS=family):
        torch.manual_seed(0)  # for dropout
        return tree_leaves(call())


def compare(actual: Tensor, expected: Tensor) -> None:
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
