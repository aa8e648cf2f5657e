"""`CUTLASS_OPS=1`, in scripts that never name the package.

Most cases need no more of torch than its loading of entry points, and get a stand-in that imports in no time.
"""

import os
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NO_GRAPH = "no graph reached cutlass_ops"
STAND_IN = {
    "torch/__init__.py": """
        from importlib.metadata import entry_points

        for point in entry_points(group="torch.backends", name="cutlass_ops"):
            point.load()()
    """,
    "torch/_inductor/__init__.py": "",
    "torch/_inductor/compile_fx.py": "compile_fx = lambda graph: f'compiled {graph}'",
}
COMPILE = "from torch._inductor.compile_fx import compile_fx; print(compile_fx('one'), compile_fx('two'))"
GETS_A_GRAPH = "import torch, sys; sys.modules['cutlass_ops.utils.notice'].settle()"


@pytest.fixture
def run(tmp_path):
    """Runs a script outside the checkout, with the entry points of pyproject.toml installed. Returns both outputs."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch.backends"]
    installed = {
        "cutlass_ops-0.dist-info/METADATA": "Name: cutlass-ops\nVersion: 0\n",
        "cutlass_ops-0.dist-info/entry_points.txt": f"[torch.backends]\ncutlass_ops = {points['cutlass_ops']}\n",
    }

    def run(script, files=STAND_IN, status=0, **variables):
        for name, text in (installed | files | {"script.py": script}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        environment = {name: value for name, value in os.environ.items() if "CUTLASS_OPS" not in name}
        environment |= {"PYTHONPATH": str(ROOT), "CUTLASS_OPS": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
        command = [sys.executable, "script.py"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
        assert done.returncode == status, done.stderr
        return done.stdout, done.stderr

    return run


def test_with_torch_itself_nothing_loads_until_a_graph_comes_and_that_is_routed(run):
    script = """
        import sys
        import torch

        print(*sorted(name for name in sys.modules if name.startswith(("cutlass", "triton", "torch._dynamo", "rich"))))
        cause = sys.modules["cutlass_ops.utils.notice"]._likely_cause
        layer = lambda x, w: torch.relu(x @ w.T)
        x, w = torch.randn(4, 64, dtype=torch.bfloat16), torch.randn(32, 64, dtype=torch.bfloat16)

        print(cause(0))
        torch.compile(layer)
        print(cause(0))
        torch.compile(layer, backend="eager")(x, w)
        print(cause(0))
        print(cause(1))

        torch.testing.assert_close(torch.compile(layer)(x, w), layer(x, w))
        print(sys.modules["cutlass_ops"].mm.__name__)
    """
    output, log = run(script, files={}, CUTLASS_OPS_ROUTE="always", TORCH_LOGS="output_code")

    loaded, never_compiled, never_called, other_backend, too_late, op = output.splitlines()
    assert loaded.split() == [f"cutlass_ops.{name}" for name in ("startup", "utils", "utils.imports", "utils.notice")]
    assert "nothing called torch.compile" in never_compiled
    assert "torch.compile(model).generate(...)" in never_called
    assert "a backend other than Inductor" in other_backend
    assert "torch.compiler.reset()" in too_late
    assert op == "mm"
    assert "extern_kernels.cutlass_ops_mm(" in log
    assert NO_GRAPH not in log


@pytest.mark.parametrize("value", ["", "0"])
def test_off_it_leaves_no_trace(run, value):
    script = """
        import os, sys
        before = dict(os.environ), list(sys.meta_path)
        import torch
        print(before == (dict(os.environ), sys.meta_path), "cutlass_ops" in sys.modules)
    """
    assert run(script, CUTLASS_OPS=value) == ("True False\n", "")


def test_another_value_costs_one_warning(run):
    script = "import subprocess, sys, torch; subprocess.run([sys.executable, '-c', 'import torch'], check=True)"
    assert run(script, CUTLASS_OPS="yes") == ("", "CUTLASS_OPS is 'yes', which turns nothing on; it must be 0 or 1.\n")


def test_a_package_that_fails_to_load_costs_one_warning(run):
    output, log = run(COMPILE)  # The stand-in has nothing that the package needs.

    assert output == "compiled one compiled two\n"
    (line,) = log.splitlines()
    assert line.startswith("CUTLASS_OPS=1 has no effect, as cutlass_ops failed to load: ImportError")


def test_once_cancelled_it_loads_nothing(run):
    script = f"import sys, torch; sys.modules['cutlass_ops.startup'].cancel(); {COMPILE}"

    assert "failed to load" not in run(script)[1]


def test_a_torch_that_compiles_some_other_way_costs_one_warning(run):
    _, log = run("import torch._inductor.compile_fx", STAND_IN | {"torch/_inductor/compile_fx.py": ""})

    (line,) = log.splitlines()
    assert line.endswith("torch._inductor.compile_fx has no compile_fx")


@pytest.mark.parametrize(
    ("script", "variables", "cause"),
    [
        ("import torch", {}, "Most likely nothing called torch.compile.\n"),
        ("import torch, sys; sys.modules['transformers'] = sys", {}, 'cache_implementation="static"'),
        ("import torch", {"TORCH_COMPILE_DISABLE": "1"}, "TORCH_COMPILE_DISABLE=1 turns torch.compile off"),
    ],
    ids=["no-compile", "transformers", "disabled"],
)
def test_no_graph_is_told_at_exit_with_its_cause(run, script, variables, cause):
    output, log = run(script, **variables)

    assert output == ""
    assert log.startswith("CUTLASS_OPS=1 was set") and log.count(NO_GRAPH) == 1
    assert cause in log


def test_a_job_of_many_processes_is_told_once(run):
    script = """
        import multiprocessing, os, subprocess, sys
        import torch

        if __name__ == "__main__":
            subprocess.run([sys.executable, "-c", "import torch"], check=True)
            worker = multiprocessing.get_context("spawn").Process()
            worker.start()
            worker.join()
            if os.fork():
                os.wait()
    """
    assert run(script)[1].count(NO_GRAPH) == 1


def test_a_launcher_is_quiet_if_its_child_got_a_graph(run, tmp_path):
    (tmp_path / "scratch").mkdir()
    script = f"import subprocess, sys, torch; subprocess.run([sys.executable, '-c', {GETS_A_GRAPH!r}], check=True)"

    assert run(script, TMPDIR=str(tmp_path / "scratch")) == ("", "")
    assert not list((tmp_path / "scratch").iterdir())


def test_a_crash_keeps_the_last_word(run):
    assert run("import torch; raise KeyError('theirs')", status=1)[1].endswith("KeyError: 'theirs'\n")
