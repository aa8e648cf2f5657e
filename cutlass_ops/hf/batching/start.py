"""What takes the place of a model's `init_continuous_batching`, through which `generate_batch` and the server go."""

import copy
import logging
from typing import Any

import torch
from transformers import ContinuousBatchingConfig

from cutlass_ops.hf.batching import trial
from cutlass_ops.hf.batching.served import Served

log = logging.getLogger("cutlass_ops")

_OURS = "cutlass_ops"


class Starter:
    """Returns transformers' own manager: with our attention if it can serve the model, and otherwise with stock's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._warned: set[str] = set()

    @torch.no_grad()
    def __call__(
        self, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> Any:
        model, arguments = self._model, (generation_config, continuous_batching_config, workload_hints)
        kept = getattr(model, "_cached_continuous_batching_manager", None)
        if kept is not None and isinstance(kept.model, Served):
            if model.config._attn_implementation == _OURS:
                return kept
            model.destroy_cached_continuous_batching_manager()  # It was made for an attention that is gone.
        if model.config._attn_implementation != _OURS:
            return type(model).init_continuous_batching(model, *arguments)
        if kept is not None:
            reason: str | None = "the model keeps a manager that was made with transformers' attention"
        else:
            reason = trial.why_not_served(model.eval())
        if reason is None:
            return self._with_our_attention(*arguments)
        self._warn(f"runs transformers' attention: {reason}")
        return self._with_stock_attention(*arguments)

    def _with_our_attention(self, generation_config: Any, given: Any, hints: Any) -> Any:
        from transformers.generation.continuous_batching import initialization

        model = self._model
        given = given or getattr(generation_config or model.generation_config, "continuous_batching_config", None)
        config = copy.copy(given) if isinstance(given, ContinuousBatchingConfig) else ContinuousBatchingConfig()
        if config.use_cuda_graph is None and trial.waits_for_gpu(model):
            self._warn("runs without CUDA graphs: the model reads a tensor on the host")
            config.use_cuda_graph = False

        # The manager gives a block table only to FlashAttention. Without one, it lists every key's row at every step.
        resolved = copy.copy(config)
        initialization.resolve_using_hints(resolved, hints)
        initialization.resolve_without_hints(resolved)
        config.max_blocks_per_request = 0
        manager = type(model).init_continuous_batching(Served(model), generation_config, config, hints)
        _wait_after_setting_up(manager, model.device)
        if not _has_window(model.config.get_text_config()):
            manager.continuous_batching_config.max_blocks_per_request = resolved.max_blocks_per_request
        return manager

    def _with_stock_attention(self, *arguments: Any) -> Any:
        """The manager accepts only the attentions that it knows by name."""
        model = self._model
        model.set_attn_implementation(model.get_correct_attn_implementation(None))
        try:
            manager = type(model).init_continuous_batching(model, *arguments)
        except BaseException:
            model.set_attn_implementation(_OURS)
            raise
        manager._original_attn_impl = _OURS  # It goes back to this when it stops.
        return manager

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("continuous batching %s", message)


def _wait_after_setting_up(manager: Any, device: torch.device) -> None:
    """transformers 5.17 clears its inputs on one stream, and copies the first batch in on another that does not wait.

    On a busy GPU the copy comes first and is wiped. Later releases wait themselves, and have no such method.
    """
    if create := getattr(manager, "_create_batch_processor", None):

        def create_and_wait() -> Any:
            processor = create()
            torch.get_device_module(device).synchronize(device)
            return processor

        manager._create_batch_processor = create_and_wait


def _has_window(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) is not None if kinds is None else "sliding_attention" in kinds
