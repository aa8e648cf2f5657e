"""Launches `decode_attention` on Blackwell, with every argument that it has on Hopper."""

import functools
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention import decode_host
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90 import decode_attention as hopper
from cutlass_ops.kernels.sm100.decode import config
from cutlass_ops.kernels.sm100.decode.config import DecodeSpec

_COMMON = (  # q, the cache and the head size
    (torch.bfloat16, torch.bfloat16, 128),
    (torch.bfloat16, torch.bfloat16, 256),
    (torch.bfloat16, torch.float8_e4m3fn, 128),
    (torch.bfloat16, torch.float8_e4m3fn, 256),
    (torch.float16, torch.float16, 64),
)


def specs(arch: str) -> list[KernelSpec]:
    """Every config, for a dense cache with lengths."""
    return [spec for common in _COMMON for spec in config.all_specs(Features(*common, seqlens=torch.int32), arch)]


def describe(target: Target, heads: int, kv_heads: int, queries: int, head_size: int) -> str:
    return _spec(target.arch, (torch.bfloat16, torch.bfloat16, head_size), heads // kv_heads * queries, 16).name


def loses_to_stock(
    target: Target,
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    length: int,
    head_size: int,
    masked: bool,
    saves_copy: bool,
) -> str | None:
    """Nothing has been timed on Blackwell. Hopper's rules concern the plan and the combining, which are the same."""
    if not saves_copy and heads // kv_heads * queries > 2 * _most_rows(target, head_size):
        return "with so many rows on each KV head, the kernel would read the cache more than twice"
    return hopper.loses_to_stock(target, batch, heads, kv_heads, queries, length, head_size, masked, saves_copy)


def launch(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None,
    mask: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    num_splits: int | None,
    nan_if_masked: bool = False,
) -> None:
    choose = functools.partial(_spec, gpu_target(out.get_device()).arch)
    decode_host.launch(
        choose, out, lse, q, k, v, seqlens, mask, page_table, scale, window, causal, softcap, sinks, k_scale, v_scale,
        num_splits, nan_if_masked,
    )  # fmt: skip


@functools.cache
def _spec(arch: str, features: tuple[Any, ...], rows: int, copy_bytes: int) -> DecodeSpec:
    return config.choose(Features(*features), rows, copy_bytes, arch)


def _most_rows(target: Target, head_size: int) -> int:
    return _spec(target.arch, (torch.bfloat16, torch.bfloat16, head_size), config.UNIT_ROWS[-1], 16).rows
