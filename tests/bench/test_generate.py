"""The `generate` suite: its calls on a tiny model on the CPU, and its judging on a toy."""

import json
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import pytest
import torch

import cutlass_ops
from cutlass_ops.bench import generate, session
from cutlass_ops.bench.generator import Float32, Generator
from cutlass_ops.bench.profiling import Launch
from cutlass_ops.bench.reference import worst_row_error
from cutlass_ops.bench.workloads import Setup
from tests.bench.test_workloads import TINY

NEW_TOKENS = 9
SETUP = Setup(generate.LLAMA | TINY | {"vocab_size": 64}, "bf16", batch=3, capacity=20 + NEW_TOKENS, device="cpu")


@pytest.fixture
def dynamo_alone(monkeypatch):
    monkeypatch.setattr(cutlass_ops, "enable", lambda: None)
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", mock.Mock())
    torch.compiler.reset()
    with (
        torch.no_grad(),
        torch.compiler.set_stance(force_backend=lambda graph, inputs, **_: graph),
        torch._inductor.config.patch(torch._inductor.config.get_config_copy()),  # torchao changes it.
    ):
        yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    "name, weights, tolerance", [("ours", "fp8", 2**-3), ("stock_compiled", "bf16", 2**-5), ("stock", "bf16", 2**-5)]
)
def test_a_recipe_matches_float32_once_awake_and_compiles_no_more(dynamo_alone, name, weights, tolerance):
    setup = replace(SETUP, weights=weights)
    exact = Float32(setup, NEW_TOKENS).outputs(NEW_TOKENS)
    generator = Generator(setup, NEW_TOKENS, generate.RECIPES[name])
    assert worst_row_error(generator.outputs(NEW_TOKENS), exact) > 2 * tolerance  # The layers share weights.
    generator.park()
    generator.wake(NEW_TOKENS)
    assert worst_row_error(generator.outputs(NEW_TOKENS), exact) < tolerance
    call = generator.time(NEW_TOKENS)
    assert 0 < call["first_token"] < call["whole"] - call["longest_step"]

    if name == "stock_compiled":
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match="compiled again"):
            generator.time(NEW_TOKENS)
    if name == "ours":  # One embedding a forward pass tells how many each profile saw.
        with mock.patch("cutlass_ops.bench.generator._HOST_EVENTS", None):
            profiles = generator.profile(NEW_TOKENS).values()
        assert [each["calls"] for seen in profiles for each in seen["host"] if each["event"] == "aten::embedding"] == [
            1,
            1,
        ]


SECONDS = {"ours": 1.0, "stock": 3.0, "stock_compiled": 6.0, "ours_eager": 4.0}


class Toy:
    def __init__(self, setup, name):
        self.name, self.fault = name, setup.config.get(name)

    def park(self): ...

    def wake(self, tokens): ...

    def peak_bytes(self, tokens): ...

    def outputs(self, tokens):
        if self.fault == "raises":
            raise RuntimeError("not today")
        return torch.full((2, 4), 1.5 if self.fault == "wrong" else 1.0 if self.name == "float32" else 1.01)

    def time(self, tokens):
        whole = SECONDS[self.name]
        # The slower baseline has the earlier first token and the lower peak.
        return {"whole": whole, "first_token": 0.6 / whole, "median_step": 1e-5, "peak_bytes": 2**20 * (10 - whole)}

    def profile(self, skipped):
        return {"decode": {"steps": 2, "launches": [Launch(0, 8, "nvjet")], "host": []}}


@dataclass(frozen=True)
class ToyCase(generate.Generate):
    who: str
    fault: str

    @property
    def setup(self):
        return Setup({self.who: self.fault}, self.weights, self.batch, 8, "cpu")

    def workload(self, variant):
        return partial(Toy, self.setup, variant)


def test_ours_is_judged_against_the_faster_baseline_and_a_failure_costs_itself_alone(log, tmp_path):
    faults = [("ours", "none"), ("ours", "wrong"), ("ours", "raises"), ("stock", "raises"), ("ours_eager", "wrong")]
    cases = [ToyCase("bf16", 2, *fault) for fault in [*faults, ("float32", "raises")]]
    targets = [replace(target, cases=cases[:1]) for target in generate.SUITE.targets[:4]]
    results = session.run([replace(generate.SUITE, cases=cases, targets=targets)], 3, tmp_path / "results.json")
    good, wrong, raised, lone_baseline, wrong_extra, unjudged = results.values()

    saved = json.loads((tmp_path / "results.json").read_text())["suites"]["generate"]
    assert [target["value"] for target in saved["targets"]] == pytest.approx([3, 2.8 / 0.4, 1 / 3, 7 / 9])
    assert [target["met"] for target in saved["targets"]] == [True, None, False, False]
    assert good.figures["tokens_a_second"]["ours"] == 2 * generate.NEW_TOKENS
    assert {name: len(calls) for name, calls in good.details["calls"].items()} == {
        "ours": 3, "stock": 2, "stock_compiled": 1, "ours_eager": 2,
    }  # fmt: skip
    assert saved["cases"][0]["profile"]["ours"]["decode"]["by_kind"]["gaps"] == pytest.approx(6)

    assert wrong.failure.startswith("wrong result") and "ours" not in wrong.microseconds
    assert raised.failure == "ours failed in compiling: not today" and len(raised.microseconds) == 3
    assert (lone_baseline.failure, lone_baseline.ratio(), len(lone_baseline.microseconds)) == (None, None, 3)
    assert wrong_extra.ratio() == 3 and wrong_extra.left_out["ours_eager"].startswith("wrong result")
    assert unjudged.failure.startswith("the float32 run failed") and len(unjudged.details["wall_microseconds"]) == 4
