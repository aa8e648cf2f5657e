"""Builds, from sizes, an op's plainest call and its equivalent in stock PyTorch.

The sizes are those that routing asks about, and those that `cutlass-ops tune` takes on its command line.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, capability
from cutlass_ops.kernels.runtime.tuned import plain
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.scales import block_count
from cutlass_ops.tuning.calls import Call, Like, Operands

_BF16, _E4M3, _F32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32

Stock = Callable[[Operands], list[Tensor]]  # Side by side, the tensors are the result.


class Posed(NamedTuple):
    """An op's arguments, and two eager baselines: all of stock's steps, and its matmuls alone.

    Compiled, stock's small ops would be fused, so its time lies between those of `least` and of `whole`.
    """

    arguments: dict[str, Any]
    whole: Stock | None = None
    least: Stock | None = None


@dataclass(frozen=True)
class Problem:
    op: str
    sizes: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(op: str, sizes: Mapping[str, Any]) -> "Problem":
        return Problem(op, tuple((name, sizes.get(name, each.default)) for name, each in parameters(op).items()))

    def __str__(self) -> str:
        usual = parameters(self.op)
        given = {name: plain(size) for name, size in self.sizes if name == "dtype" or size != usual[name].default}
        words = (f"{name}={'+'.join(map(str, x)) if isinstance(x, list) else x}" for name, x in given.items())
        return " ".join([self.op, *words])

    def posed(self) -> Posed:
        return _BUILDERS[self.op](**dict(self.sizes))

    def call(self, device: torch.device) -> Call:
        return Call.of(self.op, device, self.posed().arguments)

    def why_no_stock(self, card: Target) -> str | None:
        if self.op == "grouped_mm" and not 90 <= capability(card.arch) < 110:
            return "on this card, PyTorch loops over the groups on the host"
        return None if self.posed().whole else "PyTorch has no such op"


def parameters(op: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(_BUILDERS[op]).parameters


def _scaled_mm(
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype = _E4M3,
    fast_accum: bool = False,
    rowwise: bool = True,
    blockwise: bool = False,
    epilogue: bool = False,
) -> Posed:
    scale_a, scale_b = (Like.dense(_F32, m, 1), Like.dense(_F32, 1, n)) if rowwise else (Like.dense(_F32),) * 2
    if blockwise:  # PyTorch takes these only column-major.
        scale_a = Like.dense(_F32, m, block_count(k), transposed=True)
        scale_b = Like.dense(_F32, block_count(k), block_count(n), transposed=True)
    arguments = _matmul(m, n, k, dtype, fast_accum) | {
        "b": _weight(dtype, k, n),
        "scale_a": scale_a,
        "scale_b": scale_b,
    }
    if dtype == torch.int8:
        return Posed(
            arguments,
            lambda x: [(torch._int_mm(x["a"], x["b"]) * x["scale_a"] * x["scale_b"]).to(_BF16)],
            lambda x: [torch._int_mm(x["a"], x["b"])],
        )

    def stock(x: Operands) -> list[Tensor]:
        return [_product(x, x["b"], x["scale_b"])]

    return Posed(arguments, _with_a_pass(stock) if epilogue else stock, stock)


def _mm(
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype = _BF16,
    column_major_a: bool = False,
    row_major_b: bool = False,
    epilogue: bool = False,
) -> Posed:
    def stock(x: Operands) -> list[Tensor]:
        return [x["a"] @ x["b"]]

    a, b = Like.dense(dtype, m, k, transposed=column_major_a), Like.dense(dtype, k, n, transposed=not row_major_b)
    return Posed({"out": Like.dense(dtype, m, n), "a": a, "b": b}, _with_a_pass(stock) if epilogue else stock, stock)


def _dual_mm(m: int, n: int, k: int, dtype: torch.dtype = _BF16, fast_accum: bool = False) -> Posed:
    def sides(x: Operands) -> list[Tensor]:
        return [_product(x, x[f"b{side}"], x[f"scale_b{side}"]) for side in (0, 1)]

    def gated(x: Operands) -> list[Tensor]:
        gate, up = sides(x)
        return [F.silu(gate) * up]

    b, scale = _weight(dtype, k, n), _scale(dtype, 1, n)
    weights = {"b0": b, "b1": b, "scale_b0": scale, "scale_b1": scale}
    return Posed(_matmul(m, n, k, dtype, fast_accum) | weights, gated, sides)


def _merged_mm(m: int, ns: tuple[int, ...], k: int, dtype: torch.dtype = _BF16, fast_accum: bool = False) -> Posed:
    def stock(x: Operands) -> list[Tensor]:
        return [_product(x, b, scale) for b, scale in zip(x["bs"], x["scales_b"] or [None] * len(ns), strict=True)]

    scales = [scale for n in ns if (scale := _scale(dtype, 1, n))]
    weights = {"bs": [_weight(dtype, k, n) for n in ns], "scales_b": scales, "biases": []}
    return Posed(_matmul(m, sum(ns), k, dtype, fast_accum) | weights, stock, stock)


def _mixed_mm(m: int, n: int, k: int, dtype: torch.dtype = _BF16, bits: int = 4, group: int = 0) -> Posed:
    """Poses `mixed_mm`. `group` is how much of K shares a scale: by default 128 with 4 bits, and all of it with 8."""
    if group and k % group:
        raise ValueError(f"group is {group}; it must divide k")
    shape, data_dtype = packed_layout.data_like(k, n, bits, True)
    groups = ceil_div(k, group or (128 if bits == 4 else k))
    weight = {"data": Like.dense(data_dtype, *shape), "scales": Like.dense(dtype, groups, n)}
    arguments = _matmul(m, n, k, dtype, False) | weight | {"bits": bits, "signed": True}
    if bits != 8 or groups > 1:
        return Posed(arguments)
    return Posed(arguments, lambda x: [x["a"] @ (x["data"].T * x["scales"])])


def _grouped_mm(
    m: int,
    n: int,
    k: int,
    groups: int,
    dtype: torch.dtype = _BF16,
    fast_accum: bool = False,
    row_major_b: bool = False,
) -> Posed:
    def product(x: Operands) -> list[Tensor]:
        if x["scale_a"] is None:
            return [torch._grouped_mm(x["a"], x["b"], x["offs"])]
        operands = x["a"], x["b"], x["scale_a"], x["scale_b"], x["offs"]
        return [torch._scaled_grouped_mm(*operands, out_dtype=_BF16, use_fast_accum=fast_accum)]

    b = Like.dense(_weight(dtype, k, n).dtype, groups, k, n, transposed=not row_major_b)
    scales = {"scale_a": _scale(dtype, m), "scale_b": _scale(dtype, groups, n)}
    arguments = _matmul(m, n, k, dtype, fast_accum) | scales | {"b": b, "offs": Like.dense(torch.int32, groups)}
    # In a layer of experts, ours also takes the gate or the routing weights.
    return Posed(arguments, _with_a_pass(product), product)


def _decode_attention(
    batch: int,
    heads: int,
    kv_heads: int,
    length: int,
    head_size: int = 128,
    queries: int = 1,
    dtype: torch.dtype = _BF16,
    masked: bool = False,
    seqlens: bool = False,
    saves_copy: bool = False,
) -> Posed:
    def attend(x: Operands) -> list[Tensor]:
        return [F.scaled_dot_product_attention(x["q"], x["k"], x["v"], x["mask"], enable_gqa=x["k"].shape[1] < heads)]

    def repeat_and_attend(x: Operands) -> list[Tensor]:
        return attend(x | {name: x[name].repeat_interleave(heads // kv_heads, 1) for name in "kv"})

    q, cache = (
        Like.dense(dtype, batch, heads, queries, head_size),
        Like.dense(dtype, batch, kv_heads, length, head_size),
    )
    mask = Like.dense(torch.bool, batch, 1, queries, length) if masked else None
    arguments = {"out": q, "q": q, "k": cache, "v": cache, "mask": mask}
    if seqlens:
        return Posed(arguments | {"seqlens": Like.dense(torch.int32, batch)})
    return Posed(arguments, repeat_and_attend) if saves_copy else Posed(arguments, attend, attend)


def _with_a_pass(stock: Stock) -> Stock:
    """Adds a copy of the result: the least that an epilogue, such as an activation or a residual, costs stock."""
    return lambda x: [each.clone() for each in stock(x)]


def _matmul(m: int, n: int, k: int, dtype: torch.dtype, fast_accum: bool) -> dict[str, Any]:
    out, a = Like.dense(dtype if dtype.itemsize == 2 else _BF16, m, n), Like.dense(dtype, m, k)
    return {"out": out, "a": a, "scale_a": _scale(dtype, m, 1), "fast_accum": fast_accum}


def _weight(dtype: torch.dtype, k: int, n: int) -> Like:
    """Returns a weight's layout. Beside gradients in e5m2, the weights are e4m3."""
    return Like.dense(_E4M3 if dtype == torch.float8_e5m2 else dtype, k, n, transposed=True)


def _scale(dtype: torch.dtype, *shape: int) -> Like | None:
    return Like.dense(_F32, *shape) if dtype.itemsize == 1 else None


def _product(x: Operands, b: Tensor, scale_b: Tensor | None) -> Tensor:
    if scale_b is None:
        return x["a"] @ b
    return torch._scaled_mm(x["a"], b, x["scale_a"], scale_b, out_dtype=_BF16, use_fast_accum=x["fast_accum"])


_BUILDERS: dict[str, Callable[..., Posed]] = {
    "scaled_mm": _scaled_mm,
    "mm": _mm,
    "dual_mm": _dual_mm,
    "merged_mm": _merged_mm,
    "mixed_mm": _mixed_mm,
    "grouped_mm": _grouped_mm,
    "decode_attention": _decode_attention,
}
