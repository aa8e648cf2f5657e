"""Runs a model on two tokens, to find whether our attention can serve it, and whether a CUDA graph can hold it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from cutlass_ops import settings
from cutlass_ops.hf.attention import PagedCall, ops_take
from cutlass_ops.hf.batching.cache import token_shapes
from cutlass_ops.hf.batching.served import forward


def why_not_served(model: Any) -> str | None:
    if model.device.type != "cuda" and settings.route() != "always":
        return "the model is not on an NVIDIA GPU"
    if getattr(model.config.get_text_config(), "kv_lora_rank", None) is not None:
        return "the model has latent attention"
    try:
        calls, shapes = _attention_calls(model), token_shapes(model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"its forward raised {type(error).__name__}: {error}"
    if [getattr(call.module, "layer_idx", None) for call in calls] != list(range(len(shapes))):
        return "its layers do not each attend once"
    for call, shape in zip(calls, shapes, strict=True):
        if not call.is_plain:
            return "its attention has a mask or a bias of its own, or is not causal"
        if not ops_take(call.q, call.k, call.v, call.sinks):
            return f"our ops do not take its heads, {call.q.shape[3]} wide in {call.q.dtype}"
        if (call.k.shape[1::2], call.k.dtype, call.k.device) != (shape, model.dtype, model.device):
            return "its keys do not have the shape, the dtype or the device of the cache"
    return None


def waits_for_gpu(model: Any) -> bool:
    """Whether the forward reads a tensor on the host, as dynamic RoPE does."""
    if model.device.type != "cuda":
        return False
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            _attention_calls(model)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _attention_calls(model: Any) -> list[PagedCall]:
    calls = []

    def note(call: PagedCall) -> Tensor:
        calls.append(call)
        return call.q.new_zeros(1, 2, call.q.shape[1], call.v.shape[3])

    positions = torch.arange(2, dtype=torch.int32, device=model.device)[None]
    forward(model, note, torch.zeros_like(positions), position_ids=positions)
    return calls
