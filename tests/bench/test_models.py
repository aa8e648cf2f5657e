"""Whole-model cases, on a toy workload."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from cutlass_ops.bench import profiling, session
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.harness import Options
from cutlass_ops.bench.profiling import PROFILED_STEPS, Launch
from cutlass_ops.bench.suites import model
from cutlass_ops.bench.workloads import Setup
from cutlass_ops.lowering.inspection import counts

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

    def time(self, filled):
        return self.answer("time", {"whole": (MICROSECONDS | AUTOTUNED)[self.name] / 1e6, "host": 1e-6})

    def peak_bytes(self, filled):
        return self.answer("peak_bytes", 2**20 * (MICROSECONDS | AUTOTUNED)[self.name])

    def profile(self, filled):
        return self.answer("profile", [Launch(50 * step, 4, "nvjet") for step in range(PROFILED_STEPS)])

    def park(self):
        self.parked = True

    def wake(self, filled):
        self.parked = False


@dataclass(frozen=True)
class ToyCase(model.Prefill):
    """`model` names the variant that has the fault in `weights`."""

    tokens: int = 8

    step = Toy

    @property
    def setup(self):
        return Setup({self.model: self.weights}, "bf16", 1, 8, "cpu")

    def length(self):
        return self.tokens

    def checks_warm_start(self):
        return True


@pytest.fixture
def run(log, monkeypatch):
    def run(cases, compiled=0, loaded=1, seconds=60, unwanted=Options.unwanted):
        counted = dict(graphs_compiled=compiled, graphs_loaded=loaded, cuda_graphs_skipped=0)
        monkeypatch.setattr(counts, "compiler_counts", partial(dict, counted))
        return list(session.run([Suite("toy", "", [Target("all", cases)])], 3, None, seconds, unwanted).values())

    return run


def test_cases_that_differ_in_their_length_alone_compile_once(run, log):
    short, long = run([ToyCase("ours", "none", 4), ToyCase("ours", "none", 8)])
    assert (short.ratio(), long.ratio()) == pytest.approx((3, 3))
    assert [event.what for event in log].count("_first_step") == 3  # ours, its warm start, and stock


def test_a_decode_step_must_use_a_kernel_of_ours(run, monkeypatch):
    monkeypatch.setattr(model.DecodeStep, "step", Toy)
    assert run([model.DecodeStep("llama", "fp8", 1, 8)])[0].failure == "no kernel of ours ran"


def test_a_failure_costs_its_own_figure_alone(run):
    faults = [("ours", "none"), ("ours", "wrong"), ("ours", "outputs"), ("stock", "outputs"), ("ours", "profile")]
    good, wrong, ours_raised, stock_raised, unprofiled = run([ToyCase(*fault) for fault in faults])

    assert (good.failure, good.ratio(), good.ratio(figure="peak_MiB")) == (None, 3, 3)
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
    assert unprofiled.left_out == {"ours": "failed in profile: no profile today"}


def test_max_autotune_is_one_more_column_if_it_is_right(run):
    good, wrong, raised = run([ToyCase("max_autotune", fault) for fault in ("none", "wrong", "outputs")], unwanted=())
    assert (good.ratio(), good.ratio("max_autotune"), good.optional_baselines) == (3, 2, ["max_autotune"])
    for result, reason in ((wrong, "wrong result"), (raised, "failed in compiling")):
        assert (result.failure, result.microseconds) == (None, MICROSECONDS)
        assert result.left_out["max_autotune"].startswith(reason)


def test_nothing_is_judged_without_float32_or_past_the_deadline(run):
    (unjudged,) = run([ToyCase("float32", "outputs")])
    assert "float32" in unjudged.failure
    assert unjudged.details["wall_microseconds"] == MICROSECONDS
    (late,) = run([ToyCase("ours", "none")], seconds=0)
    assert "no time was left" in late.failure


@pytest.mark.parametrize("compiled, loaded, met", [(0, 1, True), (1, 1, False), (0, 0, False)])
def test_a_warm_start_must_load_every_graph(run, compiled, loaded, met, capsys):
    (result,) = run([ToyCase("ours", "none")], compiled, loaded)
    targets = [replace(target, cases=[result.case]) for target in model.DECODE.targets[-3:]]
    assert [target.score({result.case: result}).met for target in targets] == [True, None, met]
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
    shortest = model.DecodeStep("llama", "bf16", 1, 2048).shortest_kv_copy()
    assert profiling.kind_of(Launch(0, duration, kernel), shortest) == kind


def test_time_that_kernels_share_counts_once():
    launches = [Launch(0, 10, "nvjet"), Launch(2, 12, "cutlass_ops_mask_plan"), Launch(3, 1, "x"), Launch(16, 1, "x")]
    expected = {"matmuls": 10, "attention": 4, "KV_copies": 0, "small_kernels": 1, "gaps": 5}
    assert profiling.by_kind(launches, 1, 20, 100) == expected
