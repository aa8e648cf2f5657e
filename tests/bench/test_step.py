"""The `step` suite's floor and its count of launches."""

import pytest

from cutlass_ops.bench.profiling import Launch
from cutlass_ops.bench.suites import chat, step


def test_the_floor_counts_the_live_experts_the_head_and_the_cache():
    experts = dict(moe_intermediate_size=16, num_experts=8, num_experts_per_tok=2)
    session = chat.Session(chat._sizes("qwen3_moe", 1, 32, 32, (2, 1, 16), 64) | experts, False, "cpu")
    attention, norms, router, head = 32 * (2 * 32 + 2 * 16), 3 * 32 + 2 * 16, 8 * 32, 64 * 32
    frequencies = 2 * 2 * 8  # two buffers in fp32
    for batch in (1, 2):
        values = frequencies + attention + norms + router + head + batch * (2 * 3 * 16 * 32 + 2 * 10 * 16)
        assert session.floor_us(batch, 10) == pytest.approx(2 * values / 3.1e6)


def test_launches_are_counted_from_one_attention_to_the_next():
    layer = ["cutlass_ops_sm90_gemm", "cutlass_ops_sm90_decode_8x64", "triton_poi_fused_decode_attention"]
    assert step.launches_a_layer([Launch(0, 1, name) for name in ["embedding", *layer * 4, "head"]]) == 3
