import dataclasses
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.runtime import cache, compiler
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig, GemmSpec
from tests.kernels.cases import BF16, E4M3

SPEC = GemmSpec(GemmConfig(8, 64, 4, consumers=1, swap=True), E4M3, E4M3, Epilogue(BF16, scaled=True), False, False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def compiled(monkeypatch):
    """The specs that reach the compiler, which is replaced by a stand-in."""
    specs = []

    def write(spec, path):
        specs.append(spec)
        path.write_text(repr(spec))

    monkeypatch.setattr(compiler, "_compile", write)
    return specs


def python(code):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)


def test_a_kernel_is_compiled_once(compiled):
    assert compiler.build(SPEC) == compiler.build(dataclasses.replace(SPEC))
    assert compiled == [SPEC]


@pytest.mark.parametrize(
    "change",
    [
        {"b": torch.float8_e5m2},
        {"aligned_out": True},
        {"promote": True},
        {"epilogue": Epilogue(BF16, scaled=True, bias=torch.float16)},
        {"config": dataclasses.replace(SPEC.config, read_once=True)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_part_of_a_spec_is_in_the_key(compiled, change):
    assert compiler.build(SPEC) != compiler.build(dataclasses.replace(SPEC, **change))


@pytest.mark.parametrize("target", ["cutlass.__version__", "tvm_ffi.__version__"])
def test_the_toolchain_is_in_the_key(compiled, monkeypatch, target):
    before = compiler.build(SPEC)
    monkeypatch.setattr(target, "0")

    assert compiler.build(SPEC) != before


def test_the_source_is_in_the_key(compiled, monkeypatch, tmp_path):
    source = tmp_path / "source/sm90/mainloop.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "source/runtime/cache.py"))
    monkeypatch.setattr(cache, "source_digest", cache.source_digest.__wrapped__)
    paths = set()
    for text in ("one", "two", "one"):
        source.write_text(text)
        paths.add(compiler.build(SPEC))

    assert len(paths) == 2


@pytest.mark.parametrize("damage", [lambda code: b"", lambda code: code[:-40], lambda code: b"x" + code[1:]])
def test_a_damaged_entry_is_rebuilt(compiled, damage):
    path = compiler.build(SPEC)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))

    assert compiler.build(SPEC).read_bytes() == whole
    assert len(compiled) == 2


def test_a_failed_build_leaves_no_entry(folder):
    def fail(path):
        path.write_text("half")
        raise RuntimeError("no")

    with pytest.raises(RuntimeError, match="no"):
        cache.entry("kernel", "", fail)

    assert not list(folder.rglob("*.o"))


def test_threads_that_race_compile_once():
    builds = []

    def build(path):
        builds.append(path)
        time.sleep(0.2)
        path.write_text("code")

    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: cache.entry("kernel", "", build), range(4)))

    assert len(paths) == len(builds) == 1


def test_processes_that_race_compile_once_and_both_load():
    code = (
        "from tests.kernels.test_cache import SPEC, compiler\n"
        "real = compiler._compile\n"
        "compiler._compile = lambda *args: (print('compiled'), real(*args))\n"
        "print(callable(compiler.load(SPEC)))"
    )
    lines = [line for process in [python(code), python(code)] for line in process.communicate()[0].split()]

    assert sorted(lines) == ["True", "True", "compiled"]


def test_a_folder_that_cannot_be_written_costs_a_warning(compiled, folder, monkeypatch, caplog):
    (folder / "file").touch()
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(folder / "file/cache"))

    assert compiler.build(SPEC).exists()
    assert "CUTLASS_OPS_CACHE_DIR" in caplog.text


def test_the_dsl_is_not_imported_to_choose_a_config():
    code = (
        "import sys, cutlass_ops\n"
        "from cutlass_ops.kernels.runtime import dispatch, target\n"
        "card = target.named_target('sm90')\n"
        "modules = {op: dispatch.kernel_module(op, card) for op in dispatch.OPS}\n"
        "modules['scaled_mm'].describe(card, 1, 4096, 4096, True)\n"
        "print('cutlass' in sys.modules)"
    )

    assert python(code).communicate()[0].strip() == "False"


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_new_batch_size_compiles_nothing(cuda):
    from cutlass_ops import scaled_mm
    from tests.helpers import scaled_mm_inputs

    scaled_mm(**scaled_mm_inputs(33, 512, 512, cuda))
    loaded = compiler.load.cache_info().misses
    for m in (34, 47, 64):
        scaled_mm(**scaled_mm_inputs(m, 512, 512, cuda))

    assert compiler.load.cache_info().misses == loaded
