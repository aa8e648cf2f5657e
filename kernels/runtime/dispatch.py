"""Which kernel runs an op on a device.

An entry of the table is a module that loads no compiler on import, with these functions:

- `launch(out, ...)` runs the kernel on torch tensors;
- `describe(target, **problem)` names the config that it would choose;
- `loses_to_stock(target, **problem)` gives the reason where PyTorch's own kernel is faster, else None;
- optionally, `repeater(out, ...)` returns a function that makes the same launch on other tensors of the same layout.
"""

import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from cutlass_ops import settings
from cutlass_ops.kernels.runtime.target import Target, target_of

log = logging.getLogger("cutlass_ops")

_HOPPER_OPS = (
    "scaled_mm", "mm", "dual_mm", "merged_mm", "mixed_mm", "grouped_mm", "grouped_mm_list", "quantize", "rms_norm",
    "decode_attention", "attention",
)  # fmt: skip
CUTE_KERNELS = {(op, "sm90"): f"cutlass_ops.kernels.sm90.{op}" for op in _HOPPER_OPS}


def why_no_kernel(op: str, target: Target | None) -> str | None:
    """Why the op cannot run on a kernel of ours there, or None if it can. A CPU is the target None."""
    family = settings.kernels()
    if family == "reference":
        return "CUTLASS_OPS_KERNELS is reference"
    if family == "triton":
        return f"{op} has no Triton kernel"
    if target is None:
        return "the tensors are not on an NVIDIA GPU"
    if (op, target.arch) not in CUTE_KERNELS:
        return f"{op} has no kernel for {target.name} ({target.arch})"
    if importlib.util.find_spec("cutlass") is None or importlib.util.find_spec("tvm_ffi") is None:
        return "nvidia-cutlass-dsl or apache-tvm-ffi is not installed"
    return None


def kernel_module(op: str, target: Target) -> ModuleType:
    return importlib.import_module(CUTE_KERNELS[op, target.arch])


def kernel_for(op: str, device: torch.device) -> Callable[..., None] | None:
    """The function that launches the op on this device, or None where the reference runs."""
    return _kernel_for(op, device, settings.kernels())


def repeater_for(op: str, device: torch.device) -> Callable[..., Any] | None:
    launch = kernel_for(op, device)
    return getattr(sys.modules[launch.__module__], "repeater", None) if launch else None


@functools.cache
def _kernel_for(op: str, device: torch.device, family: str) -> Callable[..., None] | None:
    target = target_of(device)
    reason = why_no_kernel(op, target)
    if reason is None and target is not None:
        return kernel_module(op, target).launch
    if family in ("cute", "triton"):
        raise RuntimeError(f"CUTLASS_OPS_KERNELS is {family}, but {reason}")
    if family == "auto" and target is not None:
        log.warning("cutlass_ops.%s runs its slow PyTorch reference: %s", op, reason)
    return None
