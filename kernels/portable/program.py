"""Launches a Triton kernel with a signature that its arguments' values cannot change.

Triton's own launch compiles a kernel again whenever an integer becomes 1, a multiple of 16 or 64-bit, and cannot be
told not to inside a tuple. Here a kernel depends on its tensors' dtypes and on its last argument, the `form`, alone.
Strides are 64-bit and other integers 32-bit. Nothing is assumed to be aligned unless the kernel says so.
"""

import functools
from collections.abc import Hashable
from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from cutlass_ops.kernels.common.attention.arguments import Strided
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import capability, gpu_target

_POINTERS = {
    torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64",
}  # fmt: skip
_NUMBERS = {int: "i32", float: "fp32"}
_LOADED: dict[Hashable, CompiledKernel] = {}


class Form(Hashable, Protocol):
    """A frozen dataclass of the kernel's constants."""

    @property
    def warps(self) -> int: ...

    @property
    def stages(self) -> int: ...


@functools.cache
def null(dtype: torch.dtype) -> Tensor:
    """Returns what stands for an absent tensor, with address 0."""
    return torch.empty(0, dtype=dtype, device="cpu")


def strided(tensor: Tensor | None, absent: torch.dtype = torch.float32) -> Strided:
    """Returns a view with stride 0 in dimensions of one entry."""
    if tensor is None:
        return Strided(null(absent))
    return Strided(tensor, *[(size > 1 and stride) or 0 for size, stride in zip(tensor.shape, tensor.stride())])  # noqa: B905


def launch(plan: Plan, kernel: Any, programs: int, form: Form, *arguments: Any) -> None:
    plan.call(run, kernel, plan.device, programs, form, *arguments)


def run(kernel: Any, device: torch.device, programs: int, form: Form, *arguments: Any) -> None:
    """Launches or interprets a kernel. Tensors of one-byte elements arrive as uint8."""
    if not isinstance(kernel, triton.JITFunction):
        _interpret(kernel, programs, form, arguments)
        return
    _on_device(kernel, device.index, form, signature(arguments))[programs, 1, 1](*arguments, form)


def signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(_type_of, arguments))


def build(kernel: Any, arch: str, form: Form, types: tuple[Any, ...]) -> CompiledKernel:
    """Compiles a kernel, which needs no GPU."""
    constants = type(form)(**{name: tl.constexpr(value) for name, value in vars(form).items()})
    source = ASTSource(kernel, dict(zip(kernel.arg_names, (*types, "constexpr"), strict=True)), {"form": constants})
    options = {"num_warps": form.warps, "num_stages": form.stages}
    if getattr(form, "is_dependent", False):  # The kernel starts early, and itself waits for the one before.
        options["launch_pdl"] = True
    return triton.compile(source, GPUTarget("cuda", capability(arch), 32), options)


def _on_device(kernel: Any, index: int, form: Form, types: tuple[Any, ...]) -> CompiledKernel:
    """Returns the kernel loaded on a device. Threads that build it at once all get the same copy."""
    key = kernel, index, form, types
    if (loaded := _LOADED.get(key)) is None:
        loaded = _LOADED.setdefault(key, build(kernel, gpu_target(index).arch, form, types))
    return loaded


def _type_of(argument: Any) -> Any:
    if number := _NUMBERS.get(type(argument)):
        return number
    if isinstance(argument, Strided):
        return _strided_type(argument.address.dtype)
    if isinstance(argument, tuple):
        return type(argument)(*map(_type_of, argument))
    return _pointer_type(argument.dtype)


@functools.cache
def _strided_type(dtype: torch.dtype) -> Strided:
    return Strided(_pointer_type(dtype), *["i64"] * 4)


def _pointer_type(dtype: torch.dtype) -> str:
    return "*u8" if dtype.itemsize == 1 else _POINTERS[dtype]


def _interpret(kernel: Any, programs: int, form: Form, arguments: tuple[Any, ...]) -> None:
    import numpy

    def plain(tensor: Tensor) -> Tensor:
        return tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()

    with numpy.errstate(all="ignore"):
        kernel[(programs,)](*tree_map_only(Tensor, plain, arguments), form)
