"""Which ops' CuTe kernels have passed `cutlass-ops doctor --verify`.

A record is a JSON file in the cache folder. It holds for one source of the kernels, compiler, card model and driver.
One that is missing, damaged or in another format says that nothing has passed.
"""

import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import cache, machine
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.utils.files import write_atomically

FORMAT = 1


@functools.cache
def passed(target: Target) -> frozenset[str]:
    """Returns the ops that passed. They are read once in a process, so that eager calls and compiled graphs agree."""
    return frozenset(op for op, has_passed in outcomes(target).items() if has_passed)


def outcomes(target: Target) -> dict[str, bool]:
    """Returns whether each op that was tried passed."""
    try:
        stored = json.loads(path_of(target).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    if not isinstance(stored, dict) or stored.get("format") != FORMAT or stored.get("for") != _identity(target):
        return {}
    ops = stored.get("passed")
    return ops if isinstance(ops, dict) and all(isinstance(outcome, bool) for outcome in ops.values()) else {}


def record(target: Target, new: Mapping[str, bool]) -> None:
    """Stores these outcomes beside those of the other ops. Raises OSError if the cache folder cannot be written."""
    path = path_of(target)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        contents = {"format": FORMAT, "for": _identity(target), "passed": {**outcomes(target), **new}}
        write_atomically(path, json.dumps(contents, indent=1).encode())


def path_of(target: Target) -> Path:
    key = hashlib.sha256(json.dumps(_identity(target)).encode()).hexdigest()[:32]
    return settings.cache_dir() / "verified" / f"{target.arch}-{key}.json"


def _identity(target: Target) -> dict[str, str | None]:
    return {
        "source": cache.source_digest(),
        "compiler": machine.version_of("nvidia-cutlass-dsl"),
        "card": f"{target.name}, {target.arch}, {target.sm_count} SMs",
        "driver": machine.driver(),
    }
