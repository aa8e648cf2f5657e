"""Tuning results in compiled graphs, and mode="max-autotune"."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import cutlass_ops
from cutlass_ops import tuning
from cutlass_ops.kernels.runtime import tuned, tuning_file
from cutlass_ops.lowering import autotune, cache_key
from cutlass_ops.tuning import timing
from cutlass_ops.tuning.tuner import Tuner
from tests.lowering.helpers import KERNEL_CALL, half, only_reason, routed, run_pass, without_codegen

MM = "mm m=16 n=64 k=1024"


@pytest.fixture
def max_autotune():
    with config.patch(max_autotune=True):
        yield


def linear(rows=16, fn=F.linear, **options):
    x, w = half(rows, 1024), half(64, 1024)
    result, report = run_pass(fn, x, w, **options)
    torch.testing.assert_close(result, fn(x, w), atol=2**-6, rtol=2**-6)
    return report


def with_relu(x, w):
    return F.linear(x, w).relu()


def test_other_modes_time_nothing(card):
    assert routed(linear()) == [("mm",)]
    assert not card.timings and not tuning_file.folder().exists()


def test_where_stock_won_it_stays_and_explain_says_so(card, tune):
    card.times["stock"] = 8
    tune(MM)
    reason = "tuning found stock faster on this card: 8.0 µs against our 10.0 µs"

    assert only_reason(linear()) == reason
    assert only_reason(cutlass_ops.explain(F.linear, half(16, 1024), half(64, 1024), target="sm90")) == reason
    assert routed(linear(8)) == [("mm",)]
    assert routed(linear(fn=with_relu)) == [("mm", "relu")]


def test_route_always_overrules_a_result(card, tune, monkeypatch):
    card.times["stock"] = 8
    tune(MM)
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")

    assert routed(linear()) == [("mm",)]


def test_where_ours_won_it_overrules_the_usual_rule(card, tune):
    assert "cuBLAS is as fast" in only_reason(linear(300))
    card.times["stock"] = 12
    tune("mm m=300 n=64 k=1024")

    assert routed(linear(300)) == [("mm",)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_max_autotune_tunes_the_fused_call_once(card, max_autotune, dynamic):
    best = "sm90_gemm_32x64x18_swap_once"
    card.times[best] = 5
    state = torch.get_rng_state()

    _, report = run_pass(with_relu, torch.ones(16, 1024).bfloat16(), torch.ones(64, 1024).bfloat16(), dynamic=dynamic)

    assert card.launched[-1] == best and report.rewrites[0].kernel.endswith(f", tuned to {best}")
    assert card.stored("configs")[-1]["call"] == "mm a=bfloat16[16, 1024] b=bfloat16[1024, 64] relu"
    assert card.stored("routes")[0]["for"]["epilogue"] is True
    assert torch.equal(torch.get_rng_state(), state)
    card.timings.clear()
    as_a_new_process()
    linear(fn=with_relu)
    assert not card.timings and card.launched[-1] == best


def as_a_new_process():
    tuning.reload()
    autotune._tuner = Tuner()


def test_max_autotune_tunes_decode(card, max_autotune):
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)

    card.times["split4"] = 5

    _, report = run_pass(attend, half(2, 4, 1, 64), half(2, 2, 512, 64), torch.rand(2, 1, 1, 512) < 0.5)

    assert card.launched[-1] == "split4" and report.rewrites[0].kernel.endswith(", tuned to split4")
    assert card.stored("routes")[0]["for"]["op"] == "decode_attention"


def test_max_autotune_tunes_the_fusions(card, max_autotune):
    def layer(x, q, k, gate, up):
        y = -x
        return (x @ q.T) * (x @ k.T).sin(), F.silu(y @ gate.T) * (y @ up.T)

    run_pass(layer, half(8, 128), *(half(64, 128) for _ in range(4)))

    assert {entry["call"].split()[0] for entry in card.stored("configs")} == {"mm", "merged_mm", "dual_mm"}
    assert {entry["for"]["op"] for entry in card.stored("routes")} == {"mm", "merged_mm", "dual_mm"}


def test_nothing_is_timed_in_a_capture(card, max_autotune):
    card.is_capturing = True
    assert routed(linear()) == [("mm",)]
    assert len(card.launched) == 1 and not card.timings

    card.is_capturing = False
    linear()
    assert card.timings


def test_nothing_is_timed_in_deterministic_mode_or_for_another_card(card, max_autotune):
    with config.patch(deterministic=True):
        linear()
    with config.patch(max_autotune_gemm_backends="ATEN"):
        cutlass_ops.explain(F.linear, half(16, 1024), half(64, 1024), target="sm90")

    assert not card.timings


def test_a_failed_timing_does_not_fail_the_compile(card, max_autotune, monkeypatch, caplog):
    def run_out_of_memory(contenders):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(timing, "time_interleaved", run_out_of_memory)

    assert routed(linear()) == [("mm",)]
    assert "is not tuned: OutOfMemoryError: no room" in caplog.text


def test_results_that_cannot_be_stored_hold_for_the_process(card, max_autotune, caplog):
    path = tuning_file.path_of(card.target)
    path.parent.mkdir()
    path.write_text("{")
    card.times["stock"] = 8

    assert "tuning found stock faster" in only_reason(linear())
    assert path.read_text() == "{" and f"hold for this process alone: {path} is damaged" in caplog.text


def test_the_command_tunes_a_compiled_script(card, tune, tmp_path):
    script = """
        import torch
        torch.compile(torch.nn.functional.linear)(torch.ones(16, 1024).bfloat16(), torch.ones(64, 1024).bfloat16())
    """
    (tmp_path / "model.py").write_text(textwrap.dedent(script))
    card.times["stock"] = 8

    with without_codegen():
        result = tune(f"{tmp_path}/model.py")

    assert result.exit_code == 0 and "compiled graphs take stock" in result.output


def test_the_graph_cache_notices_new_results(card, tune, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setattr("torch._inductor.cpu_vec_isa.valid_vec_isa_list", list)  # Probing the C++ compiler is slow.

    def compile_afresh():
        torch.compiler.reset()
        counters.clear()
        fn = torch.compile(lambda x, w: x @ w.T, backend="cutlass_ops")
        _, (code,) = run_and_get_code(fn, half(16, 1024), half(64, 1024))
        return "hit" if counters["inductor"]["fxgraph_cache_hit"] else "miss", KERNEL_CALL in code

    assert [compile_afresh(), compile_afresh()] == [("miss", True), ("hit", True)]
    card.times["stock"] = 8
    tune(MM)
    assert compile_afresh() == ("miss", False)
    as_a_new_process()
    assert compile_afresh() == ("hit", False)


def test_deleting_the_results_makes_max_autotune_miss_the_graph_cache(card, max_autotune):
    first = cache_key.cache_key(None)
    as_a_new_process()
    assert cache_key.cache_key(None) == first

    tuning_file.path_of(card.target).unlink()
    as_a_new_process()
    assert cache_key.cache_key(None) != first and tuned.cards() == [card.target]
