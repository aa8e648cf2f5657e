"""`cutlass-ops explain`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

import torch
import typer

import cutlass_ops
from cutlass_ops.cli.shared import failure_of, refuse_bad_settings, stop
from cutlass_ops.cli.subjects import PREFIX, SubjectError, model, script
from cutlass_ops.kernels.runtime.target import NAMED_ARCHS, target_of
from cutlass_ops.report import MismatchError, Report
from cutlass_ops.utils import notice
from cutlass_ops.utils.files import write_atomically

_NOTHING_COMPILED = (
    "Nothing was compiled. The script must call a function or a module that went through torch.compile, with "
    "Inductor as its backend. transformers' generate() compiles only on a GPU and with a static cache; "
    "hf:MODEL_ID needs neither."
)


def command(
    subject: Annotated[str, typer.Argument(help="A Python script, hf:MODEL_ID or hf:FOLDER.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's or the model's own. Put -- before any named like ours.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help=f"Answer for this GPU, with none needed: {', '.join(NAMED_ARCHS)}.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Run each rewrite beside the stock ops, and stop at the first that differs.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON. All else goes to stderr.")] = False,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a page with the graphs and the generated code.")
    ] = None,
) -> None:
    """Show how much of a script or a transformers model runs on our kernels, what does not, and why.

    A model is shown as optimize() would compile it, from its config and with no weights. Its arguments:
    --batch N, --tokens N (in the step), --context N (slots in the KV cache),
    --layers N, --dtype bf16|fp16|fp32, --weights fp8|int8|int4, --kv-cache fp8 and --fp8 (torchao's).

    It exits with 1 if the run fails, compiles nothing or disagrees with stock, and with 2 if it could not start.
    """
    _refuse_bad_options(target, check, html)
    if html and html.resolve() == Path(subject).resolve():
        stop(f"--html names the script {subject}, which would be overwritten.")
    html = html and html.absolute()  # The script may change the folder.
    with _stdout_to_stderr() if json else nullcontext():
        is_model = subject.startswith(PREFIX)
        target = target or (_default_target() if is_model and not check else None)
        run = _load(subject, arguments or [], target)
        with _watching(target, check, is_model) as report:
            failure = failure_of(lambda: run(report), subject)

    if report.graphs or report.breaks:
        typer.echo(report.to_json() if json else report.to_text())
        if html:
            _write(html, report.to_html(subject))
    # Also where the script caught the error.
    failure = failure or next((f"{MismatchError(each)}." for each in report.checked if each.mismatch), None)
    if failure or not report.graphs:
        stop(failure or _NOTHING_COMPILED, 1)
    if check and not any(each.runs for each in report.checked):
        stop("Nothing was checked, as no rewrite ran. On a CPU, set CUTLASS_OPS_ROUTE=always.", 1)
    if target is None and not report.rewrites and not torch.cuda.is_available():
        typer.echo("There is no GPU here. Add --target sm90 to see what an H100 would do.", err=True)


def _refuse_bad_options(target: str | None, check: bool, html: Path | None) -> None:
    if target is not None and target not in NAMED_ARCHS:
        stop(f"--target is {target!r}; it must be one of {', '.join(NAMED_ARCHS)}.")
    if target is not None and check:
        stop("--check runs the kernels on this machine, so it cannot go with --target.")
    if html and not (html.parent.is_dir() and os.access(html.parent, os.W_OK)):
        stop(f"Cannot write {html}: its folder is missing or read-only.")
    refuse_bad_settings()


def _load(subject: str, arguments: list[str], target: str | None) -> Callable[[Report], None]:
    try:
        if subject.startswith(PREFIX):
            return model.load(subject.removeprefix(PREFIX), arguments, target)
        run = script.load(subject, arguments)
    except SubjectError as error:
        stop(str(error))
    return lambda report: run()


def _default_target() -> str:
    card = target_of(torch.device("cuda")) if torch.cuda.is_available() else None
    target = card.arch if card and card.arch in NAMED_ARCHS else "sm90"
    typer.echo(f"Answering for {target}; --target names another GPU.", err=True)
    return target


def _watching(target: str | None, check: bool, is_model: bool) -> AbstractContextManager[Report]:
    notice.settle()  # If no graph comes, this command says so itself.
    if target is not None and is_model:  # It answers for the target itself.
        return cutlass_ops.record()
    if target is not None:
        from cutlass_ops.lowering.inspection.explain import explaining

        return explaining(target)
    cutlass_ops.enable()
    return cutlass_ops.record(check=check)


def _write(path: Path, page: str) -> None:
    try:
        write_atomically(path, page.encode(errors="replace"))
    except OSError as error:
        stop(f"Cannot write {path}: {error.strerror}.")
    typer.echo(f"Wrote {path}", err=True)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects stdout, at the level of the file descriptor too, for C code and child processes."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        with suppress(ValueError):  # The script closed it.
            sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
