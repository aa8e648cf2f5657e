"""The `serving` suite, on a tiny model on the CPU."""

import contextlib
from types import SimpleNamespace

import pytest

from cutlass_ops.bench.harness import Options
from cutlass_ops.bench.suites import chat, serving
from cutlass_ops.utils.worker import WorkerError
from tests.hf.helpers import count_calls

CASE = serving.Serving(3, 2, 40)
TINY = chat._sizes("llama", 1, 64, 64, (2, 1, 64), 64)


@pytest.mark.parametrize("variant", ["ours", "sdpa"])
def test_only_our_variant_runs_our_attention(variant, monkeypatch):
    monkeypatch.setattr(serving, "NEW_TOKENS", 2)
    monkeypatch.setenv("CUTLASS_OPS_ROUTE", "always")
    calls = count_calls(monkeypatch, "attention", "decode_attention")
    assert CASE.seconds(variant, TINY, "cpu", num_blocks=8, max_batch_tokens=128) > 0
    assert bool(calls["attention"]) == bool(calls["decode_attention"]) == (variant == "ours")


def test_a_request_that_fails_gives_no_time():
    answers = {0: SimpleNamespace(generated_tokens=[1], error="out of pages")}
    with pytest.raises(RuntimeError, match="0 of 1 requests got their 128 tokens: out of pages"):
        serving._serve(SimpleNamespace(generate_batch=lambda *_, **__: answers), [[1]], {})


def test_the_ratio_is_over_the_fastest_setting_that_ran():
    def call(function, variant, timeout):
        if "flash" in variant:
            raise WorkerError("it is not installed")
        return {"ours": 2, "sdpa": 8, "sdpa_graphs": 6}[variant]

    worker = contextlib.nullcontext(SimpleNamespace(call=call))
    result = CASE.measure(SimpleNamespace(options=Options(1), start=lambda environment: worker))
    assert (result.ratio(), list(result.left_out)) == (3, ["flash_2", "flash_3"])
    assert result.figures["tokens_a_second"]["ours"] == 3 * 128 / 2
