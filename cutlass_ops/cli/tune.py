"""`cutlass-ops tune`."""

import gc
import os
from collections.abc import Callable
from typing import Annotated

import torch
import typer

import cutlass_ops
from cutlass_ops.cli.shared import failure_of, refuse_bad_settings, stop
from cutlass_ops.cli.subjects import SubjectError, script
from cutlass_ops.kernels.runtime import dispatch, tuning_file
from cutlass_ops.kernels.runtime.target import Target, target_of
from cutlass_ops.tuning import OPS, shapes
from cutlass_ops.tuning.tuner import Tuner
from cutlass_ops.utils import notice

_NOTHING = (
    "Nothing was tuned: {subject} made no call that runs on a tunable kernel of ours. "
    "`cutlass-ops explain` shows what is routed."
)


def command(
    subject: Annotated[str, typer.Argument(help=f"A Python script, or one of {', '.join(OPS)}.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(help="The op's sizes, such as m=1,16 n=4096 k=4096. Or the script's own arguments."),
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Also time what already has a result.")] = False,
    most: Annotated[int, typer.Option(min=1, help="Of a script's kinds of call, tune this many: the commonest.")] = 64,
) -> None:
    """Time our configs and stock on your shapes, and keep the winners for later calls and compiles.

    It exits with 1 if the script or a candidate fails or there is nothing to tune, and with 2 if it could not start.
    """
    notice.settle()  # If no graph comes, this command says so itself.
    if subject not in OPS and not subject.endswith(".py") and not os.path.isfile(subject):
        stop(f"{subject} is neither a Python script nor an op that can be tuned: {', '.join(OPS)}.")
    refuse_bad_settings()
    try:
        problems = shapes.parse(subject, arguments or []) if subject in OPS else []
        run = None if problems else script.load(subject, arguments or [])
    except (ValueError, TypeError, SubjectError) as error:
        stop(f"{error}".rstrip(".") + ".")
    device, card = _gpu()
    if problems and (reason := dispatch.why_no_kernel(subject, card)):
        stop(f"Cannot tune: {reason}.")
    try:
        tuning_file.write(card)
    except tuning_file.TuningFileError as error:
        stop(f"Cannot keep the results: {error}.")

    tuner = Tuner(again, typer.echo)
    if run:
        _tune_script(tuner, run, subject, most)
    for problem in problems:
        tuner.tune_problem(problem, device, card)
    if not (tuner.timed or tuner.known or tuner.failures):
        stop(_NOTHING.format(subject=subject), 1)
    known = f", and {tuner.known} that were there before (--again times them anew)" if tuner.known else ""
    typer.echo(f"{tuner.timed} new results{known}, in {tuning_file.path_of(card)}")
    if tuner.failures:
        stop(f"{tuner.failures} failed; see above.", 1)


def _gpu() -> tuple[torch.device, Target]:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    if (card := target_of(device)) is None:
        stop("Tuning needs an NVIDIA GPU, and PyTorch sees none.")
    return device, card


def _tune_script(tuner: Tuner, run: Callable[[], None], subject: str, most: int) -> None:
    from cutlass_ops.cli.watching import watching
    from cutlass_ops.lowering import autotune

    cutlass_ops.enable()
    with autotune.commanded(tuner), watching() as calls:
        failure = failure_of(run, subject)
    if failure:
        stop(failure, 1)
    gc.collect()  # The script's model makes room.
    for call, _ in calls.most_common(most):
        tuner.tune_call(call)
    if len(calls) > most:
        typer.echo(f"{len(calls) - most} rarer kinds of call are not tuned; --most takes more.")
