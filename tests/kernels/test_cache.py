import contextlib
import dataclasses
import errno
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from cutlass_ops.kernels.gemm.cute.spec import Variant
from cutlass_ops.kernels.gemm.epilogue.bias import Bias
from cutlass_ops.kernels.runtime import cache, compiler
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig
from cutlass_ops.kernels.sm90.gemm.heuristics import specify
from tests.kernels.cases import E4M3

SPEC = specify(Variant.usual(E4M3), GemmConfig(8, 64, 4, consumers=1, swap=True))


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
        {"epilogue": Variant.usual(E4M3, Bias(torch.float16)).epilogue},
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


def write_code(path):
    path.write_bytes(b"code" * 1024)


def holds_code(path):
    return path.read_bytes().startswith(b"code" * 1024)


def forked(function, *args):
    """A process that starts at once, with nothing to import."""
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def test_a_read_only_folder_serves_what_it_has_and_takes_nothing_new(monkeypatch):
    def read():
        if os.getuid() == 0:  # Root may write anywhere.
            os.setuid(65534)
        assert cache.entry("kept", "", None) == kept
        assert holds_code(cache.entry("new", "", write_code))

    with tempfile.TemporaryDirectory(dir="/tmp") as shared:  # Other users may be shut out of TMPDIR.
        monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", f"{shared}/cache")
        monkeypatch.setattr(cache, "_stand_in", lambda *_: stand_in)
        kept, stand_in = cache.entry("kept", "", write_code), tempfile.TemporaryDirectory(dir=shared)
        os.chmod(stand_in.name, 0o777)
        for path in (kept, *kept.parents[:3]):
            path.chmod(0o555)
        before = sorted(kept.parent.iterdir())

        assert exit_code(forked(read)) == 0
        assert sorted(kept.parent.iterdir()) == before


@pytest.mark.parametrize("room", [0, 100, 4096], ids=["no room", "room for a part", "no room for the digest"])
def test_a_full_folder_costs_a_warning_and_keeps_no_part(folder, monkeypatch, caplog, room):
    write = Path.write_bytes

    def write_what_fits(path, data):
        if not path.is_relative_to(folder) or len(data) <= room:
            return write(path, data)
        write(path, data[:room])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_what_fits)

    assert all(holds_code(cache.entry(name, "", write_code)) for name in ("first", "second"))
    assert caplog.text.count("No space left") == 1
    assert [path for path in folder.glob("kernels/*") if path.suffix != ".lock"] == []


def test_with_no_room_anywhere_the_error_names_the_folder(folder):
    def build():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(OSError, match=f"(?s)too large.*{folder}.*CUTLASS_OPS_CACHE_DIR"):
            cache.entry("kernel", "", write_code)
        cache._stand_in(folder / "kernels", os.strerror(errno.EFBIG)).cleanup()

    assert exit_code(forked(build)) == 0
    assert not list(folder.rglob("*.o"))


@pytest.mark.parametrize("suffix", [".o", ".lock"])
def test_a_folder_in_the_place_of_a_file_is_worked_around(suffix):
    path = cache.entry("kernel", "", write_code)
    path.unlink()
    path.with_suffix(suffix).unlink(missing_ok=True)
    path.with_suffix(suffix).mkdir()

    assert holds_code(cache.entry("kernel", "", write_code))


def test_a_lock_that_is_never_released_only_delays(monkeypatch):
    monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.1)
    path = cache.entry("kernel", "", write_code)
    path.unlink()

    with FileLock(path.with_suffix(".lock")):
        assert cache.entry("kernel", "", write_code) == path
    assert holds_code(path)


def test_eight_processes_share_a_folder_and_one_is_killed_as_it_writes(folder):
    names = [f"kernel{i}" for i in range(6)]
    is_writing = multiprocessing.get_context("fork").Event()

    def hang(path):
        path.write_bytes(b"half")
        is_writing.set()
        time.sleep(60)

    def build(path):
        tempfile.mkstemp(prefix="built", dir=folder)
        time.sleep(0.05)
        write_code(path)

    def work(first):
        assert all(holds_code(cache.entry(name, "", build)) for name in names[first:] + names[:first])

    with contextlib.ExitStack() as stack:
        doomed = forked(cache.entry, names[0], "", hang)
        stack.callback(doomed.kill)
        assert is_writing.wait(60)
        others = [forked(work, i % len(names)) for i in range(7)]
        time.sleep(0.5)
        assert all(process.is_alive() for process in others)  # They wait for its lock.

    assert [exit_code(process) for process in (doomed, *others)] == [-9] + [0] * 7
    assert len(list(folder.glob("built*"))) == len(names)
    assert [path.suffix for path in folder.glob("kernels/*") if path.suffix != ".lock"] == [".o"] * len(names)


def test_threads_that_race_to_compile_and_load_get_one_function():
    code = (
        "from tests.kernels.test_cache import SPEC, ThreadPoolExecutor, compiler, dataclasses\n"
        "specs = [SPEC, dataclasses.replace(SPEC, promote=True)] * 3\n"
        "print(len(set(map(id, list(ThreadPoolExecutor(6).map(compiler.load, specs))))))"
    )

    assert python(code).communicate()[0].strip() == "2"


def test_the_dsl_is_not_imported_to_choose_a_config():
    code = (
        "import sys, cutlass_ops\n"
        "from cutlass_ops.kernels.runtime import dispatch, target\n"
        "card = target.named_target('sm90')\n"
        "modules = {op: dispatch.kernel_module(op, card) for op in dispatch.OPS}\n"
        "modules['scaled_mm'].describe(card, op='scaled_mm', m=1, n=4096, k=4096)\n"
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
