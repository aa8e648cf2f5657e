"""Runs the launchers on CPU tensors as if on a card, and gives the launches that they would make."""

import contextlib
import ctypes
import struct
from typing import NamedTuple
from unittest import mock

import torch

from cutlass_ops.kernels.runtime import compiler, dispatch, plan, table
from cutlass_ops.kernels.runtime.target import named_target

H100 = named_target("sm90")


class Launch(NamedTuple):
    spec: object
    arguments: tuple  # as the kernel would read them, with addresses for tensors


def _kinds(arguments):
    return tuple(map(_kinds, arguments)) if isinstance(arguments, tuple) else isinstance(arguments, float)


def _read(example, words):
    if isinstance(example, tuple):
        return tuple.__new__(type(example), [_read(field, words) for field in example])
    word = ctypes.c_int64.from_address(next(words)).value
    return struct.unpack("d", struct.pack("q", word))[0] if isinstance(example, float) else word


@contextlib.contextmanager
def launches_on(target=H100):
    """Gives a list that fills with the card's CuTe launches. Each must have the arguments that its kernel reads."""
    launches, add = [], plan.Plan.launch

    def load(spec):
        example = spec.program()[1]
        return lambda address, stream: launches.append(Launch(spec, _read(example, iter(range(address, 2**63, 8)))))

    def checked(self, spec, arguments):
        assert _kinds(arguments) == _kinds(spec.program()[1]), spec.name
        add(self, spec, arguments)

    with (
        mock.patch.multiple(dispatch, target_of=lambda device: target),
        mock.patch.object(dispatch, "kernel_for", lambda op, device: table.cute_kernels(target.arch).module(op).launch),
        mock.patch.object(compiler, "load", load),
        mock.patch.object(plan.Plan, "launch", checked),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
    ):
        plan.forget()
        try:
            yield launches
        finally:
            plan.forget()
