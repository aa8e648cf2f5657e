"""`--plot` and `--from`, on made-up times."""

import importlib.util
import json
import re
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from cutlass_ops.bench import plot, saved, session
from cutlass_ops.bench.cases import Result
from cutlass_ops.bench.harness import Harness
from cutlass_ops.bench.suites import SUITES
from tests.bench.test_command import bench

MACHINE = {"GPU": "Made-up $X$ <100>", "kernels": "cute", "torch": "2.11"}
INT8 = SUITES["int8"].cases[1:4]  # the cases of its one goal

draws = pytest.mark.skipif(importlib.util.find_spec("matplotlib") is None, reason="needs matplotlib")


def made_up(cases, ratio):
    times = {"ours": 10.0, "cudnn": 10.0 * ratio, "dense": 1.0, "stacked": 1.0, "quack": 2.0}
    figures = {"peak_MiB": {"ours": 1.0, "cudnn": 77.0}}
    return {
        case: Result(case, times, ["cudnn"], ["quack"], figures, {"x": "y"}, "a note", None, {"more": 1})
        for case in cases
    }


def test_a_goal_over_an_optional_baseline_gets_a_bar_and_one_for_the_worst_case_does_not():
    results = {case: Result(case, {"ours": 1.0, "humming": 2.0}, [], ["humming"]) for case in SUITES["large"].cases}
    assert [bar[:2] for bar in plot.bars(SUITES["large"], results)] == [
        ("int4 over Humming, held out", pytest.approx(2))
    ]


def save(name, results, machine=MACHINE):
    saved.write(Path(name), machine, list(SUITES.values()), results)


def texts(name):
    return [node.text for node in ElementTree.parse(name).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def runs(monkeypatch):
    """A card on which the int8 suite takes no time. Lists the options of each run."""
    seen = []

    def run(harness, cases, say):
        seen.append(harness.options)
        yield from made_up(cases, 2).values()

    monkeypatch.setattr(Harness, "run", run)
    monkeypatch.setattr(Harness, "start", lambda harness, environment: None)
    monkeypatch.setattr("cutlass_ops.bench.harness.forced_kernels", dict)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(session, "this_machine", lambda: MACHINE)
    return seen


def test_results_come_back_as_they_were_saved():
    results = made_up(INT8[:2], 2) | {INT8[2]: Result(INT8[2], {}, [], [], failure="crashed")}
    save("a.json", results)
    assert saved.read([Path("a.json")], list(SUITES.values())) == (MACHINE, results, [])


@draws
def test_runs_are_merged_by_case_and_the_last_counts():
    save("a.json", made_up(INT8[:2], 8))
    save("b.json", made_up(INT8[1:], 1))
    result = bench("--from", "a.json", "--from", "b.json", "--json", "both.json", "--plot", "new/speed.svg")
    assert result.exit_code == 0, result.output
    goal = json.loads(Path("both.json").read_text())["suites"]["int8"]["targets"][0]
    assert (goal["value"], goal["met"]) == (pytest.approx(2), True)
    assert {"Speed-up of cutlass-ops on Made-up $X$ <100>", "symmetric", "2.00×", "1×"} <= set(texts("new/speed.svg"))


@draws
def test_a_file_without_the_newer_fields_or_with_a_case_that_is_gone_is_read():
    rows = [
        {"name": name, "microseconds": {"ours": 1, "compiled": 3}, "rivals": ["compiled"], "failure": None}
        for name in (INT8[0].name, "gone")
    ]
    Path("old.json").write_text(json.dumps({"machine": MACHINE, "suites": {"int8": {"cases": rows}}}))
    result = bench("--from", "old.json", "--plot", "speed.svg")
    assert "such as int8 gone" in result.output
    assert "3.00× (1 of 3 cases)" in texts("speed.svg")


@draws
def test_every_suite_has_bars_of_speed_over_a_baseline_alone_in_a_small_and_repeatable_file():
    results = made_up([case for suite in SUITES.values() for case in suite.cases], 1.25)
    for name in ("a.svg", "b.svg"):
        plot.draw(Path(name), MACHINE, list(SUITES.values()), results)
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes()
    assert Path("a.svg").stat().st_size < 60_000
    assert {text for text in texts("a.svg") if re.match(r"\d+\.\d\d×", text)} == {"1.25×"}
    names = [text for text in texts("a.svg") if text in SUITES]
    assert names[:4] == ["chat", "generate", "model", "prefill"]
    assert set(SUITES) - set(names) == {"packed", "checkpoints", "latent"}  # No goal is over these baselines.


@draws
def test_a_run_draws_a_png_and_takes_its_choice_of_baselines(runs):
    assert bench("int8", "--plot", "speed.PNG").exit_code == 0
    assert Path("speed.PNG").read_bytes().startswith(b"\x89PNG")
    assert bench("int8", "--max-autotune", "--without", "quack").exit_code == 0
    assert [options.unwanted for options in runs] == [{"max_autotune"}, {"quack"}]


@draws
def test_the_results_outlive_a_plot_that_fails(runs, monkeypatch):
    monkeypatch.setattr(plot, "_figure", lambda *arguments: 1 / 0)
    result = bench("int8", "--plot", "speed.svg")
    assert (result.exit_code, Path("speed.svg").exists()) == (1, False)
    assert "Could not draw speed.svg: division by zero" in result.output
    assert "2.00×" in bench("--from", re.search("results are in (.*);", result.output)[1]).output


def test_without_matplotlib_nothing_runs(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = bench("int8", "--plot", "speed.svg")
    assert (result.exit_code, runs) == (2, [])
    assert "pip install matplotlib" in result.output


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("int8 --plot speed.pdf", "ends in .svg or .png"),
        ("int8 --plot a.json/speed.svg", "Cannot write a.json/speed.svg: Not a directory"),
        ("int8 --json a.json/b.json", "Cannot write"),
        ("int8 --plot x.svg --json x.svg", "named twice"),
        ("int8 --plot x.svg --list", "cannot go with --plot"),
        ("int8 --without cublas", "'cublas' is no optional library"),
        ("--from a.json --json a.json", "named twice"),
        ("--from a.json --max-autotune", "cannot go with --max-autotune"),
        ("--from a.json matmul", "none of the chosen cases"),
        ("--from a.json --from h200.json", "h200.json has GPU H200"),
        ("--from missing.json", "cannot read missing.json"),
        ("--from cut.json", "cut.json is not what `bench --json` writes"),
        ("--from other.json", "it lacks 'machine'"),
        ("--from zero.json", "no positive number"),
    ],
)
def test_bad_input_is_explained_before_anything_runs(arguments, message, runs):
    save("a.json", made_up(INT8, 2))
    save("h200.json", made_up(INT8, 2), MACHINE | {"GPU": "H200"})
    good = Path("a.json").read_text()
    for name, text in dict(cut=good[:99], other="{}", zero=good.replace('"ours": 10.0', '"ours": 0')).items():
        Path(f"{name}.json").write_text(text)
    result = bench(*arguments.split())
    assert (result.exit_code, runs) == (2, [])
    assert message in result.output
