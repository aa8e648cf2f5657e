"""The mask function of `attn_implementation="cutlass_ops"`, and the models that it can serve."""

import functools
import inspect
import re
import sys
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import causal_mask_function, sdpa_mask

_ASKS_FOR_SDPA = re.compile(r"""(==|!=|\bin\b).*["']sdpa["']|["']sdpa["']\s*(==|!=|(not )?in\b)""")


def make_mask(*args: Any, config: object = None, **kwargs: Any) -> Tensor | None:
    """Returns SDPA's mask, which is bool so that our kernels can drop keys.

    It is None where the causal flag says it all, unless the model might count on having a mask.
    """
    check_model(type(config).__module__)
    if kwargs.get("q_length") != 1 and not _may_omit_mask(type(config).__module__):
        kwargs["allow_is_causal_skip"] = False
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
    """Returns the mask of one token over a static cache, in a third of `sdpa_mask`'s launches."""
    seen = torch.arange(kv_length, device=device) <= q_offset
    if attention_mask is not None:
        seen = seen & F.pad(attention_mask[:batch_size], (0, kv_length - attention_mask.shape[1]))
    return seen.view(-1, 1, 1, kv_length).expand(batch_size, -1, -1, -1)


def check_model(source: str) -> None:
    """Refuses a model that would misread the mask: transformers lets any model take a registered attention.

    `source` names the Python module of the model's config, or of one of its layers.
    """
    if _has_its_own_attention(source):
        refuse_model(source)


def refuse_model(source: str) -> NoReturn:
    raise ValueError(
        f'attn_implementation="cutlass_ops" cannot serve the model of {source}, which has an attention of its own; '
        "load it without that argument"
    )


@torch.compiler.assume_constant_result
def _has_its_own_attention(source: str) -> bool:
    modeling = _modeling_module(source)
    return modeling is not None and _cannot_be_swapped(modeling)


@torch.compiler.assume_constant_result
def _may_omit_mask(source: str) -> bool:
    modeling = _modeling_module(source)
    return modeling is not None and _follows_sdpa(modeling)


def _modeling_module(source: str) -> ModuleType | None:
    name = source.replace(".configuration_", ".modeling_")
    return sys.modules.get(name) if ".modeling_" in name else None


def _models(modeling: ModuleType) -> list[Any]:
    classes = [value for value in vars(modeling).values() if isinstance(value, type)]
    return [model for model in classes if issubclass(model, PreTrainedModel) and model.__module__ == modeling.__name__]


@functools.cache
def _cannot_be_swapped(modeling: ModuleType) -> bool:
    models = _models(modeling)
    is_swappable = any(model._supports_sdpa or model._supports_flex_attn for model in models)
    return bool(models) and not (is_swappable and hasattr(modeling, "ALL_ATTENTION_FUNCTIONS"))


@functools.cache
def _follows_sdpa(modeling: ModuleType) -> bool:
    """Whether an architecture is written for a causal flag in place of a mask, whatever the attention's name.

    One that asks whether its attention is "sdpa" takes any other for eager. Gemma 4 then drops queries, and relies on
    the mask to say which are left.
    """
    try:
        code = inspect.getsource(modeling)
    except OSError:
        return False
    takes_flag = any(model._supports_sdpa or model._supports_flash_attn for model in _models(modeling))
    return takes_flag and not _ASKS_FOR_SDPA.search(code)
