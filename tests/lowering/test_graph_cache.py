"""Inductor's and AOTAutograd's caches must hit when nothing has changed, and miss when anything has."""

from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import cutlass_ops
from cutlass_ops.lowering import cache_key
from tests.lowering.helpers import KERNEL_CALL, assert_close_fp32, eager, fp8, linear, run_python


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    for cache in (
        "torch._inductor.codecache.FxGraphCache",
        "torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache",
    ):
        folder = tmp_path / cache.rpartition(".")[2]
        monkeypatch.setattr(f"{cache}._get_tmp_dir", lambda folder=folder: str(folder))


@pytest.fixture(params=["named backend", "enable()"])
def backend(request):
    if request.param == "named backend":
        return "cutlass_ops"
    cutlass_ops.enable()
    return "inductor"


def compile_afresh(backend, fn=linear, **options):
    """Whether the code came from the cache, and whether it calls our kernel."""
    args = fp8(8, 64), fp8(32, 64), torch.tensor(0.5), torch.tensor(0.25)
    torch.compiler.reset()
    counters.clear()
    result, (code,) = run_and_get_code(torch.compile(fn, backend=backend, options=options), *args)
    assert_close_fp32(result, eager(linear, *args))
    return "hit" if counters["inductor"]["fxgraph_cache_hit"] else "miss", KERNEL_CALL in code


def test_settings_and_sources_are_in_the_key(backend, monkeypatch):
    assert compile_afresh(backend) == ("miss", True)
    assert compile_afresh(backend) == ("hit", True)
    with mock.patch.object(cache_key, "_source_hash", return_value="an upgrade"):
        assert compile_afresh(backend) == ("miss", True)
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "reference")
    assert compile_afresh(backend) == ("miss", True)
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "scaled_mm")
    assert compile_afresh(backend) == ("miss", False)
    monkeypatch.delenv("CUTLASS_OPS_DISABLE")
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "never")
    assert compile_afresh(backend) == ("miss", False)


def test_stock_and_routed_code_are_kept_apart():
    assert compile_afresh("inductor") == ("miss", False)
    assert compile_afresh("cutlass_ops") == ("miss", True)
    cutlass_ops.enable()
    assert compile_afresh("inductor") == ("miss", True)
    cutlass_ops.disable()
    assert compile_afresh("inductor") == ("hit", False)


def test_record_with_a_warm_cache(backend):
    compile_afresh(backend)
    args = fp8(8, 64), fp8(32, 64), torch.tensor(0.5), torch.tensor(0.25)

    for _ in range(2):
        torch.compiler.reset()
        with cutlass_ops.record() as report:
            torch.compile(linear, backend=backend)(*args)
        assert len(report.rewrites) == 1 and KERNEL_CALL in report.code

    assert compile_afresh(backend) == ("hit", True)


def test_explain_leaves_nothing_in_the_cache(backend):
    cutlass_ops.explain(linear, fp8(8, 64), fp8(32, 64), torch.tensor(0.5), torch.tensor(0.25))

    assert compile_afresh(backend) == ("miss", True)


def test_users_pass_is_in_the_key():
    class Theirs(CustomGraphPass):
        def __init__(self, version):
            self.version = version

        def __call__(self, graph):
            pass

        def uuid(self):
            return self.version

    passes = [Theirs(1), Theirs(1), Theirs(2), *[lambda graph: None] * 2]
    outcomes = [compile_afresh("cutlass_ops", post_grad_custom_post_pass=theirs)[0] for theirs in passes]

    assert outcomes == ["miss", "hit", "miss", "miss", "miss"]


def test_source_hash_covers_the_ops_the_rewrites_and_the_kernels(monkeypatch):
    read = []
    monkeypatch.setattr(cache_key.Path, "read_bytes", lambda path: read.append(path.as_posix()) or b"")

    cache_key._source_hash.__wrapped__()

    for source in ("ops/scaled_mm.py", "lowering/rewrites/scaled_mm.py", "kernels/sm90/gemm/launch.py"):
        assert any(path.endswith(source) for path in read)


def test_second_process_runs_cached_code(tmp_path):
    """The call by hand comes first, while the second process has not loaded our lowerings."""
    script = """
        import sys, torch, cutlass_ops
        from torch._dynamo.utils import counters
        from torch._inductor import cpu_vec_isa
        from tests.lowering.helpers import assert_close_fp32, eager, linear, matmul_inputs

        cpu_vec_isa.valid_vec_isa_list = list  # Probing the C++ compiler is slow, and no graph here needs it.
        def by_hand(x, w, scale_x, scale_w):
            return cutlass_ops.scaled_mm(x, w.t(), scale_x, scale_w.t(), out_dtype=torch.float32)

        args = matmul_inputs()
        runs = [(by_hand, "inductor"), (linear, "cutlass_ops")]
        for fn, backend in runs if sys.argv[1] == "second" else runs[::-1]:
            assert_close_fp32(torch.compile(fn, backend=backend)(*args), eager(linear, *args))
        print(counters["inductor"]["fxgraph_cache_hit"])
    """

    hits = [run_python(script, turn, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for turn in ("first", "second")]

    assert hits == ["0", "2"]
