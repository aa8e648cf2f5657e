"""Writes a file whole or not at all."""

import os
import shutil
import tempfile
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    """Replaces the file whole, so that a failed or interrupted write leaves the old contents."""
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_bytes(contents)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(contents)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
