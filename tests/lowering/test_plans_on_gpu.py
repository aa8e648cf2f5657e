"""Without CUDA graphs, the wrapper's calls are again from the third step on."""

from unittest import mock

import pytest
import torch
from transformers import StaticCache

from cutlass_ops.kernels.runtime import dispatch
from tests.lowering.helpers import left_padded_prompt, quantize_to_fp8, tiny_model

pytestmark = pytest.mark.gpu
EXPERTS = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128, experts_implementation="grouped_mm")


@pytest.mark.parametrize(("family", "tokens"), [("Llama", 1), ("Llama", 48), ("Qwen3Moe", 48)])
@torch.no_grad()
def test_a_again_step_has_the_bits_of_the_first(cuda, family, tokens):
    model = tiny_model(family, device=cuda, **(EXPERTS if family == "Qwen3Moe" else {}))
    if family == "Llama":
        quantize_to_fp8(model.model.layers)
    compiled = torch.compile(model, backend="cutlass_ops", fullgraph=True)

    def step(prompt, mask):
        cache = StaticCache(model.config, 512)
        cache.early_initialization(2, 2, 64, model.dtype, torch.device(cuda))
        return compiled(
            prompt, attention_mask=torch.nn.functional.pad(mask, (0, 512 - tokens)), past_key_values=cache
        ).logits

    first, other = (left_padded_prompt([tokens, tokens], cuda) for _ in range(2))
    expected = step(*first)
    for _ in range(3):
        step(*other)
    with mock.patch.object(dispatch, "new_plan", wraps=dispatch.new_plan) as planning:
        again = step(*first)

    assert torch.equal(again, expected)
    assert not planning.called, planning.call_args_list
