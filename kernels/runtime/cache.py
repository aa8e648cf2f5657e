"""Compiled kernels on disk.

An entry is an object file followed by its own SHA-256, named after everything that decides its contents. It
appears by an atomic rename, so readers need no lock; a lock only keeps processes from compiling it twice.
"""

import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from cutlass_ops import settings

log = logging.getLogger("cutlass_ops")

_DIGEST_BYTES = hashlib.sha256().digest_size


def entry(name: str, identity: str, build: Callable[[Path], None]) -> Path:
    """The path of a whole entry. If there is none, `build` writes the object file to the path that it is given."""
    key = hashlib.sha256(f"{identity}\n{source_digest()}".encode()).hexdigest()[:32]
    path = settings.cache_dir() / "kernels" / f"{name}-{key}.o"
    if _is_whole(path):
        return path
    path = _writable(path.parent) / path.name
    with FileLock(path.with_suffix(".lock")):
        if not _is_whole(path):
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch) / path.name
                build(draft)
                code = draft.read_bytes()
                draft.write_bytes(code + hashlib.sha256(code).digest())
                os.replace(draft, path)
    return path


@functools.cache
def source_digest() -> str:
    """Changes with any file of the kernels."""
    root = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _is_whole(path: Path) -> bool:
    try:
        stored = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Path(_stand_in(folder, error.strerror).name)
    return folder


@functools.cache
def _stand_in(folder: Path, reason: str | None) -> tempfile.TemporaryDirectory[str]:
    log.warning("Compiled kernels are not kept: cannot write to %s (%s). Set CUTLASS_OPS_CACHE_DIR.", folder, reason)
    return tempfile.TemporaryDirectory(prefix="cutlass_ops-")
