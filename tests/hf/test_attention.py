"""`attn_implementation="cutlass_ops"`, against transformers' eager attention in fp32."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.masking_utils import causal_mask_function, sdpa_mask

import cutlass_ops
from cutlass_ops.hf.attention import attention_forward
from cutlass_ops.hf.masks import make_mask
from tests.hf.helpers import LAYERS, PROMPT, count_calls, generate, prompt, row_error, small_config

TOLERANCE = 2**-5  # two layers in bf16
WINDOW = 22  # past the prompt, and crossed while generating
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def model_pair(kind, device):
    torch.manual_seed(0)
    config = small_config(kind, **MODELS[kind])
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.bfloat16)
    for name, parameter in stock.named_parameters():
        if name.endswith("sinks"):
            nn.init.normal_(parameter, 2.0)
    model = copy.deepcopy(stock).to(device).eval()
    model.set_attn_implementation("cutlass_ops")
    return model, stock.float().eval()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("kind", MODELS)
def test_generate_matches_eager(device, monkeypatch, kind, padding, cache):
    model, stock = model_pair(kind, device)
    calls = count_calls(monkeypatch, "attention", "decode_attention")
    logits, expected = generate(model, stock, prompt(padding), 5, cache_implementation=cache, disable_compile=True)
    assert row_error(logits, expected) < TOLERANCE
    assert calls["decode_attention"] == 4 * LAYERS
    assert calls["attention"] == LAYERS


def test_an_unpadded_prefill_reads_only_the_filled_keys_and_needs_no_mask(monkeypatch):
    model, _ = model_pair("llama", "cpu")
    attention = mock.Mock(wraps=cutlass_ops.attention)
    monkeypatch.setattr(cutlass_ops, "attention", attention)
    model.generate(**prompt(0), max_new_tokens=9, cache_implementation="static", disable_compile=True)
    assert attention.call_count == LAYERS
    (_, keys, _), options = attention.call_args
    assert (keys.shape[2], options["causal"], options["bias"]) == (PROMPT, True, None)


@pytest.mark.parametrize("size", [24, 64], ids=["decode_attention", "attention"])
def test_make_fx_sees_the_attention(device, size):
    config = transformers.ViTConfig(
        hidden_size=128, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128, image_size=size,
        patch_size=8, initializer_range=0.1,
    )  # fmt: skip
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="cutlass_ops")
    model.to(device).eval().requires_grad_(False)
    example, other = torch.randn(2, 1, 3, size, size, device=device).bfloat16()
    for _ in range(3):  # A call that has been seen before may take a faster path.
        expected = model(other).last_hidden_state
    traced = make_fx(lambda image: model(image).last_hidden_state)(example)
    assert "attention" in traced.code and row_error(traced(other), expected) < 2**-7


@pytest.mark.parametrize("width", [None, 7, 12, 15])
@pytest.mark.parametrize("offset", [6, torch.tensor(6)])
def test_a_steps_mask_is_sdpas(width, offset):
    given = dict(batch_size=3, q_length=1, kv_length=12, q_offset=offset, kv_offset=0, allow_is_causal_skip=False)
    given |= dict(mask_function=causal_mask_function, attention_mask=width and torch.rand(3, width) < 0.6)
    assert torch.equal(make_mask(**given), sdpa_mask(**given))


def test_an_encoder_and_cross_attention(device, monkeypatch):
    """T5 has a position bias too."""
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=64, num_layers=1, num_heads=4)
    models = []
    for name in ("cutlass_ops", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), attn_implementation=name)
        models.append(model.bfloat16().eval())
    inputs = {**prompt(5), "decoder_input_ids": torch.randint(64, (2, 3))}
    calls = count_calls(monkeypatch, "attention", "decode_attention")
    with torch.no_grad():
        logits = models[0].to(device)(**{name: x.to(device) for name, x in inputs.items()}).logits
        assert row_error(logits, models[1].float()(**inputs).logits) < TOLERANCE
    assert calls == {"attention": 1, "decode_attention": 2}


def oracle(q, k, v, is_causal, indices=None, softcap=None, s_aux=None, position_bias=None):
    q, k, v = q.double(), k.double().repeat_interleave(2, 1), v.double().repeat_interleave(2, 1)
    logits = q @ k.mT * 0.3
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    logits = logits if position_bias is None else logits + position_bias
    seen = torch.ones(logits.shape[2:], dtype=torch.bool, device=q.device)
    own = k.shape[2] - 1 if q.shape[2] == 1 else 0
    seen = seen.tril(own) if is_causal else seen
    if indices is not None:
        seen = seen & (indices[..., None] == torch.arange(k.shape[2], device=q.device)).any(-2)[:, None]
    terms = logits.exp() * seen
    weights = terms / (terms.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.double().exp()[:, None, None]))
    return (weights @ v).transpose(1, 2), weights


@pytest.mark.parametrize("how", ["bf16", "fp32", "narrow values", "gradients", "weights"])
@pytest.mark.parametrize("option", [None, "indices", "softcap", "s_aux", "position_bias"])
@pytest.mark.parametrize("is_causal", [True, False])
def test_every_argument_counts_on_every_path(device, is_causal, option, how):
    torch.manual_seed(0)
    layer = nn.Module()
    layer.num_key_value_groups = 2

    def randn(*shape):  # Drawn on the CPU, so that a GPU gets the same values.
        return torch.randn(shape, dtype=torch.float32 if how == "fp32" else torch.bfloat16).to(device)

    for queries, keys in [(1, 24), (5, 24), (20, 24), (24, 24)]:
        q = randn(2, 4, queries, 16).requires_grad_(how == "gradients")
        k, v = randn(2, 2, keys, 16), randn(2, 2, keys, 8 if how == "narrow values" else 16)
        values = {"softcap": 1.0, "s_aux": randn(4) + 2}
        values["indices"] = nn.functional.pad(torch.randint(-1, keys, (2, queries, 6)), (1, 0)).to(device)
        values["position_bias"] = randn(1, 4, queries, keys)
        given = {"is_causal": is_causal} | ({option: values[option]} if option else {})
        out, weights = attention_forward(layer, q, k, v, None, scaling=0.3, output_attentions=how == "weights", **given)
        expected, expected_weights = oracle(q, k, v, **given)
        assert row_error(out.flatten(2), expected.flatten(2)) < 2**-6
        if how == "weights":
            assert row_error(weights, expected_weights) < 2**-6
        if how == "gradients":
            found, wanted = (torch.autograd.grad(x.sum(), q)[0].flatten(1) for x in (out, expected))
            assert row_error(found, wanted) < 2**-6


@pytest.mark.parametrize("softcap", [None, 1.0])
def test_dropout_drops(device, softcap):
    q = torch.randn(1, 2, 4, 16, dtype=torch.bfloat16, device=device)
    kept, dropped = (attention_forward(nn.Module(), q, q, q, None, dropout=p, softcap=softcap)[0] for p in (0, 0.5))
    assert row_error(dropped, kept) > 0.3


@pytest.mark.parametrize("with_positions", [True, False])
def test_packed_sequences_do_not_see_each_other(device, with_positions):
    model, stock = model_pair("llama", device)
    tokens, bounds = torch.randint(3, 50, (1, 24)), torch.tensor([0, 7, 24], dtype=torch.int32, device=device)
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 17, "max_length_k": 17}
    if with_positions:  # RoPE sees only the distances.
        packing["position_ids"] = torch.cat([torch.arange(7), torch.arange(17)])[None].to(device)
    with torch.no_grad():
        logits = model(tokens.to(device), use_cache=False, **packing).logits.cpu()
        expected = torch.cat([stock(part).logits for part in tokens.split([7, 17], 1)], 1)
    assert row_error(logits, expected) < TOLERANCE


@pytest.mark.parametrize("name", ["block_indices", "cu_seq_lens_q"])
def test_an_unknown_argument_is_refused(name):
    q = torch.randn(1, 2, 4, 16)
    with pytest.raises(ValueError, match=f"does not take {name}"):
        attention_forward(nn.Module(), q, q, q, None, **{name: torch.arange(4)})


@pytest.mark.parametrize(
    "config",
    [
        transformers.BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=2),
        transformers.GPTNeoConfig(vocab_size=64, hidden_size=32, num_layers=1, attention_types=[[["global"], 1]]),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_with_its_own_attention_is_refused(config):
    with pytest.raises(ValueError, match="attention of its own"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="cutlass_ops")(**prompt(0))


@pytest.mark.parametrize(
    "imports",
    [
        "import sys, cutlass_ops\n"
        "assert 'transformers' not in sys.modules and not hasattr(cutlass_ops, 'other')\n"
        "from transformers import LlamaModel",
        "from transformers import LlamaModel\nimport cutlass_ops",
    ],
    ids=["before transformers", "after transformers"],
)
def test_importing_the_package_registers_the_attention(imports):
    script = f"""{imports}
import torch
config = LlamaModel.config_class(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = LlamaModel(config).bfloat16().requires_grad_(False)
model.set_attn_implementation("cutlass_ops")
backend = lambda graph, inputs: print(graph.code) or graph
torch.compile(model, backend=backend, fullgraph=True)(torch.ones(1, 3, dtype=torch.long), use_cache=False)
assert callable(cutlass_ops.hf.prepare)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "cutlass_ops.decode_attention" in done.stdout, done.stderr
