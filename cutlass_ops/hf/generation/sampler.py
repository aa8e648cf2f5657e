"""transformers' commonest logits processors and stopping criteria, as the state of our sampling kernels."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import generation as stock

from cutlass_ops.hf.generation import graphs
from cutlass_ops.hf.generation.workspace import Workspace
from cutlass_ops.ops import sampling

# The order in which the kernels apply them
_PROCESSORS = (
    stock.RepetitionPenaltyLogitsProcessor,
    stock.MinLengthLogitsProcessor,
    stock.MinNewTokensLengthLogitsProcessor,
    stock.SuppressTokensLogitsProcessor,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.MinPLogitsWarper,
)


def why_no_kernel(processors: Iterable[Any], criteria: Iterable[Any], prompt_length: int) -> str | None:
    remaining = iter(_PROCESSORS)
    for each in processors:
        is_usual = getattr(each, "filter_value", -math.inf) == -math.inf and getattr(each, "min_tokens_to_keep", 1) == 1
        if type(each) not in remaining or not is_usual or _ignored(each).max() > prompt_length:
            return f"it has the logits processor {_name(each)}"
    if len({tuple(_ids(each.eos_token_id)) for each in processors if hasattr(each, "eos_token_id")}) > 1:
        return "its minimum lengths are for different tokens"
    for each in criteria:
        if type(each) not in (stock.MaxLengthCriteria, stock.EosTokenCriteria):
            return f"it has the stopping criterion {_name(each)}"
    return None


def options_of(rules: Iterable[Any], prompt: Tensor, config: Any) -> dict[str, Any]:
    """Returns those of `sampling.start`, for processors and criteria that `why_no_kernel` accepts."""
    length, pad = prompt.shape[1], config._pad_token_tensor
    options: dict[str, Any] = {"pad": 0 if pad is None else int(pad), "min_steps": 0, "stop": []}
    for rule in rules:
        match rule:
            case stock.RepetitionPenaltyLogitsProcessor():
                is_ignored = torch.arange(length, device=prompt.device) < _ignored(rule).to(prompt.device)
                options |= {"penalty": rule.penalty, "seen": prompt.masked_fill(is_ignored, -1)}
            case stock.MinLengthLogitsProcessor() | stock.MinNewTokensLengthLogitsProcessor():
                least = getattr(rule, "min_length", None)
                least = rule.prompt_length_to_skip + rule.min_new_tokens if least is None else least
                options |= {"min_steps": max(options["min_steps"], least - length), "late": _ids(rule.eos_token_id)}
            case stock.SuppressTokensLogitsProcessor():
                options["suppressed"] = _ids(rule.suppress_tokens)
            case stock.EosTokenCriteria():
                options["stop"] += _ids(rule.eos_token_id)
            case _:
                names = "temperature", "top_k", "top_p", "min_p"
                options |= {name: getattr(rule, name) for name in names if hasattr(rule, name)}
    return options


class Sampler:
    """A call chooses each sequence's next token, into `state.tokens`. Graphs with the same `key` serve any options."""

    def __init__(
        self, workspace: Workspace, tokens: Tensor, vocabulary: int, draws: bool, options: dict[str, Any]
    ) -> None:
        self._draws, self.key = draws, ("sampler", draws)
        layouts = sampling.layouts(len(tokens), vocabulary).items()
        self.state = sampling.State(tokens.view(-1), **{x: workspace.tensor(x, *layout) for x, layout in layouts})
        with graphs.launching:
            sampling.start(self.state, draws, **options)

    def __call__(self, logits: Tensor) -> None:
        sampling.choose(logits, self.state, self._draws)


def _ignored(processor: Any) -> Tensor:
    """How many of the first tokens a repetition penalty passes over, as a column."""
    length = getattr(processor, "prompt_ignore_length", None)
    return torch.as_tensor(0 if length is None else length).view(-1, 1)


def _ids(tokens: Any) -> list[int]:
    return torch.as_tensor(tokens).flatten().long().tolist()


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
