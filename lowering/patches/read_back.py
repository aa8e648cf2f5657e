"""Closes a race in Inductor's own kernels that our rewrites can lead it into, as with a sum of experts before a norm.

A kernel may store a value in one reduction loop and load it in the next. Triton may give the two to different warps,
and before 2.14 torch puts no barrier between them (pytorch/pytorch#190519).
"""

from typing import Any
from unittest import mock

from torch._inductor.codegen.triton import TritonKernel

from cutlass_ops.lowering.patches import warning_if_broken
from cutlass_ops.lowering.patches.scheduling import while_writing_kernels


def apply() -> None:
    while_writing_kernels("read_back", _with_barriers)


def _with_barriers() -> Any:
    stock = TritonKernel.load

    def load(kernel: TritonKernel, name: str, *args: Any, **kwargs: Any) -> Any:
        with warning_if_broken("read_back"):
            if name in kernel.cse.invalidated_stores:
                kernel.body.writeline("tl.debug_barrier()")  # The body holds the earlier loops, and not yet this one.
        return stock(kernel, name, *args, **kwargs)

    return mock.patch.object(TritonKernel, "load", load)
