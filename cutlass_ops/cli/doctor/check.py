"""A check is one call of an op on random inputs, with the result compared to that of the op's reference."""

import abc
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.tuning.accuracy import Draw, WrongResultError, compare

_RUNS = 3  # A race seldom gives the same bits twice.


@dataclass(frozen=True, kw_only=True)
class Check(abc.ABC):
    op: str
    name: str
    config: Any = None  # for the launcher, in place of its own choice
    is_optional: bool = False  # The family may lack this form, which Triton then takes.

    @abc.abstractmethod
    def call(self, draw: Draw) -> Callable[[], Any]:
        """Returns the op's public function, bound to new inputs."""

    @contextmanager
    def with_config(self) -> Iterator[None]:
        if self.config is None:
            yield
            return
        real = dispatch.kernel_for

        def kernel_for(op: str, device: torch.device) -> Callable[..., None] | None:
            launch = real(op, device)
            return launch and functools.partial(launch, config=self.config)

        with mock.patch.object(dispatch, "kernel_for", kernel_for):
            yield

    def run(self, device: torch.device | str, family: str) -> None:
        """Runs the check. Raises WrongResultError, or whatever the kernel raises."""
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
