"""Real timings. The tests share their kernels, so run them in one process."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import cutlass_ops
from cutlass_ops.kernels.runtime import tuning_file
from cutlass_ops.tuning import tuner
from tests.card import CARD

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def the_last_of_our_configs_wins(monkeypatch):
    """On so small a shape the default may well stay, and then no launch would use a result."""

    def microseconds(contenders, sets, real=tuner.trials.microseconds):
        times = real(contenders, sets)
        assert all(0.3 < time < 1e5 for time in times.values()), times
        return times | {"ours" if "ours" in times else list(times)[-1]: 0.1}

    monkeypatch.setattr(tuner.trials, "microseconds", microseconds)


def stored():
    document = json.loads(tuning_file.path_of(CARD).read_text())
    for entry in document["configs"] + document["routes"]:
        assert entry["choice"] and len(entry["microseconds"]) > 1, entry
    return document["configs"], document["routes"]


def inputs(n, batch):
    shapes = (16, 1024), (n, 1024), (batch, 8, 1, 64), (batch, 2, 512, 64), (batch, 2, 512, 64)
    x, w, *rest = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    return x, w / 32, *rest


def step(x, w, q, k, v):
    return x @ w.T, F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def assert_right(results, given):
    for actual, exact in zip(results, step(*(x.double() for x in given)), strict=True):
        torch.testing.assert_close(actual.double(), exact, rtol=2**-7, atol=2**-8)


def test_the_command(cuda, tune, caplog):
    for words in ("mm m=16 n=512 k=1024", "decode_attention batch=2 heads=8 kv_heads=2 length=512 head_size=64"):
        result = tune(words)
        assert result.exit_code == 0 and "2 new results" in result.output, result.output + caplog.text

    configs, _ = stored()
    x, w, q, k, v = given = inputs(512, 2)
    for _ in range(3):  # The last is a replay.
        results = cutlass_ops.mm(x, w.T), cutlass_ops.decode_attention(q, k, v)
        assert_right(results, given)
    splits = int(configs[1]["choice"].removeprefix("split"))
    assert torch.equal(results[1], cutlass_ops.decode_attention(q, k, v, num_splits=splits))


@torch.no_grad()
@config.patch(shape_padding=False)
def test_max_autotune(cuda):
    given, state = inputs(768, 3), torch.cuda.get_rng_state()
    compiled = torch.compile(step, backend="cutlass_ops", mode="max-autotune", fullgraph=True)

    with cutlass_ops.record() as report:
        for _ in range(3):  # Its CUDA graph is warmed up, captured and replayed.
            assert_right(compiled(*given), given)

    configs, routes = stored()
    assert sorted(entry["for"]["op"] for entry in routes) == ["decode_attention", "mm"]
    assert {call.kernel.partition(", tuned to ")[2] for call in report.rewrites} == {each["choice"] for each in configs}
    assert torch.equal(torch.cuda.get_rng_state(), state)
