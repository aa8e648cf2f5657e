"""Compiled kernels on disk.

An entry is an object file followed by its own SHA-256, named after everything that decides its contents. It
appears by an atomic rename, so readers need no lock; a lock only keeps processes from compiling it twice.
"""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from cutlass_ops import settings

log = logging.getLogger("cutlass_ops")

_DIGEST_BYTES = hashlib.sha256().digest_size
_LOCK_SECONDS = 120  # A process that holds a lock for longer has been stopped, or hangs.
_STAND_IN_LOCK = threading.Lock()


def entry(name: str, identity: str, build: Callable[[Path], None]) -> Path:
    """Returns the path of an intact entry. If there is none, `build` writes the object file to the path it is given."""
    key = hashlib.sha256(f"{identity}\n{source_digest()}".encode()).hexdigest()[:32]
    path = settings.cache_dir() / "kernels" / f"{name}-{key}.o"
    try:
        return _ensure_entry(path, build)
    except OSError as error:
        reason = error.strerror
    try:
        with _STAND_IN_LOCK:
            folder = Path(_stand_in(path.parent, reason).name)
        return _ensure_entry(folder / path.name, build)
    except OSError as error:
        error.add_note(f"Nor can the kernel be written to {path.parent} ({reason}). Set CUTLASS_OPS_CACHE_DIR.")
        raise


@functools.cache
def source_digest() -> str:
    """Returns a hash of the kernels' source. A first call waits for it, and pathlib would take twice as long."""
    root = str(Path(__file__).parent.parent)
    digest = hashlib.sha256()
    for path in sorted(f"{top}/{name}" for top, _, names in os.walk(root) for name in names if name.endswith(".py")):
        with open(path, "rb", buffering=0) as file:
            digest.update(path.removeprefix(root).encode() + b"\0" + file.read())
    return digest.hexdigest()


def _ensure_entry(path: Path, build: Callable[[Path], None]) -> Path:
    if _is_intact(path):
        return path
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Some file systems have no locks. Without one, the worst is to compile a kernel twice.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
            for abandoned in path.parent.glob(f"{path.stem}.draft*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if not _is_intact(path):
            scratch = tempfile.TemporaryDirectory(prefix=f"{path.stem}.draft", dir=path.parent)
            draft = Path(stack.enter_context(scratch)) / path.name
            build(draft)
            code = draft.read_bytes()
            draft.write_bytes(code + hashlib.sha256(code).digest())
            os.replace(draft, path)
    return path


def _is_intact(path: Path) -> bool:
    try:
        stored = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]


@functools.cache
def _stand_in(folder: Path, reason: str | None) -> tempfile.TemporaryDirectory[str]:
    log.warning("Compiled kernels are not kept: cannot write to %s (%s). Set CUTLASS_OPS_CACHE_DIR.", folder, reason)
    return tempfile.TemporaryDirectory(prefix="cutlass_ops-")
