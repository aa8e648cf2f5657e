"""Dynamic and long RoPE, which read the positions on the host. Up to the model's original length they are constant."""

import math
from typing import Any

from torch import Tensor


def limit(module: Any) -> float:
    """How many positions the module embeds as `freeze` has it do. That is any number, for other modules."""
    if (kind := _changing_kind(module)) is None:
        return math.inf
    if kind == "longrope":
        return module.config.rope_parameters["original_max_position_embeddings"]
    has_grown = isinstance(module.max_seq_len_cached, Tensor)  # Only its own forward resets it.
    return 0 if has_grown else module.original_max_seq_len


def freeze(module: Any) -> None:
    """Gives a copy of a module its original frequencies for good."""
    if _changing_kind(module):
        module.rope_type, module.inv_freq = "default", module.original_inv_freq


def _changing_kind(module: Any) -> str | None:
    kind = vars(module).get("rope_type")
    return kind if kind in ("dynamic", "longrope") and hasattr(module, "original_inv_freq") else None
