"""`CUTLASS_OPS=1`. Wherever the package is installed, `import torch` ends by calling `start`.

So this module imports only the standard library and two light helpers. The rest loads at the first compile.
"""

import functools
import logging
import os
import sys
from types import FrameType, ModuleType
from typing import Any

from cutlass_ops.utils import notice
from cutlass_ops.utils.imports import after_import

log = logging.getLogger("cutlass_ops")

ENTRY_POINT = "cutlass_ops.startup:start"  # as in pyproject.toml

_is_package_empty = False
_is_waiting = False


def skips_the_package() -> bool:
    """Whether the package is being imported only as the way to `start`, and should then load nothing."""
    global _is_package_empty
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_torch_loading_us(frame):
        frame = frame.f_back
    _is_package_empty = frame is not None
    return _is_package_empty


def _is_torch_loading_us(frame: FrameType) -> bool:
    if frame.f_code.co_name != "load" or frame.f_back is None or frame.f_back.f_globals.get("__name__") != "torch":
        return False
    return getattr(frame.f_locals.get("self"), "value", None) == ENTRY_POINT


def start() -> None:
    """Turns the pass on if `CUTLASS_OPS` is 1. It never raises, as that would fail `import torch`."""
    global _is_waiting
    if _is_package_empty:
        sys.modules.pop("cutlass_ops", None)  # The next import runs it again, in full.
    value = os.environ.get("CUTLASS_OPS") or "0"
    if value == "0":
        return
    try:
        if value == "1":
            notice.expect_graph(by_variable=True)
            _is_waiting = True
            after_import("torch._inductor.compile_fx", _enable_at_first_call)
        elif notice.is_first_to_see(value):
            log.warning("CUTLASS_OPS is %r, which turns nothing on; it must be 0 or 1.", value)
    except Exception as error:
        _give_up(error)


def cancel() -> None:
    """Makes `CUTLASS_OPS` count no more, since `enable()` or `disable()` has overruled it."""
    global _is_waiting
    _is_waiting = False


def _enable_at_first_call(module: ModuleType) -> None:
    """Wraps `compile_fx` so that its first call turns the pass on.

    Its import is too early: that may come from a half-imported module of ours, or in a process that never compiles.
    """
    compile_fx = getattr(module, "compile_fx", None)
    if compile_fx is None:
        return _give_up(AttributeError(f"{module.__name__} has no compile_fx"))

    @functools.wraps(compile_fx)
    def enable_and_compile(*args: Any, **kwargs: Any) -> Any:
        if _is_waiting:
            _enable()
        return compile_fx(*args, **kwargs)

    vars(module)["compile_fx"] = enable_and_compile


def _enable() -> None:
    try:
        from cutlass_ops.lowering import global_switch

        global_switch.enable()
    except Exception as error:
        _give_up(error)
    cancel()


def _give_up(error: Exception) -> None:
    notice.settle()
    log.warning("CUTLASS_OPS=1 has no effect, as cutlass_ops failed to load: %s: %s", type(error).__name__, error)
