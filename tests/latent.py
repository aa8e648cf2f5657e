"""Inputs, the float64 oracle and the check for `latent_attention`."""

import torch

from cutlass_ops.ops.operator import OPERATORS
from tests.helpers import (
    BF16,
    E4M3,
    FP32,
    Guarded,
    assert_matches,
    attention_inputs,
    attention_oracle,
    block_scales,
    blocks,
    to_device,
)


def latent_inputs(
    device, *, heads=16, latent=512, rope=64, own=128, values=128, weight=None, dtype=BF16, is_joint=False, **options
):
    """`weight` is "plain", or the granularity of an FP8 one's scales. The rest is as in `attention_inputs`."""
    inputs = attention_inputs("cpu", heads=heads, kv_heads=1, head_size=latent + rope, dtype=dtype, **options)
    del inputs["v"]
    inputs["scale"] = ((own if weight else latent) + rope) ** -0.5
    if weight:
        rng, rows = torch.Generator().manual_seed(1), heads * (own + values)
        matrix = torch.randn(rows, latent, generator=rng)
        inputs["weight"] = (matrix * latent**-0.5).to(dtype) if weight == "plain" else matrix.to(E4M3)
        if weight != "plain":
            shape = {"tensor": (), "row": (rows, 1), "block": (blocks(rows), blocks(latent))}[weight]
            inputs["weight_scale"] = block_scales(shape, rng) * latent**-0.5
    inputs = to_device(inputs, device)
    for name, width in (("q", own if weight else latent), ("k", latent)):
        parts = inputs[name][..., :width], inputs[name][..., latent:]
        inputs[name], inputs[f"{name}_rope"] = parts if is_joint else (part.contiguous() for part in parts)
    return inputs


def latent_oracle(q, q_rope, k, k_rope, weight=None, weight_scale=None, **options):
    """With a weight, every head's keys and values are written out."""
    keys = values = k.double()
    if weight is not None:
        weight = weight.float().double()
        if weight_scale is not None:
            is_blockwise = weight_scale.numel() > 1 and len(weight_scale) != len(weight)
            row, column = (torch.arange(size, device=q.device) // 128 for size in weight.shape)
            weight = weight * (weight_scale[row][:, column] if is_blockwise else weight_scale)
        expanded = keys @ weight.unflatten(0, (q.shape[1], -1)).mT
        keys, values = expanded[..., : q.shape[3]], expanded[..., q.shape[3] :]
    keys = torch.cat([keys, k_rope.double().expand(-1, keys.shape[1], -1, -1)], -1)
    return attention_oracle(torch.cat([q, q_rope], -1), keys, values, **options)


def check_latent(inputs):
    """Runs the op into guarded outputs, and judges both."""
    expected_out, expected_lse = latent_oracle(**inputs)
    q = inputs["q"]
    out, lse = Guarded(expected_out.value.shape, q.dtype, q.device), Guarded(q.shape[:3], FP32, q.device)
    OPERATORS["latent_attention"].run_into(out.tensor, [lse.tensor], return_lse=True, **inputs)
    out.assert_intact()
    lse.assert_intact()
    if "weight" in inputs:
        # A widened weight, the query in the latent and the result there are each rounded too, and then summed over
        # a row. So those errors follow the row's size, and that of the logits, which is about 1.
        rounding = torch.finfo(q.dtype).eps / 2
        expected_out.slack += 4 * rounding * expected_out.value.square().mean(-1, keepdim=True).sqrt()
        expected_lse.slack += 4 * rounding
    assert_matches(out.tensor, expected_out)
    assert_matches(lse.tensor, expected_lse, "log-sum-exp")
