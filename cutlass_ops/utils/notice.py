"""Says once, at exit, that the pass was on and that no graph ever came.

A job may be many processes: a launcher, ranks, data loaders, compile workers. Only the first warns. Another that gets
a graph tells it so by making a file, whose name it has from the environment.
"""

import atexit
import contextlib
import logging
import multiprocessing
import os
import sys
import tempfile
from typing import Any

log = logging.getLogger("cutlass_ops")

_FILE = "_CUTLASS_OPS_GRAPH_FILE"
_SEEN = "_CUTLASS_OPS_SEEN"  # the value of CUTLASS_OPS that an earlier process of the job answers for
_GENERATE = ' transformers\' generate() compiles only on a GPU, and with cache_implementation="static".'

_is_expected = False
_is_settled = False
_was_turned_off = False
_warning_pid: int | None = None


def is_first_to_see(value: str) -> bool:
    is_first = os.environ.get(_SEEN) != value
    os.environ[_SEEN] = value
    return is_first


def expect_graph(by_variable: bool = False) -> None:
    global _is_expected, _was_turned_off, _warning_pid
    _was_turned_off = False
    if _is_expected:
        return
    _is_expected = True
    if _is_worker() or (by_variable and not is_first_to_see("1")):
        return
    _warning_pid = os.getpid()
    with contextlib.suppress(OSError):  # There may be no folder to write to.
        os.environ[_FILE] = os.path.join(tempfile.gettempdir(), f"cutlass_ops-{os.urandom(12).hex()}")
    switch = "CUTLASS_OPS=1 was set" if by_variable else "cutlass_ops.enable() was called"
    atexit.register(_warn, switch, os.environ.get(_FILE, ""), _graphs_traced())


def turned_off() -> None:
    global _was_turned_off
    _was_turned_off = True


def settle() -> None:
    """Cancels the warning: a graph came, or the user has been told why none will."""
    global _is_settled
    if _is_settled:
        return
    _is_settled = True
    if _is_expected and _warning_pid != os.getpid() and (path := os.environ.get(_FILE)):
        with contextlib.suppress(OSError):
            open(path, "x").close()


def _is_worker() -> bool:
    # A spawned process imports the user's script before it knows its parent.
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_starting or multiprocessing.parent_process() is not None


def _warn(switch: str, path: str, traced_before: int) -> None:
    if _warning_pid != os.getpid():  # A fork inherits the handler.
        return
    with contextlib.suppress(OSError):
        os.unlink(path)
        return
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if _is_settled or has_crashed or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    cause = "cutlass_ops.disable() came before the first compile." if _was_turned_off else _likely_cause(traced_before)
    log.warning("%s, but no graph reached cutlass_ops, so nothing ran on its kernels. %s", switch, cause)


def _graphs_traced() -> int:
    return _loaded("torch._dynamo.utils", "counters", {}).get("stats", {}).get("unique_graphs", 0)


def _likely_cause(traced_before: int) -> str:
    """Guesses from Dynamo's state why no graph came. `traced_before` counts the graphs from before the pass was on."""
    for variable in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"):
        if os.environ.get(variable) == "1":
            return f"{variable}=1 turns torch.compile off."
    if _loaded("torch._dynamo.config", "disable", False):
        return "torch._dynamo.config.disable turns torch.compile off."
    if _graphs_traced() > traced_before:
        return "Most likely torch.compile was given a backend other than Inductor."
    if traced_before:
        return "Functions that were compiled before keep their code: turn it on first, or call torch.compiler.reset()."
    hint = _GENERATE if "transformers" in sys.modules else ""
    if any(_loaded("torch._dynamo.eval_frame", "cached_backends", {}).values()):
        return (
            "Most likely what torch.compile returned was never called: torch.compile(model).generate(...) runs "
            f"the model uncompiled, and model.compile() does not.{hint}"
        )
    return f"Most likely nothing called torch.compile.{hint}"


def _loaded(module: str, name: str, default: Any) -> Any:
    return getattr(sys.modules.get(module), name, default)
