"""`cutlass-ops bench`."""

import dataclasses
import importlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from unittest import mock

import torch
import typer

from cutlass_ops.bench import plot, report, saved, session
from cutlass_ops.bench.baselines import LIBRARIES, MAX_AUTOTUNE
from cutlass_ops.bench.cases import Suite
from cutlass_ops.bench.harness import Options
from cutlass_ops.bench.model_case import ModelCase
from cutlass_ops.bench.suites import SUITES
from cutlass_ops.cli import bench_model
from cutlass_ops.cli.shared import refuse_bad_settings, stop
from cutlass_ops.cli.subjects import PREFIX


def command(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(SUITES)}, by default all; or one hf:MODEL_ID.", show_default=False),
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
    ] = Options.compile_seconds,
    kernels: Annotated[
        str | None, typer.Option(help="The family to time: cute or triton. By default, the card's best.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the cases and stop. Needs no GPU.")] = False,
    max_autotune: Annotated[
        bool, typer.Option("--max-autotune", help="Also time Inductor's max-autotune, which is slow to compile.")
    ] = False,
    without: Annotated[
        list[str] | None, typer.Option(help=f"Do not time this library, if installed: {', '.join(LIBRARIES)}.")
    ] = None,
    ours_only: Annotated[
        bool, typer.Option("--ours-only", help="Check and time our kernels alone, with no baseline and no floor.")
    ] = False,
    picture: Annotated[
        Path | None, typer.Option("--plot", help="Draw the speed-ups in this .svg or .png file.", dir_okay=False)
    ] = None,
    sources: Annotated[
        list[Path] | None,
        typer.Option("--from", help="Show the results of this --json file, and run nothing. Repeat it to merge runs."),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="For hf:, the number of prompts. By default, 1.")] = None,
    prompt: Annotated[int | None, typer.Option(min=1, help="For hf:, the tokens of each. By default, 2048.")] = None,
    weights: Annotated[str | None, typer.Option(help="For hf:, quantize ours to fp8, int8 or int4.")] = None,
    kv_cache: Annotated[str | None, typer.Option(help="For hf:, give ours a cache in fp8.")] = None,
) -> None:
    """Check our kernels, then time them against stock PyTorch. Exits with 1 if a case fails.

    With hf:MODEL_ID or hf:FOLDER, it times that model's generate(), stock against ours, beside its floor.
    """
    if suites and any(name.startswith(PREFIX) for name in suites):
        if len(suites) > 1:
            raise typer.BadParameter(f"a model, as {PREFIX}NAME, must be the only one, with no suite beside it")
        others: dict[str, object] = {
            "--filter": pattern,
            "--jobs": jobs,
            "--kernels": kernels,
            "--list": list_only,
            "--without": without,
        }
        others |= {"--max-autotune": max_autotune, "--plot": picture, "--from": sources}
        _refuse(f"{PREFIX} times one model", others | {"--compile-timeout": compile_timeout != Options.compile_seconds})
        _check_outputs([json] if json else [], ())
        refuse_bad_settings()
        subject = bench_model.subject_of(suites[0].removeprefix(PREFIX), batch, prompt, weights, kv_cache)
        _refuse_without_gpu()
        raise typer.Exit(0 if bench_model.run(subject, ours_only, json) else 1)
    _refuse(
        "a suite has its own sizes",
        {"--batch": batch, "--prompt": prompt, "--weights": weights, "--kv-cache": kv_cache},
    )
    if kernels not in (None, "cute", "triton"):
        raise typer.BadParameter(f"{kernels!r} is no family of kernels; choose cute or triton")
    if unknown := [name for name in suites or () if name not in SUITES]:
        raise typer.BadParameter(f"{unknown[0]!r} is no suite; choose from {', '.join(SUITES)}")
    if unknown := [name for name in without or () if name not in LIBRARIES]:
        raise typer.BadParameter(f"{unknown[0]!r} is no optional library; choose from {', '.join(LIBRARIES)}")
    try:
        finds = re.compile(pattern).search
    except re.error as error:
        raise typer.BadParameter(f"{pattern!r} is no regular expression: {error}") from None
    chosen = [
        dataclasses.replace(SUITES[name], cases=cases)
        for name in dict.fromkeys(suites or SUITES)
        if (cases := [case for case in SUITES[name].cases if finds(case.name)])
    ]
    if not chosen:
        raise typer.BadParameter(f"no case matches {pattern!r}; --list shows their names")
    if list_only:
        _refuse("--list prints only names", {"--plot": picture, "--from": sources, "--json": json})
        typer.echo("\n".join(f"{suite.name} {case.name}" for suite in chosen for case in suite.cases))
        return
    if ours_only:
        _refuse("--ours-only times no baseline", {"--max-autotune": max_autotune, "--plot": picture, "--from": sources})
        models: dict[str, object] = {f"the suite {x.name}": isinstance(x.cases[0], ModelCase) for x in chosen}
        _refuse("--ours-only leaves out stock, by whose error a model is judged", models)
    _check_outputs([path for path in (json, picture) if path], sources or ())
    if picture:
        _check_can_draw(picture)
    if sources:
        options = {"--jobs": jobs, "--kernels": kernels, "--max-autotune": max_autotune, "--without": without}
        _refuse("--from runs nothing", options | {"--compile-timeout": compile_timeout != Options.compile_seconds})
        _show_saved(sources, chosen, json, picture)
        return
    unwanted = frozenset([*(without or ()), *([] if max_autotune else [MAX_AUTOTUNE])])
    with mock.patch.dict(os.environ, {"CUTLASS_OPS_KERNELS": kernels} if kernels else {}):
        refuse_bad_settings()
        _refuse_without_gpu()
        run = saved.Run(session.this_machine(), session.run(chosen, jobs, json, compile_timeout, unwanted, ours_only))
    if picture and (failure := _draw(picture, chosen, run)):
        if json is None:
            json = Path(tempfile.mkdtemp(prefix="cutlass-ops-bench-")) / "results.json"
            saved.write(json, run.machine, chosen, run.results)
        stop(f"{failure}\nThe results are in {json}; --from reads them.", 1)
    raise typer.Exit(1 if any(result.failure for result in run.results.values()) else 0)


def _refuse(reason: str, options: dict[str, object]) -> None:
    if given := [name for name, value in options.items() if value]:
        raise typer.BadParameter(f"{reason}, so it cannot go with {given[0]}")


def _refuse_without_gpu() -> None:
    if not torch.cuda.is_available():
        stop("The benchmark needs an NVIDIA GPU, and PyTorch sees none. --list, --from and `explain` work without one.")


def _check_can_draw(picture: Path) -> None:
    if picture.suffix.lower() not in plot.FORMATS:
        raise typer.BadParameter(f"--plot takes a name that ends in {' or '.join(plot.FORMATS)}, not {picture.name!r}")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        stop(f"--plot needs matplotlib, which is the extra `plot`: pip install matplotlib ({error})")


def _check_outputs(outputs: Sequence[Path], sources: Sequence[Path]) -> None:
    """Refuses a path that cannot be written, before a run that takes minutes."""
    taken = {path.resolve() for path in sources}
    for path in outputs:
        if path.resolve() in taken:
            raise typer.BadParameter(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
        try:
            if path.exists():
                path.open("ab").close()
            tempfile.TemporaryFile(dir=next(each for each in path.absolute().parents if each.exists())).close()
        except OSError as error:
            stop(f"Cannot write {path}: {error.strerror}")


def _show_saved(sources: Sequence[Path], chosen: Sequence[Suite], json: Path | None, picture: Path | None) -> None:
    try:
        run = saved.read(sources, list(SUITES.values()))
    except ValueError as error:
        stop(str(error))
    if run.unknown:
        typer.echo(f"Left out {len(run.unknown)} saved cases that no suite has, such as {run.unknown[0]}", err=True)
    run = run._replace(results={row.case: row for suite in chosen for row in suite.rows(run.results)})
    if not run.results:
        stop("The files have none of the chosen cases.")
    chosen = [suite for suite in chosen if any(case in run.results for case in suite.cases)]
    report.show(run.machine, chosen, run.results)
    if json:
        saved.write(json, run.machine, chosen, run.results)
    if picture and (failure := _draw(picture, chosen, run)):
        stop(failure, 1)


def _draw(picture: Path, suites: Sequence[Suite], run: saved.Run) -> str | None:
    """Draws the plot, and returns what went wrong, if anything."""
    try:
        plot.draw(picture, run.machine, suites, run.results)
    except Exception as error:  # Whatever it is, the results must outlive it.
        return f"Could not draw {picture}: {error}"
    return None
