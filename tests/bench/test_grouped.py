"""The grouped suite poses the problems that its names say, and the MoE model routes alike at any precision."""

import dataclasses

import pytest
import torch

from cutlass_ops.bench import grouped
from cutlass_ops.bench.contest import check, worst_row_error
from cutlass_ops.bench.decoder import MODELS, Decoder, Setup
from cutlass_ops.bench.grouped import Experts

SMALL = dict.fromkeys(dataclasses.replace(case, n=32, k=64, tokens=8) for case in grouped.SUITE.table)


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_every_contender_gives_the_expected_result(case):
    contest = case.contest("cpu", lambda nbytes: 2)
    result = check(case, contest)
    assert result.failure is None
    if case.call == "stacked" and case.mode == "bf16":
        assert "torch" in result.rivals
    first, second = (contest.comparable(call()) for call in contest.ours)
    assert torch.equal(first, second)
    assert first.shape == (8 * (2 if case.groups == 8 else 8), 16 if case.call == "fused" else 32)


def test_a_list_has_an_allocation_for_each_group_and_each_copy():
    calls = Experts(8, 32, 64, 128, "fast", "list").contest("cpu", lambda nbytes: 2).ours
    weights = [b for call in calls for b in call.keywords["b"]]
    assert len({b.untyped_storage().data_ptr() for b in weights}) == 16
    assert {b.stride() for b in weights} == {(1, 64)}


def test_the_floor_counts_only_the_experts_that_get_a_row():
    case = Experts(128, 1536, 2048, 1, "bf16")
    assert case.bytes_moved == 2 * 8 * (1536 * 2048 + 2048 + 1536)
    assert dataclasses.replace(case, mode="fast", call="fused").bytes_moved == 8 * 1536 * 2048 + 2048 + 2 * 8 * 768


def test_the_moe_model_chooses_the_same_experts_as_in_float32(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    tiny = dict(hidden_size=512, moe_intermediate_size=32, num_attention_heads=4, num_key_value_heads=2)
    setup = Setup(MODELS["qwen3_moe"] | tiny, "bf16", batch=16, capacity=64, device="cpu")
    logits, choices = {}, {"stock": [], "float32": []}
    for variant, seen in choices.items():
        decoder = Decoder(setup, variant)
        for layer in decoder._model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[1].sort().values))
        logits[variant] = decoder.logits(48)
    assert torch.equal(torch.stack(choices["stock"]), torch.stack(choices["float32"]))
    assert [len(layer.unique()) > 64 for layer in choices["stock"]] == [True] * 4
    assert worst_row_error(logits["stock"], logits["float32"]) < 2**-5
