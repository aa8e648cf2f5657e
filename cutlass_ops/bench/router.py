"""Makes a random MoE model choose the same experts whatever the rounding.

A random router has near ties. Two correct variants then send a token to different experts, and their logits lie too
far apart to show a wrong kernel. Here the choice depends on the token alone, by a wide margin. The work is the same.
"""

from typing import Any

import torch


def pin_routing(model: Any) -> None:
    """Each embedding names its experts in the first channels, which no layer writes and each router shuffles."""
    experts, top = model.config.num_experts, model.config.num_experts_per_tok
    votes = model.model.embed_tokens.weight[:, :experts]
    chosen = torch.rand(votes.shape, device=votes.device).topk(top).indices
    votes.zero_().scatter_(1, chosen, 0.2 + 0.1 * torch.rand_like(chosen, dtype=votes.dtype))
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:experts] = 0
        layer.mlp.experts.down_proj[:, :experts] = 0
        layer.mlp.gate.weight.zero_().scatter_(1, torch.randperm(experts, device=votes.device)[:, None], 1)
