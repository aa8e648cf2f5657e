"""Turns the description of a kernel into a function that launches it. Compiling needs no GPU.

A launch passes plain numbers: addresses, sizes and strides. All of them are run-time
values, so whatever a kernel assumes about them must be a field of its description, and thus part of its key.
"""

import functools
import os
import platform
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from cutlass_ops.kernels.runtime import cache

_SYMBOL = "launch"
_DSL_LOCK = threading.RLock()  # The DSL traces through global state.


class KernelSpec(Protocol):
    """A frozen dataclass whose repr says everything that the compiled code depends on."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def arch(self) -> str: ...

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """Returns the DSL function of `(arguments, stream)` that launches the kernel, and an example of `arguments`."""


@functools.cache
def load(spec: KernelSpec) -> Callable[[int, int], None]:
    """Returns the function that launches a kernel, given the address of its arguments and a stream."""
    path = build(spec)
    with _DSL_LOCK:
        return _loaded_once(path)


@functools.cache
def _loaded_once(path: Path) -> Callable[..., None]:
    """Loads a file once. With two copies, one could be freed while a CUDA graph still uses it."""
    import cutlass.cute as cute

    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


def build(spec: KernelSpec) -> Path:
    """Returns the kernel's object file, compiled unless the disk cache has it."""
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
    import cutlass
    import cutlass.cute as cute

    from cutlass_ops.kernels.runtime.entry import Entry

    with _DSL_LOCK:
        entry, stream = Entry(*spec.program()), cute.runtime.make_fake_stream()
        options = f"--enable-tvm-ffi --gpu-arch {spec.arch}" + " --enable-assertions" * getattr(spec, "asserts", False)
        compiled = cute.compile(entry, cutlass.Int64(0), stream, options=options)
        compiled.export_to_c(str(path), function_name=_SYMBOL)


def _toolchain() -> str:
    import cutlass
    import tvm_ffi

    switches = sorted((name, value) for name, value in os.environ.items() if name.startswith("CUTE_DSL_"))
    switches = [(name, value) for name, value in switches if not name.endswith(("_DIR", "_LIBS"))]
    return f"{cutlass.__version__} {cutlass.CUDA_VERSION} {tvm_ffi.__version__} {platform.machine()} {switches}"
