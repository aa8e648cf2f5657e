"""The gated delta rule over a prompt, as one op, so that a compiled graph holds no loop over the tokens.

For each token and head, `S *= exp(g)`, then `S += k ⊗ beta (v - k S)`, and the output is `q S`.
"""

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import machine


@torch.library.custom_op("cutlass_ops::_delta_rule", mutates_args=())
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, counts: Tensor, state: Tensor, exact: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, like `v`, and the state after each sequence's last `counts` tokens. The others give zeros.

    `q` and `k` are `[B, T, Hk, K]`, `v` is `[B, T, H, V]`, `g` and `beta` are `[B, T, H]`, and `state` is
    `[B, H, K, V]`, all float32. `counts` is int32 `[B]`. Unless `exact`, factors have the 11 bits of TF32.
    """
    out, state = v.new_zeros(v.shape), state.clone(memory_format=torch.contiguous_format)
    q, k = (x.clone() if x.storage_offset() % 4 else x for x in (q, k))  # They are read 16 bytes at a time.
    inputs = [tensor.contiguous() for tensor in (q, k, v, g, beta, counts)]
    if v.is_cuda or machine.interprets_triton():
        from cutlass_ops.kernels.portable import delta_rule

        delta_rule.launch(*inputs, state, out, exact)  # type: ignore[call-arg, arg-type]
    else:
        _reference(*inputs, state, out)  # type: ignore[call-arg]
    return out, state


@delta_rule.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, counts: Tensor, state: Tensor, exact: bool = True
) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), state.new_empty(state.shape)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, counts: Tensor, state: Tensor, out: Tensor
) -> None:
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    for token in range(v.shape[1]):
        is_real = counts >= v.shape[1] - token
        decayed = state * g[:, token, :, None, None].exp()
        correction = (v[:, token] - (decayed * k[:, token]).sum(2)) * beta[:, token, :, None]
        state[is_real] = (decayed + k[:, token] * correction[:, :, None])[is_real]
        out[is_real, token] = (state * q[:, token]).sum(2)[is_real]
