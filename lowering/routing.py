"""Whether a call that our op could take should go to it: the settings, the device, and which is faster."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.kernels.gemm.prologue import rows
from cutlass_ops.kernels.runtime import dispatch, table
from cutlass_ops.kernels.runtime.limits import MAX_SIZE
from cutlass_ops.kernels.runtime.target import Target, target_of
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.lowering import autotune
from cutlass_ops.lowering.nodes import as_matrix, has_aligned_lines
from cutlass_ops.lowering.patterns.memory import is_computed_in_reader, is_extern

_assumed_target: ContextVar[Target | None] = ContextVar("assumed_target", default=None)


def why_nothing_is_routed() -> str | None:
    """Returns why nothing at all is routed in the graph that is being compiled."""
    if settings.route() == "never":
        return "CUTLASS_OPS_ROUTE is never"
    if not has_python_wrapper():
        return "cpp_wrapper, fx_wrapper or AOTInductor is on, and our kernels are launched from the Python wrapper"
    return None


def has_python_wrapper() -> bool:
    return not (config.cpp_wrapper or config.fx_wrapper or V.aot_compilation is True)


def is_inside_autograd_function() -> bool:
    """Returns whether this is the forward of an autograd function, which a reentrant checkpoint runs twice."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def why_disabled(name: str) -> str | None:
    return f"CUTLASS_OPS_DISABLE names {name}" if name in settings.disabled() else None


def why_copy_is_needed(*matrices: torch.Tensor) -> str | None:
    """Returns why a bf16 or fp16 operand would be copied, which costs more than our kernel saves."""
    if settings.route() == "always" or all(map(has_aligned_lines, matrices)):
        return None
    return "an operand's rows or columns do not start on 16 bytes, so it would be copied"


def why_operand_would_be_stored(matmul: Node, *operands: Node) -> str | None:
    """Returns a reason if our kernel would need a weight or a cache in memory that stock never stores."""
    has_prologue = (config.max_autotune or config.max_autotune_gemm) and config.prologue_fusion
    if settings.route() == "always" or (is_extern(matmul) and not has_prologue):
        return None
    if any(is_computed_in_reader(operand, matmul) for operand in operands):
        return "Inductor computes the weight or the cache as it reads it, and for our kernel it would have to be stored"
    return None


def why_stock_is_better(op: str, device: torch.device, **problem: object) -> str | None:
    """Returns why the call stays. `problem` is for the kernel's `loses_to_stock`, with dynamic sizes as hints."""
    if reason := why_disabled(table.base_op(op)):
        return reason
    if any(type(size) is int and size > MAX_SIZE for size in problem.values()):
        return f"a size is above {MAX_SIZE}, the limit of our kernels"
    if settings.route() == "always":
        return None
    target = target_for(device)
    if target is None:
        return dispatch.why_no_kernel(op, None) or "the tensors are not on an NVIDIA GPU"
    if reason := dispatch.why_unverified(op, target) or dispatch.why_no_kernel(op, target):
        return reason
    try:
        reason = dispatch.ask(op, target, "loses_to_stock", problem)
    except UnsupportedError as error:
        return str(error)
    return autotune.why_stock_won(op, device, target, problem, not is_target_assumed(), reason)


def kernel_name(op: str, device: torch.device, /, **problem: object) -> str:
    target = target_for(device)
    if dispatch.why_no_kernel(op, target):
        return "reference"
    if target is None:
        return "Triton's interpreter"
    try:
        return dispatch.ask(op, target, "describe", problem)
    except UnsupportedError as error:
        return f"none: {error}"


def tuned_config(call: Node, device: torch.device) -> str | None:
    """Returns the config that a call of our op was tuned to, if that is not its default."""
    target = target_for(device)
    return autotune.kept_config(call, target, not is_target_assumed()) if target else None


def overlaps(name: str, device: torch.device) -> bool:
    """Returns whether one of the ways to overlap kernels is on. They are measured on Hopper alone."""
    target = target_for(device)
    return target is not None and target.arch == "sm90" and not why_disabled(name)


def fuses_layers(device: torch.device) -> bool:
    """Returns whether the ops of `table.FUSED_OPS` may be used: on Hopper, or on a CPU that stands in for it."""
    if autotune.is_commanded():  # It is looking for the plain calls.
        return False
    if (target := target_for(device)) is None:
        return settings.route() == "always" and settings.kernels() in ("auto", "reference")
    return not dispatch.why_no_kernel("fused_mm", target)


def takes_prologue(x: torch.Tensor, even_if_disabled: bool = False) -> bool:
    """Returns whether the rows are so few that a matmul would normalize or quantize them itself."""
    is_on = even_if_disabled or not why_disabled("matmul_prologue")
    return is_on and 0 < as_matrix(x)[0] <= rows.MAX_ROWS and isinstance(x.shape[-1], int) and fuses_layers(x.device)


def is_target_assumed() -> bool:
    return _assumed_target.get() is not None


@contextmanager
def assume_target(target: Target) -> Iterator[None]:
    """Decides as if every tensor were on this card. The code that comes of it is for reading only."""
    token = _assumed_target.set(target)
    try:
        yield
    finally:
        _assumed_target.reset(token)


def target_for(device: torch.device) -> Target | None:
    return _assumed_target.get() or target_of(device)
