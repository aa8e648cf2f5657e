"""Runs checks on the Triton kernels in Triton's interpreter, and compiles those kernels without a GPU."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from cutlass_ops.kernels.runtime import dispatch, plan, table
from cutlass_ops.kernels.runtime.target import named_target

SHARED_BYTES = {"sm80": 163 * 1024, "sm86": 99 * 1024, "sm89": 99 * 1024, "sm90": 227 * 1024, "sm120": 99 * 1024}


def interpreted(function, *args, **kwargs):
    """Triton decides on import whether it interprets, so the call is made in another process."""
    return _worker().submit(function, *args, **kwargs).result()


@functools.cache
def _worker():
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1", CUTLASS_OPS_KERNELS="triton", OMP_NUM_THREADS="1"):
        worker.submit(_speed_up).result()
    return worker


def _speed_up():
    """The interpreter patches `triton.language` again at each inner call, and checks every integer for overflow."""
    from triton.runtime import interpreter

    call = interpreter.InterpretedFunction.__call__
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: (
        self.rewrite()(*args, **kwargs) if "cutlass_ops" in self.fn.__module__ else call(self, *args, **kwargs)
    )
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def compiled_for(arch, function, **inputs):
    """The attention and row kernels that a call would launch on such a card, compiled and not run."""
    from cutlass_ops.kernels.portable import program

    kernels = []

    def build(kernel, device, programs, form, *arguments):
        kernels.append(program.build(kernel, arch, form, program.signature(arguments)))

    with (
        mock.patch.object(program, "run", build),
        mock.patch.object(dispatch, "target_of", lambda device: named_target(arch)),
        mock.patch.object(dispatch, "kernel_for", lambda op, device: table.PORTABLE.module(op).launch),
    ):
        plan.forget()
        function(**inputs)
        plan.forget()
    assert kernels
    return kernels
