"""The public face of the torch.compile integration. The compiler is imported at the first call, not before."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from cutlass_ops import startup
from cutlass_ops.report import Report
from cutlass_ops.utils import notice


def enable() -> None:
    """Routes to our ops in everything that Inductor compiles from now on, in every thread.

    Functions that are already compiled keep their code until `torch.compiler.reset()`. If no graph ever comes, a
    warning at exit says so.
    """
    from cutlass_ops.lowering import global_switch

    global_switch.enable()
    startup.cancel()
    notice.expect_graph()


def disable() -> None:
    """Undoes `enable()` and `CUTLASS_OPS=1`. It has no effect on `backend="cutlass_ops"`."""
    from cutlass_ops.lowering import global_switch

    startup.cancel()
    global_switch.disable()
    notice.turned_off()


def explain(fn: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """Reports what `torch.compile(fn, backend="cutlass_ops")(*args, **kwargs)` would route, and what not.

    `fn` runs once, uncompiled, and what it changes in its model and arguments is put back.

    Args:
        fn: a function or a module.
        target: an architecture such as "sm90", to answer for that GPU wherever the tensors are.
    """
    from cutlass_ops.lowering.inspection.explain import explain

    return explain(fn, args, kwargs, target)


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn` and runs it once, each rewrite beside the stock ops that it replaced, on the same inputs.

    Unlike `explain`, it is a real call: what `fn` changes stays changed.

    Raises:
        MismatchError: for the first rewrite that disagrees, with its source line.
    """
    from cutlass_ops.lowering.inspection.explain import check

    return check(fn, args, kwargs)


def record(*, check: bool = False) -> AbstractContextManager[Report]:
    """Gives a report that fills with every graph that is compiled with our pass inside the block.

    It only watches: the pass is turned on by `backend="cutlass_ops"` or by `enable()`.

    Args:
        check: whether those graphs also compare each rewrite with stock, as in `check`, until the block ends.
    """
    from cutlass_ops.lowering.inspection.recording import record

    return record(check)
