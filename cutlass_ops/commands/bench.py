"""`cutlass-ops bench`."""

import os
import re
from pathlib import Path
from typing import Annotated
from unittest import mock

import torch
import typer

from cutlass_ops.bench import session
from cutlass_ops.bench.cases import Limits
from cutlass_ops.bench.suites import SUITES
from cutlass_ops.commands.shared import stop


def command(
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
        stop("The benchmark needs an NVIDIA GPU, and PyTorch sees none. --list works without one.")
    with mock.patch.dict(os.environ, {"CUTLASS_OPS_KERNELS": kernels} if kernels else {}):
        results = session.run(chosen, jobs, json, compile_timeout)
    raise typer.Exit(1 if any(result.failure for result in results.values()) else 0)
