"""Small models beside an untouched copy, and comparisons of their `generate()`."""

import copy

import torch
import transformers

import cutlass_ops
from tests.hf.helpers import row_error, small_config

LOGITS = {"output_logits": True, "return_dict_in_generate": True}
WINDOW = 8
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}  # of two, so that no near tie decides a test
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CHANGES = {
    "gemma2": _SLIDING | {"attn_implementation": "eager", "attn_logit_softcapping": 2.0},
    "gemma3_text": _SLIDING,
    "gpt_oss": _SLIDING | _EXPERTS | {"num_local_experts": 2},
    "qwen3_moe": _EXPERTS | {"num_experts": 2},
    "deepseek_v3": _EXPERTS
    | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": None, "kv_lora_rank": 32},
    "gemma4_text": _SLIDING
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _SLIDING["layer_types"] * 2}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16, "global_head_dim": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
    | {"linear_num_key_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
}


def stock_model(kind="llama", device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "pad_token_id": 0, "initializer_range": 0.08}
    config = small_config(kind, **sizes | CHANGES.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def optimized_pair(*args, **kwargs):
    stock = stock_model(*args, **kwargs)
    model = copy.deepcopy(stock)
    cutlass_ops.optimize(model)
    return model, stock


def inputs(device, length=12, padding=(0, 3)):
    tokens = torch.randint(1, 64, (len(padding), length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def assert_same(model, stock, given, **options):
    """In float32, the logits on the host's loop and the tokens on the GPU's. Returns the tokens."""
    options = {"max_new_tokens": 6, "do_sample": False} | given | options
    want, got = stock.generate(**options, **LOGITS, disable_compile=True), model.generate(**options, **LOGITS)
    assert row_error(torch.stack(got.logits), torch.stack(want.logits)) < 1e-4
    assert torch.equal(got.sequences, want.sequences)
    assert torch.equal(model.generate(**options), want.sequences)
    return want.sequences


def error_against(exact, model, given, steps=6):
    """The worst row of `model`'s logits, against one pass of `exact` over the tokens that it chose."""
    result = model.generate(**given, max_new_tokens=steps, do_sample=False, **LOGITS)
    mask = torch.nn.functional.pad(given["attention_mask"], (0, len(result.logits)), value=1)
    with torch.no_grad():
        logits = exact(result.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return row_error(torch.stack(result.logits, 1), logits[:, -len(result.logits) - 1 : -1])


def slow_passes(caplog):
    """The warnings, other than that tokens are chosen on the host."""
    return [text for text in caplog.messages if "slower path" in text and not text.startswith("choosing")]


def cache_of(result):
    return result["cache"] if "cache" in result else result["past_key_values"]


def given_cache(result):
    return {"cache" if "cache" in result else "past_key_values": cache_of(result)}
