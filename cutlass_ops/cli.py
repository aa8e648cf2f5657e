"""The command line: `cutlass-ops`, or `python -m cutlass_ops`."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn
from unittest import mock

import torch
import typer
from rich.console import Console

from cutlass_ops import settings
from cutlass_ops import warm as warmer
from cutlass_ops.bench import session
from cutlass_ops.bench.cases import Limits
from cutlass_ops.bench.suites import SUITES
from cutlass_ops.doctor import report
from cutlass_ops.doctor import verify as verifier
from cutlass_ops.kernels.runtime import machine, table

_CUTE_ARCHS = [arch for kernels in table.TABLE if kernels.family == "cute" for arch in kernels.archs or ()]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _group() -> None:
    """GPU kernels that make unmodified PyTorch models faster."""


@app.command()
def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITES)}. By default, all.", show_default=False)
    ] = None,
    pattern: Annotated[
        str, typer.Option("--filter", "-k", help="Run only the cases whose name this regular expression finds.")
    ] = "",
    json: Annotated[
        Path | None, typer.Option(help="Write all results here, again after each case.", dir_okay=False)
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes that compile at once. By default, one a core, up to 12.")
    ] = None,
    compile_timeout: Annotated[
        float, typer.Option(min=1, help="Seconds for a round of compiling. What is unfinished then fails, alone.")
    ] = Limits.compile_seconds,
    kernels: Annotated[
        str | None, typer.Option(help="The family to time: cute or triton. By default, the card's best.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the cases and stop. Needs no GPU.")] = False,
) -> None:
    """Check our kernels, then time them against stock PyTorch. Exits with 1 if a case fails."""
    if kernels not in (None, "cute", "triton"):
        raise typer.BadParameter(f"{kernels!r} is no family of kernels; choose cute or triton")
    if unknown := [name for name in suites or () if name not in SUITES]:
        raise typer.BadParameter(f"{unknown[0]!r} is no suite; choose from {', '.join(SUITES)}")
    try:
        chosen = [SUITES[name].only(re.compile(pattern)) for name in dict.fromkeys(suites or SUITES)]
    except re.error as error:
        raise typer.BadParameter(f"{pattern!r} is no regular expression: {error}") from None
    chosen = [suite for suite in chosen if suite.cases]
    if not chosen:
        raise typer.BadParameter(f"no case matches {pattern!r}; --list shows their names")
    if list_only:
        typer.echo("\n".join(f"{suite.name} {case.name}" for suite in chosen for case in suite.cases))
        return
    if not torch.cuda.is_available():
        _stop("The benchmark needs an NVIDIA GPU, and PyTorch sees none. --list works without one.")
    with mock.patch.dict(os.environ, {"CUTLASS_OPS_KERNELS": kernels} if kernels else {}):
        results = session.run(chosen, jobs, json, compile_timeout)
    raise typer.Exit(1 if any(result.failure for result in results.values()) else 0)


@app.command()
def doctor(
    verify: Annotated[
        bool, typer.Option("--verify", help="First check the card's CuTe kernels against their references.")
    ] = False,
    ops: Annotated[list[str] | None, typer.Option("--op", help="Verify only this op. May be repeated.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes that verify at once. By default, one a core, up to 12.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(min=1, help=f"Seconds for each check. By default, {verifier.SECONDS_A_CHECK}.")
    ] = None,
) -> None:
    """Show the versions, the card, what each op will use, and how to mend what is missing.

    With --verify, it exits with 1 if a kernel fails, and with 2 if none could be run.
    """
    if not verify and (ops or jobs or timeout):
        raise typer.BadParameter("--op, --jobs and --timeout need --verify")
    chosen, console = _chosen_ops(ops), _console()
    try:
        settings.kernels(), settings.route(), settings.disabled()
    except ValueError as error:
        _stop(f"{error}.")
    code = _verify(console, chosen, jobs, timeout or verifier.SECONDS_A_CHECK) if verify else 0
    report.show(console)
    raise typer.Exit(code)


@app.command()
def warm(
    archs: Annotated[
        list[str] | None,
        typer.Option("--arch", help=f"Any of {', '.join(_CUTE_ARCHS)}. By default, the cards here, or else all."),
    ] = None,
    ops: Annotated[list[str] | None, typer.Option("--op", help="Only this op. May be repeated.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes that compile at once. By default, one a core, up to 16.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the kernels and stop.")] = False,
) -> None:
    """Compile the CuTe kernels for the common dtypes into the cache. Needs no GPU. Exits with 1 if one fails."""
    if unknown := [arch for arch in archs or () if arch not in _CUTE_ARCHS]:
        raise typer.BadParameter(f"{unknown[0]!r} has no CuTe kernels; choose from {', '.join(_CUTE_ARCHS)}")
    is_narrowed = bool(archs or ops)
    archs = archs or [card.arch for card in report.cards()] or _CUTE_ARCHS
    specs = warmer.specs_for(archs, _chosen_ops(ops))
    if not specs:
        what = f"{', '.join(archs)} has no CuTe kernel{' for ' + ', '.join(ops) if ops else ''}"
        _stop(f"Nothing to compile: {what}. Triton compiles its kernels at their first call.", 2 * is_narrowed)
    if list_only:
        typer.echo("\n".join(f"{spec.arch} {spec.name}" for spec in specs))
        return
    if reason := machine.why_no_dsl() or warmer.why_unwritable():
        _stop(f"Cannot compile: {reason}.")
    raise typer.Exit(0 if warmer.warm(_console(), specs, jobs) else 1)


def _verify(console: Console, ops: Sequence[str], jobs: int | None, seconds: float) -> int:
    cards = {
        card: index
        for card, index in report.cards().items()
        if (kernels := table.cute_kernels(card.arch)) and any(map(kernels.has, ops))
    }
    reason = machine.why_no_dsl() or warmer.why_unwritable() if cards else "no GPU here has such CuTe kernels"
    if reason:
        console.print(f"Nothing was verified: {reason}.\n")
        return 2
    passed = [verifier.verify(console, index, card, ops, jobs, seconds) for card, index in cards.items()]
    console.print()
    return 0 if all(passed) else 1


def _chosen_ops(ops: list[str] | None) -> Sequence[str]:
    if unknown := [op for op in ops or () if op not in table.OPS]:
        raise typer.BadParameter(f"{unknown[0]!r} is no op; choose from {', '.join(table.OPS)}")
    return list(dict.fromkeys(ops or table.OPS))


def _console() -> Console:
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def _stop(message: str, code: int = 2) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(code)


def main() -> None:
    app(prog_name="cutlass-ops")
