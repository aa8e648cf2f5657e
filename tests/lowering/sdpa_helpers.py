"""Calls of SDPA in each of its forms, and the check that one is routed and keeps its meaning."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.lowering.helpers import BF16, assert_rounded_once, compile_and_run, wrapper_lines

aten = torch.ops.aten
sdpa = F.scaled_dot_product_attention


def inputs(batch=2, heads=6, kv_heads=6, queries=3, length=21, head_size=16, dtype=BF16, device="cpu"):
    q = torch.randn(batch, heads, queries, head_size, dtype=dtype, device=device)
    return q, *torch.randn(2, batch, kv_heads, length, head_size, dtype=dtype, device=device).unbind()


def random_mask(*shape):
    """Not a prefix, and with a live key in every row."""
    return (torch.rand(shape) > 0.5).index_fill(-1, torch.tensor(0), True)


def repeat_kv(x, group):
    batch, heads, length, head_size = x.shape
    return x[:, :, None].expand(batch, heads, group, length, head_size).reshape(batch, -1, length, head_size)


def in_float64(fn, *args):
    with sdpa_kernel(SDPBackend.MATH):
        return fn(*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args))


def check_routed(op, fn, args, folded, meaning=None, **compile_options):
    result, report = compile_and_run(fn, *args, **compile_options)

    (call,) = report.rewrites
    assert (call.op, list(call.folded)) == (op, folded)
    assert not any("_scaled_dot_product" in line and "torch.ops" in line for line in wrapper_lines(report))
    assert_rounded_once(result, in_float64(meaning or fn, *args))
    return report


# The GPU's forms. They are rewritten before anything runs, so CPU tensors can stand in.


def cudnn(q, k, v, bias=None, is_causal=False):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, 0.0, is_causal, scale=0.6)[0]


def efficient(q, k, v, bias=None, is_causal=False):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, 0.0, is_causal, scale=0.6)[0]


def flash(q, k, v, is_causal=False):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=0.6)[0]


def as_bias(mask, fill, dtype):
    return torch.where(mask, torch.scalar_tensor(0.0, dtype=dtype), torch.scalar_tensor(fill, dtype=dtype))


def masked(q, k, v, mask):
    return sdpa(q, k, v, mask, scale=0.6)
