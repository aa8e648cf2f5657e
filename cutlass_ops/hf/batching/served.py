"""The model as transformers' manager sees it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.hf.attention import PagedCall
from cutlass_ops.hf.batching.batch import Batch

# With "flash" in its attention's name, the manager builds no mask and captures CUDA graphs. With "paged|" it keeps it.
_NAME_FOR_MANAGER = "paged|cutlass_ops_flash"


class Served:
    """Stands for the model, with a config of its own. So the model does not change, and `generate()` still works."""

    config: Any
    _model: Any

    def __init__(self, model: Any) -> None:
        config = copy.deepcopy(model.config)
        config._attn_implementation = _NAME_FOR_MANAGER
        vars(self).update(_model=model, config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def eval(self) -> "Served":
        self._model.eval()
        return self

    def __call__(self, **arguments: Any) -> Any:
        if "write_index" not in arguments:  # The manager is finding the shapes to cache.
            return self._model(**arguments)
        kept = {name: arguments[name] for name in ("position_ids", "logits_to_keep") if name in arguments}
        return forward(self._model, Batch(arguments), arguments["input_ids"], **kept)


def forward(model: Any, batch: Callable[[PagedCall], Tensor], input_ids: Tensor, **arguments: Any) -> Any:
    """Runs the model with no cache of its own. Given a mask of four dimensions, it builds none."""
    no_mask = input_ids.new_empty((1, 1, 0, 0), dtype=torch.bool)
    return model(input_ids=input_ids, attention_mask=no_mask, use_cache=False, paged_batch=batch, **arguments)
