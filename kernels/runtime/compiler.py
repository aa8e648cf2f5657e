"""Turns the description of a kernel into a function that launches it. Compiling needs no GPU.

A launch passes plain numbers, nested in tuples: addresses, sizes and strides. All of them are run-time
values, so whatever a kernel assumes about them must be a field of its description, and thus part of its key.
"""

import functools
import os
import platform
import threading
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import torch

from cutlass_ops.kernels.runtime import cache

_SYMBOL = "launch"
_DSL_LOCK = threading.RLock()  # The DSL traces through global state.
observer: ContextVar[Callable[..., None] | None] = ContextVar("observer", default=None)  # is told of each launch


class KernelSpec(Protocol):
    """A frozen dataclass whose repr says everything that the compiled code depends on."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def arch(self) -> str: ...

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """The DSL function that launches the kernel, given `(arguments, stream)`, and an example of `arguments`."""


def launch(spec: KernelSpec, device: int, arguments: tuple[Any, ...]) -> None:
    """Runs a kernel on the current stream of a device."""
    run(load(spec), device, arguments)


def run(function: Callable[..., None], device: int, arguments: tuple[Any, ...]) -> None:
    """Like `launch`, for a caller that keeps the loaded function."""
    if note := observer.get():
        note(function, device, arguments)
    if device == torch._C._cuda_getDevice():
        function(arguments, torch._C._cuda_getCurrentRawStream(device))
    else:
        with torch.cuda.device(device):
            function(arguments, torch._C._cuda_getCurrentRawStream(device))


@functools.cache
def load(spec: KernelSpec) -> Callable[..., None]:
    path = build(spec)
    with _DSL_LOCK:
        return _loaded_once(path)


@functools.cache
def _loaded_once(path: Path) -> Callable[..., None]:
    """Of two threads that load at once, one would hold a copy that is freed while a CUDA graph may still use it."""
    import cutlass.cute as cute

    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


def build(spec: KernelSpec) -> Path:
    """The kernel's object file, compiled unless the disk cache has it."""
    return cache.entry(spec.name, _identity(spec), functools.partial(_compile, spec))


def is_built(spec: KernelSpec) -> bool:
    def refuse(path: Path) -> None:
        raise LookupError

    try:
        cache.entry(spec.name, _identity(spec), refuse)
    except LookupError:
        return False
    return True


def _identity(spec: KernelSpec) -> str:
    return f"{spec!r}\n{_toolchain()}"


def _compile(spec: KernelSpec, path: Path) -> None:
    import cutlass.cute as cute

    with _DSL_LOCK:
        program, example = spec.program()
        options = f"--enable-tvm-ffi --gpu-arch {spec.arch}"
        compiled = cute.compile(program, _typed(example), cute.runtime.make_fake_stream(), options=options)
        compiled.export_to_c(str(path), function_name=_SYMBOL)


def _typed(example: Any) -> Any:
    import cutlass

    if isinstance(example, tuple):
        fields = [_typed(field) for field in example]
        return type(example)(*fields) if hasattr(example, "_fields") else tuple(fields)
    return cutlass.Float32(0) if isinstance(example, float) else cutlass.Int64(0)


def _toolchain() -> str:
    import cutlass
    import tvm_ffi

    switches = sorted((name, value) for name, value in os.environ.items() if name.startswith("CUTE_DSL_"))
    switches = [(name, value) for name, value in switches if not name.endswith(("_DIR", "_LIBS"))]
    return f"{cutlass.__version__} {cutlass.CUDA_VERSION} {tvm_ffi.__version__} {platform.machine()} {switches}"
