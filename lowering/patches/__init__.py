"""Every patch of PyTorch's internals, one a file. Each file's docstring says why it exists.

A patch that a compile uses has an `apply()`, and is reached only through the functions here. They import it only on the
versions that need it, and turn its failure into a warning, after which the compile goes on without it.
`scheduling` limits a patch to one graph. Those in `inspection` serve `explain` and `check`, and end with that call.
"""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cutlass_ops.utils.errors import first_line

# For each patch, the first version of torch that does not need it. None: every version so far does.
_OBSOLETE_FROM = {
    "aot_dtypes": "2.14",
    "dependent_launch": None,
    "peak_memory": None,
    "read_back": "2.14",
    "small_kernels": None,
    "unwrapping": "2.14",
}


def is_needed(name: str) -> bool:
    version = _OBSOLETE_FROM[name]
    return version is None or torch.__version__ < version


def apply(name: str) -> None:
    """Applies the patch, if this version of torch needs it."""
    _call(name, "apply")


def revert(name: str) -> None:
    """Undoes one `apply` of a patch that holds for the whole process."""
    _call(name, "revert")


@contextmanager
def applied(name: str) -> Iterator[None]:
    apply(name)
    try:
        yield
    finally:
        revert(name)


@contextmanager
def warning_if_broken(name: str) -> Iterator[None]:
    """Turns an error in the block into a warning. The code after the block must do as stock does."""
    try:
        yield
    except Exception as error:
        warnings.warn(
            f"cutlass_ops goes on without its {name} patch, which does not fit torch {torch.__version__} "
            f"({type(error).__name__}: {first_line(error)})",
            RuntimeWarning,
            stacklevel=1,
        )


def _call(name: str, function: str) -> None:
    if is_needed(name):
        with warning_if_broken(name):
            getattr(importlib.import_module(f"{__name__}.{name}"), function)()
