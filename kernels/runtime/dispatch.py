"""Picks the kernel for an op on a device: the best in the table that the settings and the machine allow."""

import functools
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import machine, plan, table, verified
from cutlass_ops.kernels.runtime.table import OPS, Kernels
from cutlass_ops.kernels.runtime.target import INTERPRETER, Target, target_of
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError

log = logging.getLogger("cutlass_ops")


class Choice(NamedTuple):
    kernels: Kernels | None  # None for the reference
    reason: str | None = None  # why there are none, or why better ones were passed over
    is_unverified: bool = False  # Verifying the card would give the op a better kernel.


def choose(op: str, target: Target | None, family: str | None = None) -> Choice:
    """Picks an op's kernels. The target of a CPU is None, and the family defaults to CUTLASS_OPS_KERNELS."""
    family = family or settings.kernels()
    if family == "reference":
        return Choice(None, "CUTLASS_OPS_KERNELS is reference")
    if target is None:
        return _choose_for_cpu(op, family)
    if family == "cute" and op in table.TRITON_ONLY:
        family = "triton"
    reasons, is_unverified = [], False
    for kernels in table.kernels_for(op, target.arch):
        if family not in ("auto", kernels.family):
            continue
        if reason := machine.why_no_dsl() if kernels.family == "cute" else machine.why_no_triton():
            reasons.append(reason)
        elif family == "auto" and kernels.needs_verifying and op not in verified.passed(target):
            reasons.append(_unverified(target))
            is_unverified = True
        else:
            return Choice(kernels, reasons[0] if reasons else None, is_unverified)
    return Choice(None, ", and ".join(reasons) or _not_in_table(op, target, family), is_unverified)


def why_no_kernel(op: str, target: Target | None) -> str | None:
    """Returns why the op cannot run on a kernel of ours there, or None if it can."""
    choice = choose(op, target)
    return None if choice.kernels else choice.reason


def why_unverified(op: str, target: Target) -> str | None:
    """Returns why compiled graphs must not use the op yet. A card on which nothing has passed gets none of our ops."""
    if choose(op, target).is_unverified:
        return _unverified(target)
    if any(choose(other, target).is_unverified for other in OPS) and not verified.passed(target):
        return _unverified(target)
    return None


def kernel_module(op: str, target: Target) -> ModuleType:
    choice = choose(op, target)
    if choice.kernels is None:
        raise UnsupportedError(choice.reason)
    return choice.kernels.module(op)


def _fallback_module(op: str, target: Target) -> ModuleType | None:
    """Returns the module that takes the forms that `kernel_module` lacks."""
    kernels = choose(op, target, "triton").kernels if settings.kernels() == "auto" else None
    return kernels.module(op) if kernels else None


def best_family(target: Target) -> str:
    """Returns the value of CUTLASS_OPS_KERNELS that gives each op the card's best kernel, and none its reference."""
    chosen = [choose(op, target, "auto").kernels for op in OPS]
    families = {kernels.family for kernels in chosen if kernels}
    return "auto" if len(families) > 1 and all(chosen) else min(families, default="triton")


def ask(op: str, target: Target, question: str, problem: dict[str, Any]) -> Any:
    """Returns what `describe` or `loses_to_stock` says in the module that would run the problem."""
    if table.base_op(op) in table.MATMULS:
        problem = {"op": op, **problem}
    try:
        return getattr(kernel_module(op, target), question)(target, **problem)
    except UnsupportedError:
        if (fallback := _fallback_module(op, target)) is None:
            raise
    return getattr(fallback, question)(target, **problem)


def new_plan(device: torch.device) -> plan.Plan:
    return plan.Plan(device, target_of(device) or INTERPRETER)


def kernel_for(op: str, device: torch.device) -> Callable[..., None] | None:
    """Returns the `launch` of the op on this device, or None where the reference runs."""
    family = settings.kernels()
    return _kernel_for(op, device, family, family == "triton" and machine.interprets_triton())


def forget() -> None:
    """Makes the next calls choose again."""
    for remembered in (_kernel_for, _warn_once, verified.passed):
        remembered.cache_clear()
    plan.forget()


@functools.cache
def _kernel_for(op: str, device: torch.device, family: str, _is_interpreted: bool) -> Callable[..., None] | None:
    target = target_of(device)
    kernels, reason, _ = choose(op, target, family)
    if kernels is None:
        if family in ("cute", "triton"):
            raise UnsupportedError(f"CUTLASS_OPS_KERNELS is {family}, but {reason}")
        if family == "auto" and target is not None:
            _warn_once(f"cutlass_ops.{op} runs its slow PyTorch reference: {reason}")
        return None
    if reason:
        _warn_once(f"cutlass_ops uses its Triton kernels, because {reason}")
    launch = kernels.module(op).launch
    fallback = _fallback_module(op, target) if table.base_op(op) in kernels.lacks_forms and target else None
    return _with_fallback(launch, fallback.launch) if fallback else launch


def _with_fallback(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(first)
    def launch(*args: Any, **kwargs: Any) -> None:
        try:
            return first(*args, **kwargs)
        except UnsupportedError as error:
            log.debug("handing off to Triton: %s", error)
        return second(*args, **kwargs)

    return launch


def _choose_for_cpu(op: str, family: str) -> Choice:
    if family != "triton":
        return Choice(None, "the tensors are not on an NVIDIA GPU")
    if not machine.interprets_triton():
        return Choice(None, "the tensors are not on an NVIDIA GPU, and TRITON_INTERPRET is not 1")
    if not table.PORTABLE.has(op):
        return Choice(None, f"{op} has no Triton kernel")
    reason = machine.why_no_triton()
    return Choice(None if reason else table.PORTABLE, reason)


def _not_in_table(op: str, target: Target, family: str) -> str:
    card = f"{target.name} ({target.arch})"
    if not table.PORTABLE.serves(target.arch):
        return f"{card} is too old for the kernels, which need {table.OLDEST_ARCH} or newer"
    kind = {"cute": "CuTe ", "triton": "Triton "}.get(family, "")
    return f"{op} has no {kind}kernel for {card}"


def _unverified(target: Target) -> str:
    return f"the CuTe kernels are not verified on {target.name} ({target.arch}); run `cutlass-ops doctor --verify`"


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
