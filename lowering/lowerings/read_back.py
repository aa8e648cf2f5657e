"""Closes a race in Inductor's own kernels that our rewrites can lead it into, as with a sum of experts before a norm.

A kernel may store a value in one reduction loop and load it in the next. Triton may give the two to different warps,
and torch 2.11 puts no barrier between them (pytorch/pytorch#190519).
"""

from typing import Any
from unittest import mock

from torch._inductor.codegen.triton import TritonKernel

from cutlass_ops.lowering.lowerings.scheduling import while_writing_kernels


def wait_before_reading_back() -> None:
    while_writing_kernels(__name__, _with_barriers)


def _with_barriers() -> Any:
    theirs = TritonKernel.load

    def load(kernel: TritonKernel, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in kernel.cse.invalidated_stores:
            kernel.body.writeline("tl.debug_barrier()")  # The body has the loops before this one, and not yet this.
        return theirs(kernel, name, *args, **kwargs)

    return mock.patch.object(TritonKernel, "load", load)
