"""A small model of each architecture in docs/models.md, and a `generate()` that all variants follow alike."""

from types import SimpleNamespace

import torch
import transformers

from cutlass_ops.bench.workloads import pin_routing
from tests.lowering.helpers import BF16, left_padded_prompt, tiny_model

LENGTHS = [7, 3]
# The first decode step fills the window, and the others roll it.
WINDOW = max(LENGTHS) + 1
NEW_TOKENS = 6

_SLIDING = dict(sliding_window=WINDOW)
_BOTH_KINDS = dict(layers=2, layer_types=["sliding_attention", "full_attention"], head_dim=64, **_SLIDING)
# transformers 5.17 cannot make a chunked mask for a static cache.
_NO_CHUNKS = dict(layer_types=["full_attention"], head_dim=64)
_HYBRID = dict(layers=2, layer_types=["linear_attention", "full_attention"], head_dim=64, linear_num_key_heads=2)
_HYBRID |= dict(linear_num_value_heads=4, linear_key_head_dim=32, linear_value_head_dim=32)

# By the name in the docs: transformers' prefix, and what differs from `tiny_model`.
CONFIGS = {
    "Llama": ("Llama", {}),
    "Mistral": ("Mistral", _SLIDING),
    "Qwen2": ("Qwen2", {}),
    "Qwen3": ("Qwen3", dict(head_dim=64)),
    "Gemma 2": ("Gemma2", dict(attn_logit_softcapping=1.0, query_pre_attn_scalar=48, **_BOTH_KINDS)),
    "Gemma 3": ("Gemma3Text", dict(query_pre_attn_scalar=48, **_BOTH_KINDS)),
    "Phi-3": ("Phi3", dict(pad_token_id=None, **_SLIDING)),
    "GPT-2": ("GPT2", dict(bos_token_id=None)),
    "Mixtral": ("Mixtral", dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64, head_dim=64)),
    "Qwen3-MoE": ("Qwen3Moe", dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, head_dim=64)),
    "gpt-oss": ("GptOss", dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64, **_BOTH_KINDS)),
    "Llama 4": ("Llama4Text", dict(num_local_experts=4, intermediate_size=64, intermediate_size_mlp=64, **_NO_CHUNKS)),
    "Qwen3.5": ("Qwen3_5Text", _HYBRID),
    "DeepSeek-V3": ("DeepseekV3", dict(num_key_value_heads=4, q_lora_rank=None, kv_lora_rank=128)),
    "Whisper's decoder": ("Whisper", {}),
    "GPT-J": ("GPTJ", dict(rotary_dim=16, bos_token_id=None)),
}
WITH_EXPERTS = ("Mixtral", "Qwen3-MoE", "gpt-oss")


def build(name, experts=None, device="cpu"):
    family, config = CONFIGS[name]
    model = (_whisper() if family == "Whisper" else tiny_model(family, **config)).requires_grad_(False)
    for key, weight in model.named_parameters():
        if key.endswith(("bias", "sinks")):  # They start at or near zero, where leaving one out would not show.
            weight.normal_(std=1 if key.endswith("sinks") else 0.1)
    if name in ("Gemma 2", "GPT-J"):  # Their default differs between releases of transformers.
        model.set_attn_implementation("eager")
    if experts:
        model.set_experts_implementation(experts)
        pin_routing(_as_mixtral(model) if name == "gpt-oss" else model)
    if name == "Llama 4":
        pin_routing(_llama4_as_mixtral(model))
        # transformers' own returns this one model uncompiled.
        model.get_compiled_call = lambda config: torch.compile(model.__call__, **config.to_dict())
    return model.to(device)


def inputs_for(model):
    """A left-padded prompt, and the tokens that are to follow it."""
    prompt, mask = left_padded_prompt(LENGTHS, model.device)
    tokens = torch.randint(1, 128, (len(LENGTHS), NEW_TOKENS)).to(model.device)
    if not model.config.is_encoder_decoder:
        return dict(input_ids=prompt, attention_mask=mask), tokens
    sound = torch.randn(len(LENGTHS), model.config.num_mel_bins, 2 * model.config.max_source_positions)
    prompt = prompt.masked_fill(mask == 0, model.config.decoder_start_token_id)
    prompt[:, 0] = model.config.decoder_start_token_id
    return dict(
        input_features=sound.to(model.device, BF16), decoder_input_ids=prompt, decoder_attention_mask=mask
    ), tokens


def generate(model, inputs, tokens, **options):
    """The logits `[B, steps, vocabulary]` of the decode steps. A near tie must not let the variants' tokens part."""
    logits = []

    def follow(_, scores):
        logits.append(scores.clone())
        return torch.zeros_like(scores).scatter(1, tokens[:, len(logits) - 1, None], 1)

    inputs = {key: x.to(model.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    processors = transformers.LogitsProcessorList([follow])
    model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, logits_processor=processors, **options)
    assert len(logits) == NEW_TOKENS
    return torch.stack(logits[1:], dim=1)


def _whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 512}
    config = transformers.WhisperConfig(
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **dict(vocab_size=130, d_model=256, num_mel_bins=8, max_source_positions=24, max_target_positions=32),
        **dict(pad_token_id=0, bos_token_id=128, decoder_start_token_id=128, eos_token_id=129),
        begin_suppress_tokens=None,
        init_std=0.06,
    )
    return transformers.WhisperForConditionalGeneration(config).to(BF16).eval()


def _as_mixtral(model):
    """gpt-oss as `pin_routing` needs it: with other names and layouts, and no bias on the channels that it uses."""
    count, layers = model.config.num_local_experts, []
    for layer in model.model.layers:
        for bias in (layer.self_attn.o_proj.bias, layer.mlp.experts.down_proj_bias, layer.mlp.router.bias):
            bias[..., :count] = 0
        mlp = SimpleNamespace(gate=layer.mlp.router, experts=SimpleNamespace(down_proj=layer.mlp.experts.down_proj.mT))
        layers.append(SimpleNamespace(self_attn=layer.self_attn, mlp=mlp))
    config = SimpleNamespace(num_experts=count, num_experts_per_tok=model.config.num_experts_per_tok)
    return SimpleNamespace(config=config, model=SimpleNamespace(embed_tokens=model.model.embed_tokens, layers=layers))


def _llama4_as_mixtral(model):
    count, (layer,) = model.config.num_local_experts, model.model.layers
    block = layer.feed_forward
    block.shared_expert.down_proj.weight[:count] = 0
    mlp = SimpleNamespace(gate=block.router, experts=SimpleNamespace(down_proj=block.experts.down_proj.mT))
    layers = [SimpleNamespace(self_attn=layer.self_attn, mlp=mlp)]
    config = SimpleNamespace(num_experts=count, num_experts_per_tok=model.config.num_experts_per_tok)
    return SimpleNamespace(config=config, model=SimpleNamespace(embed_tokens=model.model.embed_tokens, layers=layers))
