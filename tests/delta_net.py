"""Inputs of `gated_delta_step`, and the step in plain PyTorch, with room for changes that make it another one."""

import torch
import torch.nn.functional as F

import cutlass_ops

STATES = ("conv_state", "state")


def step_inputs(device="cpu", batch=2, heads=(2, 4), sizes=(16, 8), taps=4, dtype=torch.bfloat16, bias=False):
    """`heads` and `sizes` are the keys' and the values'."""

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    channels, count = 2 * heads[0] * sizes[0] + heads[1] * sizes[1], heads[1]
    return dict(
        x=randn(batch, channels),
        conv_state=randn(batch, channels, taps),
        conv_weight=randn(channels, taps) / 2,
        state=torch.randn(batch, count, *sizes, device=device) / 4,
        dt=randn(batch, count) * 2,
        dt_bias=randn(count) - 2,
        a_log=randn(count),
        beta=randn(batch, count),
        gate=randn(batch, count, sizes[1]),
        norm_weight=randn(sizes[1]) / 4 + 1,
    ) | ({"conv_bias": randn(channels)} if bias else {})


def plain_step(
    x, conv_state, conv_weight, state, dt, dt_bias, a_log, beta, gate, norm_weight, conv_bias=None, scale=None,
    eps=1e-6, qk_eps=1e-6, **changes,
):  # fmt: skip
    """It computes in the state's dtype. A change is a function of the step that it names."""

    def step(name, *given, default=lambda x: x):
        return changes.get(name, default)(*given)

    batch, heads, key_size, value_size = state.shape
    keys, wide = (x.shape[1] - heads * value_size) // 2, state.dtype
    joined = torch.cat([conv_state, x[..., None]], 2)
    conv_state.copy_(step("kept_inputs", joined, default=lambda x: x[..., 1:]))
    mixed = step("convolved", joined, conv_weight[:, None], conv_bias, 1, 0, 1, x.shape[1], default=F.conv1d)
    mixed = F.silu(step("last_output", mixed, default=lambda x: x[..., -1]))
    q, k, v = step("pieces", mixed.split([keys, keys, heads * value_size], 1))

    def unit(x):
        x = x.view(batch, -1, key_size).to(wide)
        x = step("spread", x, heads // x.shape[1], default=lambda x, count: x.repeat_interleave(count, 1))
        return x * torch.rsqrt(x.square().sum(2, keepdim=True) + qk_eps)

    q, k = unit(q)[..., None] * (key_size**-0.5 if scale is None else scale), unit(k)[..., None]
    speed = step("speed", dt.to(wide) + dt_bias, default=F.softplus)
    kept = state * torch.exp(-a_log.to(wide).exp() * speed)[..., None, None]
    rate = step("rate", beta.to(wide).sigmoid())[..., None]
    new = kept + k * ((v.view(batch, heads, value_size) - (kept * k).sum(2)) * rate)[:, :, None]
    answer = (step("read", kept, new, default=lambda kept, new: new) * q).sum(2)
    state.copy_(new)
    size = step("mean", answer.square(), default=lambda x: x.mean(2, keepdim=True))
    result = answer * torch.rsqrt(size + eps) * norm_weight * step("opened", gate.to(wide), default=F.silu)
    return step("returned", result.to(gate.dtype), answer, default=lambda result, answer: result)


def widened(inputs):
    return {name: x.double() if torch.is_tensor(x) else x for name, x in inputs.items()}


def assert_step(result, inputs, exact, wide):
    """Only the result is rounded to less than fp32."""
    eps = torch.finfo(result.dtype).eps
    assert torch.equal(inputs["conv_state"].double(), wide["conv_state"])
    for got, want, allowed in [(inputs["state"].flatten(2), wide["state"].flatten(2), 0), (result, exact, eps / 2)]:
        error = (got - want).norm(dim=-1) / want.norm(dim=-1)
        assert error.max() <= allowed + 2e-5, error.max()


def check_steps(inputs, steps=2, run=cutlass_ops.gated_delta_step):
    """Each step starts from the states that the one before has left."""
    for _ in range(steps):
        inputs["x"].normal_()
        wide = widened(inputs)
        assert_step(run(**inputs), inputs, plain_step(**wide), wide)
