"""Registers `attn_implementation="cutlass_ops"` once transformers is imported.

It stands outside `hf`, which imports transformers, and loads that package at the attention's first call.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from cutlass_ops.utils.imports import after_import

NAME = "cutlass_ops"


def register_attention() -> None:
    after_import("transformers.modeling_utils", _register_forward)
    after_import("transformers.masking_utils", _register_mask)


def _register_forward(modeling_utils: ModuleType) -> None:
    if hasattr(modeling_utils, "AttentionInterface"):  # An older transformers must still import.
        modeling_utils.AttentionInterface.register(NAME, _attention_forward)
        nn.modules.module.register_module_module_registration_hook(_register_refusal)


def _register_mask(masking_utils: ModuleType) -> None:
    masking_utils.AttentionMaskInterface.register(NAME, _make_mask)


def _attention_forward(*args: Any, **kwargs: Any) -> Any:
    from cutlass_ops.hf.attention import attention_forward

    return attention_forward(*args, **kwargs)


def _make_mask(*args: Any, **kwargs: Any) -> Any:
    from cutlass_ops.hf.masks import make_mask

    return make_mask(*args, **kwargs)


def _register_refusal(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Some models, such as GPT-Neo, look the name up in a table of their own as they are built: a bare KeyError."""
    config, modeling = vars(parent).get("config"), sys.modules.get(type(parent).__module__)
    if modeling is not None and getattr(config, "__dict__", {}).get("_attn_implementation_internal") == NAME:
        for table_name, table in vars(modeling).items():
            if table_name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
                table.setdefault(NAME, partial(_refuse, modeling.__name__))


def _refuse(source: str, *args: object, **kwargs: object) -> None:
    from cutlass_ops.hf.masks import refuse_model

    refuse_model(source)
