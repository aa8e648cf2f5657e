"""`optimize`, and the two of its parts that compile `generate()`."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from cutlass_ops import settings
from cutlass_ops.hf.checkpoints import prepare
from cutlass_ops.hf.generation.engine import Engine
from cutlass_ops.hf.generation.passes import PROMPT, STEP
from cutlass_ops.hf.generation.snapshot import decoder_layers
from cutlass_ops.hf.masks import check_model

_QUANTIZED, _ATTENTION, _LOOP = "quantized layers", "attention", "the token loop"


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


def optimize(model: nn.Module) -> Summary:
    """Makes `generate()` of a transformers model, or of a peft model around one, as fast as we can. It works in place.

    The first `generate()` compiles. On a CPU nothing is changed.
    """
    inner, summary = _transformers_model(model), Summary()
    if inner.device.type != "cuda" and settings.route() != "always":
        summary.off["everything"] = "the model is not on an NVIDIA GPU, so nothing was changed"
        return summary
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
    engine = Engine.of(inner)
    summary.note(PROMPT, "compiled, and replayed if it is short", engine.why_not_compiled(PROMPT))
    summary.note(STEP, "compiled and replayed, on a cache that grows", engine.why_not_compiled(STEP))
    summary.note(
        _LOOP,
        "greedy choice and sampling run on the GPU; a call that needs a slower path warns once",
        None if STEP in summary.on else f"it needs {STEP}",
    )
    return summary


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
