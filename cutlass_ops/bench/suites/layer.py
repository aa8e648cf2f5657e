"""The ops that the pass makes of a decode layer on Hopper, each against the same steps under stock torch.compile."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.bench.baselines import compiled, like
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.inputs import Inputs, floor_bytes
from cutlass_ops.bench.kernel_case import KernelCase, Problem
from cutlass_ops.bench.reference import EPS
from cutlass_ops.ops import (
    fused_decode_attention,
    fused_grouped_mm,
    fused_mm,
    gated_delta_step,
    grouped_mm,
    plan_mask,
    route_tokens,
)

_TOLERANCE = 2**-6  # a few roundings to bf16
_TAPS = 4  # of a delta-net's convolution
_CHOICES = 8  # experts a token


def _in_float32(function: Any, call: partial[Any]) -> Tensor:
    """Returns the function of a call's arguments, widened. A cache that it writes is a copy."""
    return function(*(x.float() if x.is_floating_point() else x for x in call.args))


def _problem(ours: list[partial[Any]], stock: Any, floor: int | None) -> Problem:
    return Problem(
        ours, {"compiled": like(ours, compiled(stock))}, partial(_in_float32, stock, ours[0]), _TOLERANCE, floor
    )


@dataclass(frozen=True)
class NormedMm(KernelCase):
    m: int
    n: int
    k: int

    label = "normed_mm"

    def problem(self, make: Inputs) -> Problem:
        x, norm = make.activations(self.m, self.k, "bf16"), make.around(1, self.k).bfloat16()
        weight = make.weight(self.k, self.n, "bf16")
        ours = [partial(_our_normed_mm, x, norm, *copy) for copy in make.rotation(weight)]
        return _problem(ours, _normed_mm, floor_bytes(x, weight.nbytes, self.n))


def _our_normed_mm(x: Tensor, norm: Tensor, weight: Tensor) -> Tensor:
    return fused_mm.OP(x, [weight], [], [], [], [], norm_weight=norm, eps=EPS)[0]


def _normed_mm(x: Tensor, norm: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, norm.shape, norm, EPS) @ weight


@dataclass(frozen=True)
class NewToken(KernelCase):
    """The rotary embedding, the cache's write, the mask's plan and the attention."""

    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128

    label = "new_token"

    def problem(self, make: Inputs) -> Problem:
        def normal(heads: int, tokens: int) -> Tensor:
            return torch.randn(self.batch, heads, tokens, self.head_size, device=make.device).bfloat16()

        new = normal(self.heads, 1), normal(self.kv_heads, 1), normal(self.kv_heads, 1)
        caches, angles = [normal(self.kv_heads, self.length) for _ in range(2)], normal(1, 1)[:, 0, 0]
        position = torch.tensor([self.length - 1], device=make.device)
        mask = torch.ones(self.batch, 1, 1, self.length, dtype=torch.bool, device=make.device)
        others = position, angles.cos(), angles.sin(), mask
        ours = [partial(_our_new_token, *new, *copies, *others) for copies in make.rotation(*caches)]
        return _problem(ours, _new_token, 2 * caches[0].nbytes)


def _our_new_token(*tensors: Tensor) -> Tensor:
    q, *given, position, cos, sin, mask = tensors
    options = dict(cos=cos, sin=sin, rotary=q.shape[3], mask=mask, mask_plan=plan_mask.OP(mask, False))
    return fused_decode_attention.OP(q, *given, position.expand(len(q)), **options)


def _new_token(*tensors: Tensor) -> Tensor:
    q, k, v, keys, values, position, cos, sin, mask = tensors

    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None, None] + torch.cat([-second, first], -1) * sin[:, None, None]

    keys.index_copy_(2, position, turned(k))
    values.index_copy_(2, position, v)
    return F.scaled_dot_product_attention(turned(q), keys, values, mask, enable_gqa=True)


@dataclass(frozen=True)
class RoutedExperts(KernelCase):
    """From the router's logits to the residual sum. `n` is an expert's width."""

    tokens: int
    groups: int = 128
    n: int = 768
    k: int = 2048

    label = "routed_experts"

    def problem(self, make: Inputs) -> Problem:
        x, logits = make.activations(self.tokens, self.k, "bf16"), make.around(1, self.tokens, self.groups)
        up = make.weight(self.k, self.groups * self.n, "bf16").T.view(self.groups, self.n, self.k)
        down = make.activations(self.groups * self.k, self.n, "bf16").view(self.groups, self.k, self.n)
        read = (up.nbytes + down.nbytes) * len(logits.topk(_CHOICES).indices.unique()) // self.groups
        ours = [partial(_our_experts, x, logits, *copies) for copies in make.rotation(up, down, nbytes=read)]
        return _problem(ours, _experts, read)


def _our_experts(x: Tensor, logits: Tensor, up: Tensor, down: Tensor) -> Tensor:
    rule = _CHOICES, "none", torch.float32, 1, 1, 1, 0.0, "softmax", 0.0, 1.0
    weights, _, offsets, _, _, tokens, places = route_tokens.OP(logits, None, x.dtype, *rule)
    hidden = grouped_mm.OP(x, up.mT, offsets, gather=tokens, activation="silu")
    return fused_grouped_mm.OP(hidden, down.mT, offsets, places.view_as(weights), weights, residual=x)


def _experts(x: Tensor, logits: Tensor, up: Tensor, down: Tensor) -> Tensor:
    best, ids = logits.topk(_CHOICES)
    rows = down[ids] @ F.silu(up[ids] @ x[:, None, :, None])
    return x + (rows[..., 0] * best.softmax(1)[..., None].to(x.dtype)).sum(1)


@dataclass(frozen=True)
class DeltaNetStep(KernelCase):
    """From the projections to the gated norm. A steady input and a decay of zero make every call's result the same."""

    batch: int
    heads: int = 32
    kv_heads: int = 16
    head_size: int = 128

    label = "delta_net_step"

    def problem(self, make: Inputs) -> Problem:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, device=make.device).bfloat16()

        batch, heads, size = self.batch, self.heads, self.head_size
        x = normal(batch, (2 * self.kv_heads + heads) * size)
        weight, window = normal(x.shape[1], _TAPS), x[..., None].repeat(1, 1, _TAPS)
        state = normal(batch, heads, size, size).float()
        gates = normal(batch, heads), normal(heads), normal(heads) + 20, normal(batch, heads)
        others = *gates, normal(batch, heads, size), normal(size)
        ours = [partial(gated_delta_step.OP, x, *copies, *others) for copies in make.rotation(window, weight, state)]
        return _problem(ours, _delta_net, 2 * state.nbytes)


def _delta_net(*tensors: Tensor) -> Tensor:
    x, window, weight, state, dt, dt_bias, a_log, beta, gate, norm = tensors
    batch, heads, size, _ = state.shape
    window.copy_(torch.cat([window[..., 1:], x[..., None]], 2))
    mixed = F.silu((window.float() * weight).sum(2)).view(batch, -1, size)
    qk = mixed[:, :-heads] * torch.rsqrt(mixed[:, :-heads].square().sum(2, keepdim=True) + 1e-6)
    q, k = (each.repeat_interleave(heads // each.shape[1], 1)[..., None] for each in qk.chunk(2, 1))
    kept = state * torch.exp(-a_log.float().exp() * F.softplus(dt.float() + dt_bias))[..., None, None]
    new = kept + k * ((mixed[:, -heads:] - (kept * k).sum(2)) * beta.float().sigmoid()[..., None])[:, :, None]
    state.copy_(new)
    return (F.rms_norm((new * q).sum(2) * size**-0.5, [size], norm.float(), 1e-6) * F.silu(gate.float())).to(x.dtype)


SUITE = Suite(
    "layer",
    "The fused ops of a decode layer, against the same steps compiled",
    [
        Target("fused_mm", [NormedMm(m, 6144, 4096) for m in (1, 4)]),
        Target("fused_decode_attention and plan_mask", [NewToken(batch, 2048) for batch in (1, 16)]),
        Target("route_tokens, grouped_mm and fused_grouped_mm", [RoutedExperts(tokens) for tokens in (1, 4)]),
        Target("gated_delta_step", [DeltaNetStep(batch) for batch in (1, 16)]),
    ],
)
