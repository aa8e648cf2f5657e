"""Lets Inductor's kernels start while the one before is running, as ours do, so that the kernel after can start too.

Inductor's own `triton.enable_pdl` waits only before reading what the last kernel wrote. That is a race beside our
kernels, of which several may be in flight. Here a kernel waits before it touches any memory.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._inductor import config
from torch._inductor.codegen.triton import TritonScheduling

from cutlass_ops.lowering.patches import warning_if_broken
from cutlass_ops.lowering.patches.scheduling import while_writing_kernels

_KERNEL = re.compile(
    r"^(@triton_heuristics\.(?:pointwise|reduction|persistent_reduction)\(.*?\n +triton_meta=\{)"
    r"((?:(?!\ndef ).)*\ndef [^\n]*\):\n)",
    re.DOTALL | re.MULTILINE,
)
_PROLOGUE = "    tl.extra.cuda.gdc_launch_dependents()\n    tl.extra.cuda.gdc_wait()\n"


def apply() -> None:
    while_writing_kernels("dependent_launch", _with_prologues)


@contextmanager
def _with_prologues() -> Iterator[None]:
    stock = TritonScheduling.define_kernel

    def define_kernel(scheduling: TritonScheduling, source: str, *args: Any, **kwargs: Any) -> Any:
        with warning_if_broken("dependent_launch"):
            source = _KERNEL.sub(_launched_early, source, count=1)
        return stock(scheduling, source, *args, **kwargs)

    with (
        config.patch({"triton.enable_pdl": False}),
        mock.patch.object(TritonScheduling, "define_kernel", define_kernel),
    ):
        yield


def _launched_early(kernel: re.Match[str]) -> str:
    """The option and the wait are one edit, so that no kernel gets the first without the second."""
    rest = re.sub(r"'launch_pdl': False,? ?", "", kernel[2])
    return f"{kernel[1]}'launch_pdl': True, {rest}{_PROLOGUE}"
