"""The mask function of `attn_implementation="cutlass_ops"`, and the models that it can serve."""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import causal_mask_function, sdpa_mask


def make_mask(*args: Any, config: object = None, **kwargs: Any) -> Tensor | None:
    """SDPA's mask: bool, so that our kernels can drop keys, or None where the causal flag says it all."""
    check_model(type(config).__module__)
    if (
        not torch.compiler.is_compiling()
        and kwargs.get("mask_function") is causal_mask_function
        and (kwargs.get("q_length"), kwargs.get("kv_offset"), kwargs.get("allow_is_causal_skip")) == (1, 0, False)
        and not kwargs.get("allow_is_bidirectional_skip")
        and not args
    ):
        return _step_mask(**kwargs)
    return sdpa_mask(*args, config=config, **kwargs)


def _step_mask(
    batch_size: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor:
    """The same for one token and a static cache, in a third of the launches. The GPU idles while they are made."""
    seen = torch.arange(kv_length, device=device) <= q_offset
    if attention_mask is not None:
        seen = seen & F.pad(attention_mask[:batch_size], (0, kv_length - attention_mask.shape[1]))
    return seen.view(-1, 1, 1, kv_length).expand(batch_size, -1, -1, -1)


def check_model(source: str) -> None:
    """transformers lets any model take a registered attention, even one that would misread the mask."""
    if _has_its_own_attention(source):
        raise ValueError(
            f'attn_implementation="cutlass_ops" cannot serve the model of {source}, which has an attention of its own; '
            "load it without that argument"
        )


@torch.compiler.assume_constant_result
def _has_its_own_attention(source: str) -> bool:
    """`source` names the Python module of a model's config or of one of its layers."""
    modeling = source.replace(".configuration_", ".modeling_")
    return ".modeling_" in modeling and modeling in sys.modules and _cannot_be_swapped(modeling)


@functools.cache
def _cannot_be_swapped(modeling: str) -> bool:
    names = vars(sys.modules[modeling])
    models: list[Any] = [
        value
        for value in names.values()
        if isinstance(value, type) and issubclass(value, PreTrainedModel) and value.__module__ == modeling
    ]
    is_swappable = any(model._supports_sdpa or model._supports_flex_attn for model in models)
    return bool(models) and not (is_swappable and "ALL_ATTENTION_FUNCTIONS" in names)
