"""Builds any causal architecture of transformers small, and lists the calls on which to compare two attentions."""

import contextlib
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, LENGTH, PADDING = 96, 20, 3
MAX_PARAMETERS = 20_000_000

# Each size, under every name that configs give it.
_SIZES = {
    64: "hidden_size d_model n_embd n_embed embed_dim word_embed_proj_dim embedding_size lru_width n_positions "
    "max_position_embeddings max_target_positions",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff ffn_hidden_size q_lora_rank "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim kv_channels v_head_dim kv_lora_rank index_head_dim linear_key_head_dim o_lora_rank "
    "linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state ssm_state_size mamba_chunk_size "
    "chunk_size swa_head_dim swa_v_head_dim qk_head_dim",
    8: "sliding_window attention_chunk_size attention_window_size index_topk qk_nope_head_dim qk_rope_head_dim "
    "rotary_dim mamba_n_heads",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads decoder_attention_heads encoder_attention_heads linear_num_value_heads linear_num_key_heads "
    "linear_num_heads index_n_heads swa_num_attention_heads",
    2: "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts num_experts_per_tok moe_topk moe_k top_k_experts num_kv_shared_layers o_groups",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id mamba_n_groups",
    0: "pad_token_id",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_QWEN4 = {"index_kv_heads": 1, "index_n_heads": 4, "index_head_dim": 16}
_OWN_SETTINGS = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "olmoe": {"sliding_window": 8},
    "qwen4_exp": _QWEN4,
    "qwen4_exp_text": _QWEN4,
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _small_config(config_class):
    default = config_class()
    known = set(vars(default)) | set(inspect.signature(config_class.__init__).parameters)
    given = {name: size for name, size in _SMALL.items() if name in known}
    given |= {name: True for name in ("is_decoder", "use_sliding_window") if name in known}
    if "kv_lora_rank" in given:  # Latent attention has a key head for each query head.
        given["num_key_value_heads"] = 4
        given.pop("head_dim", None)
    if kinds := list(dict.fromkeys(vars(default).get("layer_types") or ())):
        given["layer_types"] = (kinds * 4)[:4]
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            given[name] = _small_config(type(part))
    return config_class(**given | _OWN_SETTINGS.get(config_class.model_type, {}))


def small_model(kind):
    """The model in fp32 with eager attention. Raises if these sizes do not suit the architecture."""
    config = _small_config(transformers.CONFIG_MAPPING[kind])
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    assert outline.num_parameters() < MAX_PARAMETERS, "it is too large"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for parameter in model.parameters():  # As initialized, attention is nearly uniform, and many gates are shut.
        if parameter.is_floating_point():
            parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


def _forward(model, **options):
    return model(_tokens(2), **options).logits


def _padded(model):
    return model(_tokens(2), attention_mask=_padding_mask()).logits[:, PADDING:]


def _generate(model, batch=2, **options):
    options.setdefault("attention_mask", torch.ones(batch, LENGTH, dtype=torch.long))
    result = model.generate(
        _tokens(batch), max_new_tokens=4, do_sample=False, eos_token_id=None, pad_token_id=0, disable_compile=True,
        output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    return torch.stack(result.logits, 1)


def _tokens(batch):
    """They repeat, so that prompt lookup finds a draft."""
    return (torch.arange(LENGTH) % 7 * 5 + torch.arange(batch)[:, None] + 3) % VOCABULARY


def _padding_mask():
    return (torch.arange(LENGTH) >= torch.tensor([[0], [PADDING]])).long()


CALLS = {
    "no cache": lambda model: _forward(model, use_cache=False),
    "padding": _padded,
    "logits_to_keep": lambda model: _forward(model, logits_to_keep=4),
    "dynamic cache": _generate,
    "static cache": lambda model: _generate(model, cache_implementation="static"),
    "static cache, padding": lambda model: _generate(
        model, cache_implementation="static", attention_mask=_padding_mask()
    ),
    "prompt lookup": lambda model: _generate(model, 1, prompt_lookup_num_tokens=3),
}


@torch.no_grad()
def eager_logits(model):
    """By the name of each call that works with eager attention."""
    logits = {}
    for name, call in CALLS.items():
        with contextlib.suppress(Exception):
            logits[name] = call(model)
    return {name: x for name, x in logits.items() if x.isfinite().all()}
