"""What the commands have in common."""

import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import typer
from rich.console import Console

from cutlass_ops import settings
from cutlass_ops.cli.subjects import script
from cutlass_ops.kernels.runtime import table
from cutlass_ops.report import MismatchError


def chosen_ops(ops: list[str] | None) -> Sequence[str]:
    if unknown := [op for op in ops or () if op not in table.OPS]:
        raise typer.BadParameter(f"{unknown[0]!r} is no op; choose from {', '.join(table.OPS)}")
    return list(dict.fromkeys(ops or table.OPS))


def refuse_bad_settings() -> None:
    try:
        settings.kernels(), settings.route(), settings.disabled(), settings.check()
    except ValueError as error:
        stop(f"{error}.")


def new_console() -> Console:
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def failure_of(run: Callable[[], None], subject: str) -> str | None:
    try:
        run()
    except MismatchError as error:
        return f"{error}."
    except SystemExit as ending:
        return f"{subject} exited with {ending.code!r}."
    except Exception as error:
        return f"{script.traceback_of(error)}\n{subject} raised {type(error).__name__}."
    return None


def stop(message: str, code: int = 2) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(code)
