"""The runner of whole-model cases, on a toy workload whose processes are played by this one."""

import json
import threading
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from cutlass_ops.bench import breakdown, model, model_runner, session, variant
from cutlass_ops.bench.breakdown import Launch
from cutlass_ops.bench.cases import Limits, Suite, Target
from cutlass_ops.bench.team import ModelCase
from cutlass_ops.bench.workload import PROFILED_STEPS, Setup
from cutlass_ops.lowering.inspection import counts
from cutlass_ops.utils.worker import WorkerError

MICROSECONDS = {"ours": 10.0, "stock": 30.0}
AUTOTUNED = {"max_autotune": 20.0}


class Toy:
    def __init__(self, setup, name):
        self.name, self.fault = name, setup.config.get(name)
        self.parked = False

    def answer(self, method, value):
        assert not self.parked
        if self.fault == method:
            raise RuntimeError(f"no {method} today")
        return value

    def outputs(self, filled):
        error = 0.5 if self.fault == "wrong" else 0.0 if self.name == "float32" else 0.01
        return self.answer("outputs", torch.full((2, 4), filled * (1 + error)))

    def time_steps(self, filled):
        return self.answer("time_steps", ((MICROSECONDS | AUTOTUNED)[self.name], 1.0))

    def peak_bytes(self, filled):
        return self.answer("peak_bytes", 2**20 * (MICROSECONDS | AUTOTUNED)[self.name])

    def profile(self, filled):
        return self.answer("profile", [Launch(50 * step, 4, "nvjet") for step in range(PROFILED_STEPS)])

    def park(self):
        self.parked = True

    def wake(self):
        self.parked = False


@dataclass(frozen=True)
class ToyCase(ModelCase):
    who: str
    fault: str

    workload = Toy
    checks_warm_start = True

    @property
    def setup(self):
        return Setup({self.who: self.fault}, "bf16", 1, 8, "cpu")


class InThisProcess:
    turn = threading.Lock()

    def __init__(self, environment):
        self.workloads, self.is_alive = [], True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def call(self, function, *args, timeout):
        with self.turn:
            variant._workloads[:] = self.workloads
            try:
                return function(*args)
            except RuntimeError as error:
                raise WorkerError(str(error)) from None
            finally:
                self.workloads, variant._workloads[:] = list(variant._workloads), []

    def close(self):
        self.is_alive = False


@pytest.fixture
def run(monkeypatch):
    for module in (variant, model_runner):
        monkeypatch.setattr(module, "Worker", InThisProcess)
        monkeypatch.setattr(module, "release_memory", lambda: None)

    monkeypatch.setattr(model_runner, "_import_transformers", lambda: None)

    def run(cases, compiled=0, loaded=1, seconds=60, unwanted=Limits.unwanted):
        counted = dict(graphs_compiled=compiled, graphs_loaded=loaded, cuda_graphs_skipped=0)
        monkeypatch.setattr(counts, "compiler_counts", partial(dict, counted))
        return list(model_runner.run_models(cases, Limits(3, seconds, unwanted), lambda status: None))

    return run


def test_a_failure_costs_its_own_figure_alone(run):
    faults = [("ours", "none"), ("ours", "wrong"), ("ours", "outputs"), ("stock", "outputs"), ("ours", "profile")]
    good, wrong, ours_raised, stock_raised, unprofiled = run([ToyCase(*fault) for fault in faults])

    assert (good.failure, good.ratio(), good.figure_ratio("peak_MiB")) == (None, 3, 3)
    assert (good.figures["matmuls"], good.figures["gaps"]) == ({"ours": 4, "stock": 4}, {"ours": 6, "stock": 26})

    assert wrong.failure.startswith("wrong result")
    assert (wrong.ratio(), wrong.microseconds) == (None, {"stock": 30})
    assert wrong.details["wall_microseconds"] == MICROSECONDS
    assert [launch["kernel"] for launch in wrong.details["timeline"]["ours"]] == ["nvjet"]

    assert ours_raised.failure == "ours failed in compiling: no outputs today"
    assert ours_raised.microseconds == {"stock": 30}
    assert stock_raised.failure.startswith("stock failed")
    assert stock_raised.details["wall_microseconds"] == {"ours": 10}

    assert (unprofiled.ratio(), unprofiled.figures["matmuls"]) == (3, {"stock": 4})
    assert "ours failed in profile" in unprofiled.note


def test_max_autotune_is_one_more_column_if_it_is_right(run):
    good, wrong, raised = run([ToyCase("max_autotune", fault) for fault in ("none", "wrong", "outputs")], unwanted=())
    assert (good.ratio(), good.ratio("max_autotune"), good.optional_rivals) == (3, 2, ["max_autotune"])
    for result, doing in ((wrong, "the check"), (raised, "compiling")):
        assert (result.failure, result.microseconds) == (None, MICROSECONDS)
        assert f"max_autotune failed in {doing}" in result.note


def test_nothing_is_judged_without_float32_or_past_the_deadline(run):
    (unjudged,) = run([ToyCase("float32", "outputs")])
    assert "float32" in unjudged.failure
    assert unjudged.details["wall_microseconds"] == MICROSECONDS
    (late,) = run([ToyCase("ours", "none")], seconds=0)
    assert "no time was left" in late.failure


@pytest.mark.parametrize("compiled, loaded, met", [(0, 1, True), (1, 1, False), (0, 0, False)])
def test_a_warm_start_must_load_every_graph(run, compiled, loaded, met, tmp_path, capsys):
    targets = [Target("speed", lambda case: True), *model.SUITE.targets[-3:]]
    suite = Suite("toy", "", lambda cases, *_: run(cases, compiled, loaded), [ToyCase("ours", "none")], targets)
    session.run([suite], 2, tmp_path / "results.json")
    saved = json.loads((tmp_path / "results.json").read_text())["suites"]["toy"]
    assert [target["met"] for target in saved["targets"]] == [None, True, None, met]
    assert "KV copies" in capsys.readouterr().out


@pytest.mark.parametrize(
    "kernel, duration, kind",
    [
        ("cutlass_ops_sm90_gemm_64x16x8_swap_once_kernel", 20, "matmuls"),
        ("nvjet_tst_64x8_64x16_2x1_v_bz_TNT", 20, "matmuls"),
        ("_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversal", 20, "matmuls"),
        ("cutlass_ops_sm90_decode_8x128_kernel", 20, "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", 20, "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_clone_expand_4", 30, "KV_copies"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_clone_expand_2", 2, "small_kernels"),
        ("cutlass_ops_quantize_kernel_gemm_arguments", 20, "small_kernels"),
        ("Memcpy DtoD (Device -> Device)", 2, "small_kernels"),
    ],
)
def test_kernels_are_told_apart(kernel, duration, kind):
    shortest = model.Step("llama", "bf16", 1, 2048).shortest_kv_copy
    assert breakdown.kind_of(Launch(0, duration, kernel), shortest) == kind


def test_time_that_kernels_share_counts_once():
    launches = [Launch(0, 10, "nvjet"), Launch(2, 12, "cutlass_ops_mask_plan"), Launch(3, 1, "x"), Launch(16, 1, "x")]
    expected = {"matmuls": 10, "attention": 4, "KV_copies": 0, "small_kernels": 1, "gaps": 5}
    assert breakdown.by_kind(launches, 1, 20, 100) == expected
