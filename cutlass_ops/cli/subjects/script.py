"""A Python script, run in this process as `python script.py` would run it."""

import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

from cutlass_ops.cli.subjects import SubjectError


def load(name: str, arguments: Sequence[str]) -> Callable[[], None]:
    path = Path(name)
    if not path.is_file():
        is_model = (path / "config.json").is_file() or (not path.exists() and path.suffix != ".py")
        what = "is a folder" if path.is_dir() else "does not exist"
        raise SubjectError(f"The script {name} {what}." + f" For a transformers model, write hf:{name}" * is_model)

    def run() -> None:
        search_path = [str(path.resolve().parent), *sys.path]
        with mock.patch.multiple(sys, argv=[name, *arguments], path=search_path):
            try:
                runpy.run_path(str(path.absolute()), run_name="__main__")
            except SystemExit as ending:
                if ending.code not in (None, 0):
                    raise

    return run


def traceback_of(error: BaseException) -> str:
    """Formats the traceback from the script's own first frame, if it got that far."""
    frames = start = error.__traceback__
    while frames is not None:
        if frames.tb_frame.f_globals.get("__name__") == runpy.__name__:
            start = frames.tb_next
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, start))
