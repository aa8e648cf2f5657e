"""A call of `route_tokens`, as its launcher and its reference take it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_EXPERTS = 512
MAX_CHOICES = 16  # for each token
MAX_GROUPS = 16


@dataclass(frozen=True)
class Rule:
    """How a token picks its experts, and weights them. Of equal scores, the first wins."""

    choices: int
    scoring: str = "none"  # from logits to scores: "softmax", "sigmoid" or "none"
    scores_dtype: torch.dtype = torch.float32  # Scores are rounded to it, since that decides the ties.
    groups: int = 1  # of adjacent experts
    kept_groups: int = 1
    group_terms: int = 1  # A group's score is the sum of its best one or two.
    dropped_score: float = 0.0  # of the experts in the other groups
    normalization: str = "none"  # of the chosen scores: "sum", "softmax" or "none"
    eps: float = 0.0  # is added to that sum
    factor: float = 1.0


class Routes(NamedTuple):
    """A *pair* is a token and one of its experts. Pairs are numbered token by token, and sorted stably by expert."""

    weights: Tensor  # [tokens, choices]
    ids: Tensor  # likewise, the best first
    offsets: Tensor  # int32 [experts]: where each expert's sorted pairs end
    sorted_ids: Tensor
    order: Tensor  # the number of each sorted pair
    sorted_tokens: Tensor
    places: Tensor  # where each pair is after the sort


class RouteRequest(NamedTuple):
    routes: Routes
    logits: Tensor
    bias: Tensor | None  # is added to the scores for the choice, but not for the weights
    rule: Rule
