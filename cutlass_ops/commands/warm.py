"""`cutlass-ops warm`."""

from typing import Annotated

import typer

from cutlass_ops import warm as warmer
from cutlass_ops.commands.shared import chosen_ops, new_console, stop
from cutlass_ops.doctor import report
from cutlass_ops.kernels.runtime import machine, table

_CUTE_ARCHS = [arch for kernels in table.TABLE if kernels.family == "cute" for arch in kernels.archs or ()]


def command(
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
    specs = warmer.specs_for(archs, chosen_ops(ops))
    if not specs:
        what = f"{', '.join(archs)} has no CuTe kernel{' for ' + ', '.join(ops) if ops else ''}"
        stop(f"Nothing to compile: {what}. Triton compiles its kernels at their first call.", 2 * is_narrowed)
    if list_only:
        typer.echo("\n".join(f"{spec.arch} {spec.name}" for spec in specs))
        return
    if reason := machine.why_no_dsl() or warmer.why_unwritable():
        stop(f"Cannot compile: {reason}.")
    raise typer.Exit(0 if warmer.warm(new_console(), specs, jobs) else 1)
