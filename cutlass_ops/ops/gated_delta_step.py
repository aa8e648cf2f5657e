"""`gated_delta_step`: a gated delta-net's work on one token, from its projections to its gated norm."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.kernels.common.delta_net import MAX_HEAD_SIZE, MAX_TAPS, StepRequest
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import limits
from cutlass_ops.ops.checks import FLOATS, check_tensor, refuse_shape
from cutlass_ops.ops.operator import Call, Launch, Operator, Output
from cutlass_ops.ops.rms_norm import EPS, normalized
from cutlass_ops.ops.schema import Mutated


def gated_delta_step(
    x: Tensor,
    conv_state: Tensor,
    conv_weight: Tensor,
    state: Tensor,
    dt: Tensor,
    dt_bias: Tensor,
    a_log: Tensor,
    beta: Tensor,
    gate: Tensor,
    norm_weight: Tensor,
    *,
    conv_bias: Tensor | None = None,
    scale: float | None = None,
    eps: float = EPS,
    qk_eps: float = EPS,
) -> Tensor:
    """Moves both states on by one token, in place, and returns `[B, H, V]` in the dtype of `gate`.

    In fp32 and for each head, with `q` and `k` scaled to length 1:

        q, k, v = silu(convolution(x))
        S *= exp(-exp(a_log) * softplus(dt + dt_bias))
        S += k ⊗ sigmoid(beta) * (v - k @ S)
        result = rms_norm(scale * q @ S, norm_weight) * silu(gate)

    Args:
        x: `[B, C]`: the queries of Hk heads, their keys, and the values of H heads, so `C = 2 Hk K + H V`. Each key
            head serves `H / Hk` value heads in a row. This and all but `state` are bf16, fp16 or fp32.
        conv_state: `[B, C, W]`, in the dtype of `x`: the last W inputs, from the oldest. W is at most 16.
        conv_weight: `[C, W]`.
        state: float32 `[B, H, K, V]`. K and V are at most 256.
        dt: `[B, H]`.
        dt_bias: `[H]`.
        a_log: `[H]`.
        beta: `[B, H]`, before its sigmoid.
        gate: `[B, H, V]`.
        norm_weight: `[V]`.
        conv_bias: `[C]`.
        scale: by default `K ** -0.5`.
        eps: is added to the norm's mean square.
        qk_eps: is added to the squared lengths of `q` and `k`.
    """
    return OPERATOR(
        x, conv_state, conv_weight, state, dt, dt_bias, a_log, beta, gate, norm_weight, conv_bias, scale, eps, qk_eps
    )


@dataclass
class GatedDeltaStep(Call):
    x: Tensor
    conv_state: Mutated
    conv_weight: Tensor
    state: Mutated
    dt: Tensor
    dt_bias: Tensor
    a_log: Tensor
    beta: Tensor
    gate: Tensor
    norm_weight: Tensor
    conv_bias: Tensor | None = None
    scale: float | None = None
    eps: float = EPS
    qk_eps: float = EPS

    name = "gated_delta_step"

    def check(self) -> list[Output]:
        x, state, conv_state = self.x, self.state, self.conv_state
        check_tensor("x", x, FLOATS, x.device)
        check_tensor("conv_state", conv_state, (x.dtype,), x.device)
        check_tensor("state", state, (torch.float32,), x.device)
        if x.ndim != 2:
            refuse_shape("x", x, "[B, C]")
        batch, channels = x.shape
        if state.ndim != 4 or state.shape[0] != batch or not all(0 < n <= MAX_HEAD_SIZE for n in state.shape[2:]):
            refuse_shape("state", state, f"[B, H, K, V] with B = {batch}, and K and V from 1 to {MAX_HEAD_SIZE}")
        if conv_state.shape[:-1] != x.shape or not 0 < conv_state.shape[2] <= MAX_TAPS:
            refuse_shape("conv_state", conv_state, f"[B, C, W] = [{batch}, {channels}, W], with W from 1 to {MAX_TAPS}")
        _, heads, key_size, value_size = state.shape
        key_heads = self._key_heads
        if not 0 < key_heads <= heads or heads % key_heads or channels != 2 * key_heads * key_size + heads * value_size:
            refuse_shape("x", x, f"[B, 2 Hk K + H V] with [H, K, V] = {list(state.shape[1:])}, and Hk a divisor of H")
        limits.check_count("x", channels, "channels")
        limits.check_count("state", batch * heads, "heads")
        shapes = {"conv_weight": conv_state.shape[1:], "conv_bias": (channels,), "norm_weight": (value_size,)}
        shapes |= {"dt": (batch, heads), "beta": (batch, heads), "dt_bias": (heads,), "a_log": (heads,)}
        for name, shape in (shapes | {"gate": (batch, heads, value_size)}).items():
            if (tensor := getattr(self, name)) is not None:
                check_tensor(name, tensor, FLOATS, x.device)
                if tensor.shape != shape:
                    refuse_shape(name, tensor, f"{list(shape)}, to go with x and the states")
        for name, tensor in {"conv_state": conv_state, "state": state}.items():
            if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
                raise ValueError(f"{name} is expanded; it is written to, so each element must have its own memory")
        for name, number in {"eps": self.eps, "qk_eps": self.qk_eps}.items():
            if not 0 <= number < math.inf:
                raise ValueError(f"{name} is {number}; it must be finite, and 0 or more")
        if self.scale is not None and not math.isfinite(self.scale):
            raise ValueError(f"scale is {self.scale}; it must be finite")
        return [Output(self.gate.shape, self.gate.dtype)]

    def reference(self, out: Tensor) -> None:
        (_, heads, key_size, value_size), key_heads = self.state.shape, self._key_heads
        window = torch.cat([self.conv_state[..., 1:], self.x[..., None]], 2)
        mixed = (window.float() * self.conv_weight).sum(2) + (0 if self.conv_bias is None else self.conv_bias)
        qk, v = F.silu(mixed).split([2 * key_heads * key_size, heads * value_size], 1)
        qk = qk.unflatten(1, (2, key_heads, key_size, 1)).repeat_interleave(heads // key_heads, 2)
        q, k = (qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + self.qk_eps)).unbind(1)
        decay = torch.exp(-self.a_log.float().exp() * F.softplus(self.dt.float() + self.dt_bias))
        state = self.state * decay[..., None, None]
        correction = (v.unflatten(1, (heads, value_size)) - (state * k).sum(2)) * self.beta.float().sigmoid()[..., None]
        state += k * correction[:, :, None]
        answer = (state * q).sum(2) * self._scale
        out.copy_(normalized(answer, self.norm_weight, self.eps) * F.silu(self.gate.float()))
        self.conv_state.copy_(window)
        self.state.copy_(state)

    def launch(self, kernel: Launch, plan: Plan, out: Tensor) -> None:
        if out.numel():
            kernel(plan, StepRequest(out, **vars(self))._replace(scale=self._scale))

    @property
    def _key_heads(self) -> int:
        _, heads, key_size, value_size = self.state.shape
        return (self.x.shape[1] - heads * value_size) // (2 * key_size)

    @property
    def _scale(self) -> float:
        return self.state.shape[2] ** -0.5 if self.scale is None else self.scale


OPERATOR = Operator(GatedDeltaStep)
OP = OPERATOR.overload
