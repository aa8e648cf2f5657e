"""How an optional rival enters a contest, and which ones there are."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

MAX_AUTOTUNE, FLASHINFER, DEEPGEMM, QUACK = "max_autotune", "flashinfer", "deepgemm", "quack"
NOT_INSTALLED = "it is not installed"


@dataclass(frozen=True)
class Library:
    module: str
    distribution: str


LIBRARIES = {
    FLASHINFER: Library("flashinfer", "flashinfer-python"),
    DEEPGEMM: Library("deep_gemm", "deep_gemm"),
    QUACK: Library("quack", "quack-kernels"),
}

Calls = Sequence[functools.partial[Any]]


@dataclass(frozen=True)
class Entry:
    calls: Calls  # one for each of ours
    comparable: Callable[[Any], Tensor] = lambda result: result  # gives a result the form of ours, untimed


# Turns our calls into a rival's. Whatever it does itself, such as a change of layout, is not timed.
Adapter = Callable[[Calls], Entry]


def is_installed(name: str) -> bool:
    return name not in LIBRARIES or importlib.util.find_spec(LIBRARIES[name].module) is not None
