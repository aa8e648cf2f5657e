"""Compiles the kernels for a named architecture, and launches them or has them interpreted.

Every argument is an int64, so Triton's own launcher, which inspects them all at each call, is not needed.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cutlass_ops.kernels.portable.gemm.memory import INTERPRETED
from cutlass_ops.kernels.portable.gemm.spec import Config, Spec

_TABLE_CONFIG = Config(0, 0, warps=1, stages=1)
_LOADED: dict[Hashable, Any] = {}


def build(kernel: Any, args: tuple[Any, ...], spec: Spec | None, capability: int) -> Any:
    """Returns the compiled kernel, which Triton keeps on disk. It needs no GPU, and only the shape of `args` counts."""
    config = _TABLE_CONFIG if spec is None else spec.config
    source = ASTSource(kernel, {"args": _tree_map(lambda _: "i64", args), "spec": "constexpr"}, {"spec": spec})
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def run(kernel: Any, grid: tuple[int, int], args: tuple[Any, ...], spec: Spec | None, device: torch.device) -> None:
    if INTERPRETED:
        _interpret(kernel, grid, args, spec, device)
    else:
        key = spec, device.index
        if (loaded := _LOADED.get(key)) is None:
            major, minor = torch.cuda.get_device_capability(device)
            loaded = _LOADED.setdefault(key, build(kernel, args, spec, 10 * major + minor))
        loaded[(*grid, 1)](args, spec, stream=torch._C._cuda_getCurrentRawStream(device.index))


def _interpret(kernel: Any, grid: tuple[int, int], args: tuple[Any, ...], spec: Spec | None, device: Any) -> None:
    import numpy
    from triton.runtime.interpreter import TensorHandle

    if device.type != "cpu":
        raise RuntimeError(f"TRITON_INTERPRET is 1, but the tensors are on {device}; they must be on the CPU")
    scalars = _tree_map(lambda x: tl.tensor(TensorHandle(numpy.array([x], numpy.int64), tl.int64), tl.int64), args)
    with numpy.errstate(all="ignore"):
        kernel[grid](scalars, spec)


def _tree_map(function: Any, tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    fields = map(functools.partial(_tree_map, function), tree)
    return type(tree)(*fields) if hasattr(tree, "_fields") else tuple(fields)
