"""`optimize`, and those of its parts that change how a model generates."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from cutlass_ops import settings
from cutlass_ops.hf.batching.start import Starter
from cutlass_ops.hf.checkpoints import prepare
from cutlass_ops.hf.generation import narrowing
from cutlass_ops.hf.generation.engine import Engine
from cutlass_ops.hf.generation.passes import PROMPT, STEP
from cutlass_ops.hf.generation.recurrence import OTHER_RULE
from cutlass_ops.hf.generation.snapshot import decoder_layers
from cutlass_ops.hf.loading.repacking import repack
from cutlass_ops.hf.masks import check_model
from cutlass_ops.hf.quantizing import check_choice, quantize_weights, why_none_changed
from cutlass_ops.ops.checks import HALF

_QUANTIZED, _ATTENTION, _LOOP = "quantized layers", "attention", "the token loop"
_CACHE = "the FP8 cache"


@dataclass
class Summary:
    """By the name of each part: what it does if it is on, or else why it is off."""

    on: dict[str, str] = field(default_factory=dict)
    off: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        states = ("on ", self.on), ("off", self.off)
        return "\n".join(f"{state}  {name}: {text}" for state, parts in states for name, text in parts.items())

    def note(self, name: str, effect: str, why_not: str | None) -> None:
        (self.on if why_not is None else self.off)[name] = why_not or effect


def optimize(model: nn.Module, weights: str | None = None, kv_cache: str | None = None) -> Summary:
    """Makes `generate()` of a transformers model, or of a peft model around one, as fast as we can. It works in place.

    The first `generate()` compiles. On a CPU nothing is changed. `weights` is "fp8", "int8" or "int4", and quantizes
    the decoder's linears and experts. `kv_cache` is "fp8" or "unquantized"; with None, the cache stays as it is.
    """
    check_choice(weights)
    check_cache_choice(kv_cache)
    inner, summary = _transformers_model(model), Summary()
    if inner.device.type != "cuda" and settings.route() != "always":
        summary.off["everything"] = "the model is not on an NVIDIA GPU, so nothing was changed"
        return summary
    if why_not := repack(inner):
        summary.off["repacking"] = why_not
    if weights is not None:
        quantized = quantize_weights(inner, weights)
        summary.note("weights", f"{len(quantized.changed)} layers are now in {weights}", why_none_changed(quantized))
        if quantized.changed and quantized.skipped:
            summary.off["other weights"] = "; ".join(dict.fromkeys(quantized.skipped.values()))
    prepared = prepare(inner)
    if prepared.changed:
        summary.on[_QUANTIZED] = f"{len(prepared.changed)} run on our ops"
    if prepared.skipped:
        reasons = "; ".join(dict.fromkeys(prepared.skipped.values()))
        summary.off[f"other {_QUANTIZED}" if prepared.changed else _QUANTIZED] = reasons
    summary.note(_ATTENTION, "runs on our ops", _switch_attention(inner))
    if not isinstance(inner, GenerationMixin):
        summary.off["generate()"] = f"{type(inner).__name__} does not generate"
        return summary

    compile_prefill(inner)
    compile_decode(inner)
    prepare_batching(inner)
    engine = Engine.of(inner)
    if kv_cache is not None:
        why_not = _why_no_fp8_cache(inner) if kv_cache == "fp8" else None
        engine.cache_dtype = narrowing.FP8 if kv_cache == "fp8" and not why_not else None
        if why_not:
            summary.off[_CACHE] = why_not
    _set_hub_kernels_aside(inner, engine)
    summary.note(PROMPT, "compiled, and replayed if it is short", engine.why_not_compiled(PROMPT))
    summary.note(STEP, "compiled and replayed, on a cache that grows", engine.why_not_compiled(STEP))
    if engine.cache_dtype is not None:
        summary.note(_CACHE, "in the compiled passes", None if STEP in summary.on else f"it needs {STEP}")
    summary.note(
        _LOOP,
        "greedy choice and sampling run on the GPU; a call that needs a slower path warns once",
        None if STEP in summary.on else f"it needs {STEP}",
    )
    summary.note(
        "continuous batching",
        "attention reads the paged cache in place; a model that needs transformers' attention warns once",
        None if _ATTENTION in summary.on else "it needs our attention",
    )
    return summary


def check_cache_choice(kv_cache: object) -> None:
    if kv_cache not in (None, "fp8", "unquantized"):
        raise ValueError(f"kv_cache is {kv_cache!r}; it must be None, 'fp8' or 'unquantized'")


def _set_hub_kernels_aside(model: Any, engine: Engine) -> None:
    """transformers 5.27 loads a model with kernels from the hub, whose code we cannot trace.

    They are put back if we compile no step anyway, or if the model has a scan, such as Mamba's, that needs them.
    """
    if hasattr(model, "reset_kernels") and model.use_kernels:
        model.reset_kernels()
        if engine.why_not_compiled(STEP) or engine.why_not_compiled(PROMPT) == OTHER_RULE:
            model.set_use_kernels(True)


def _why_no_fp8_cache(model: Any) -> str | None:
    if model.dtype not in HALF:
        return f"the model is in {model.dtype}, not bf16 or fp16"
    is_old = model.device.type == "cuda" and torch.cuda.get_device_capability(model.device) < (8, 9)
    return "Inductor writes FP8 only on sm89 and newer" if is_old else None


def compile_prefill(model: nn.Module) -> list[str]:
    """Has `generate()` compile the prompt's pass, once for each kind of layer, and returns the layers' names.

    It works in place, on every transformers model within `model`. A plain forward runs as before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    layers: set[nn.Module] = set()
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and isinstance(each, GenerationMixin):
            Engine.of(each).passes |= {PROMPT}
            layers.update(decoder_layers(each))
    return [name for name, layer in model.named_modules() if layer in layers]


def compile_decode(model: nn.Module) -> None:
    """Has `generate()` compile its decode step, replay it as one CUDA graph, and choose tokens on the GPU.

    It works in place. A call that has its own `compile_config` runs as before.
    """
    inner = _transformers_model(model)
    if isinstance(inner, GenerationMixin):
        engine = Engine.of(inner)
        engine.passes |= {STEP}
        vars(inner)["get_compiled_call"] = engine.get_compiled_call


def prepare_batching(model: nn.Module) -> None:
    """Has continuous batching, as in `generate_batch()`, read its paged cache in place with our ops.

    It works in place, and takes effect whenever the model's attention is "cutlass_ops".
    """
    inner = _transformers_model(model)
    if isinstance(inner, GenerationMixin):
        vars(inner)["init_continuous_batching"] = Starter(inner)


def _transformers_model(model: Any) -> Any:
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # peft's wrapper
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(
            f"model is of type {type(model).__name__}; it must be a transformers.PreTrainedModel. "
            'For any other module, use torch.compile(model, backend="cutlass_ops")'
        )
    return inner


def _switch_attention(model: Any) -> str | None:
    """Returns why not, if it is left. Any other attention was chosen for something that ours may lack."""
    if (current := model.config._attn_implementation) not in ("sdpa", "eager", "cutlass_ops"):
        return f"the model keeps its {current!r}"
    try:
        for each in model.modules():
            if isinstance(each, PreTrainedModel) and not each.config.sub_configs:  # A composite has no attention.
                check_model(type(each).__module__)
    except ValueError:
        return "the model has an attention of its own"
    model.set_attn_implementation("cutlass_ops")
    return None if model.config._attn_implementation == "cutlass_ops" else "the model cannot change its attention"
