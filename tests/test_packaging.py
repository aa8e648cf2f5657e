"""`lowering/` and `kernels/` reach the package through symlinks, which a build could silently drop."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"cutlass_ops": "cutlass_ops", "lowering": "cutlass_ops/lowering", "kernels": "cutlass_ops/kernels"}


def build(hook, source, into):
    script = f"from setuptools import build_meta; build_meta.{hook}({str(into)!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (built,) = into.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of an sdist, as a release is."""
    work = tmp_path_factory.mktemp("build")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, work / "source" / folder, symlinks=True, ignore=shutil.ignore_patterns("*.pyc*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, work / "source")
    shutil.unpack_archive(build("build_sdist", work / "source", work / "sdist"), work / "unpacked")
    (unpacked,) = (work / "unpacked").iterdir()
    return build("build_wheel", unpacked, work / "wheel")


def test_the_wheel_holds_every_module_under_one_name(wheel):
    expected = {
        f"{package}/{path.relative_to(ROOT / folder)}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".html", ".js", ".css", ".typed")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_the_wheels_entry_points_load_from_the_wheel_alone(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    script = (
        "import importlib.metadata, os, sys\n"
        "(installed,) = importlib.metadata.distributions(path=['.'])\n"
        "print(sorted(point.group for point in installed.entry_points if callable(point.load())))\n"
        "files = [getattr(m, '__file__', None) for name, m in sys.modules.items() if name.startswith('cutlass_ops')]\n"
        "assert all(os.path.abspath(file).startswith(os.getcwd()) for file in files if file), files"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "console_scripts" in done.stdout
    assert "torch_dynamo_backends" in done.stdout


def test_kernels_does_not_shadow_the_package_that_transformers_imports():
    assert not (ROOT / "kernels" / "__init__.py").exists()
