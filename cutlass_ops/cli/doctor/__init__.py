"""`cutlass-ops doctor`: what this machine has, and whether the kernels are right on its card."""

from collections.abc import Sequence
from typing import Annotated

import typer
from rich.console import Console

from cutlass_ops import settings
from cutlass_ops.cli.doctor import report
from cutlass_ops.cli.doctor import verify as verifier
from cutlass_ops.cli.shared import chosen_ops, new_console, refuse_bad_settings
from cutlass_ops.kernels.runtime import machine, table


def command(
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
    chosen, console = chosen_ops(ops), new_console()
    refuse_bad_settings()
    code = _verify(console, chosen, jobs, timeout or verifier.SECONDS_A_CHECK) if verify else 0
    report.show(console)
    raise typer.Exit(code)


def _verify(console: Console, ops: Sequence[str], jobs: int | None, seconds: float) -> int:
    cards = {
        card: index
        for card, index in report.cards().items()
        if (kernels := table.cute_kernels(card.arch)) and any(map(kernels.has, ops))
    }
    reason = machine.why_no_dsl() or settings.why_cache_unwritable() if cards else "no GPU here has such CuTe kernels"
    if reason:
        console.print(f"Nothing was verified: {reason}.\n")
        return 2
    passed = [verifier.verify(console, index, card, ops, jobs, seconds) for card, index in cards.items()]
    console.print()
    return 0 if all(passed) else 1
