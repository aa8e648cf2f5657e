"""How each op may be split, from its checked arguments by name. Tensors have their whole shapes here.

A letter names an axis, as in an einsum, and the letters of a tensor end at its last dimension. "_" is never split, nor
is a dimension of size 1 or one without a letter. An axis that the output lacks is summed over the ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.checks import FP8
from cutlass_ops.ops.grouped import stacked

Arguments = dict[str, Any]

EXPERTS = "e"  # groups that the offsets cut from the rows
WHOLE = 1  # as a number of chunks
_BATCH = "01234567"


@dataclass(frozen=True)
class Rule:
    # The weights or the cache. Their placement is kept in preference to that of the others.
    large: dict[str, str]
    others: dict[str, str]
    outputs: tuple[str, ...]  # The last holds for any further ones.
    # An axis that is here has this many chunks, which the ranks must share evenly. The others may be split anywhere.
    chunks: dict[str, int] = field(default_factory=dict)


def _chunks(**counts: list[int | None]) -> dict[str, int]:
    """Returns each axis's number of chunks: the gcd of its counts, of which None sets no constraint."""
    given = {axis: [int(count) for count in each if count is not None] for axis, each in counts.items()}
    return {axis: math.gcd(*each) for axis, each in given.items() if each}


def _whole_if(condition: object) -> int | None:
    return WHOLE if condition else None


def _block_count(size: int, length: int) -> int:
    return size // length if size % length == 0 else WHOLE


def _blocks(b: Tensor, scale_b: Tensor | None, dim: int) -> int | None:
    """Returns the chunks of `b` along `dim` if its scale is blockwise there, or else None."""
    if scale_b is None or scale_b.ndim < 2 or scale_b.shape[dim] in (1, b.shape[dim]):
        return None
    return _block_count(b.shape[dim], BLOCK)


def _mm(given: Arguments) -> Rule:
    """Shards `mm` and `scaled_mm`. K stays whole under a saturating cast to FP8 or a zero point's integer term."""
    b, scale_b = given["b"], given.get("scale_b")
    is_nonlinear = given.get("activation") or given.get("azp") is not None or given.get("out_dtype") in FP8
    others = {"a": "mk", "scale_a": "mk", "scale_b": "kn", "bias": "n", "residual": "mn", "azp": "m_", "azp_adj": "n"}
    chunks = _chunks(n=[_blocks(b, scale_b, -1)], k=[_blocks(b, scale_b, -2), _whole_if(is_nonlinear)])
    return Rule({"b": "kn"}, others, ("mn",), chunks)


def _dual_mm(given: Arguments) -> Rule:
    rows, columns = f"{_BATCH}m_", f"{_BATCH}_n"
    others = {"a": rows, "scale_a": rows} | dict.fromkeys(("scale_b0", "scale_b1", "bias0", "bias1"), columns)
    chunks = _chunks(n=[_blocks(given[f"b{side}"], given[f"scale_b{side}"], -1) for side in "01"])
    return Rule({"b0": columns, "b1": columns}, others, (f"{_BATCH}mn",), chunks)


def _merged_mm(given: Arguments) -> Rule:
    """Shards `merged_mm`. With several weights N stays whole: a rank's columns would not be contiguous."""
    others = {"a": "mk", "scale_a": "m_", "scales_b": "n", "biases": "n"}
    return Rule({"bs": "kn"}, others, ("mn",), _chunks(n=[_whole_if(len(given["bs"]) > 1)]))


def _mixed_mm(given: Arguments) -> Rule:
    k, (groups, n) = given["a"].shape[1], given["scales"].shape
    along_n: list[int | None] = []
    along_k = [None if groups == 1 else groups, _whole_if(given["activation"])]
    if given["bits"] == 4:
        along_n.append(_block_count(n, packed_layout.encoding_of(given["encoding"]).block_n))
        along_k.append(_block_count(k, packed_layout.BLOCK_K))
    data = "nk_" if given["bits"] == 4 else "nk"
    others = {"a": "mk", "scales": "kn", "zeros": "kn", "bias": "n", "column_scales": "n"}
    return Rule({"data": data}, others, ("mn",), _chunks(n=along_n, k=along_k))


def _grouped_mm(given: Arguments) -> Rule:
    a, b, scale_a, scale_b = (given[name] for name in ("a", "b", "scale_a", "scale_b"))
    along_k = [_whole_if(given["activation"] or given["gated"])]
    if a.ndim == b.ndim == 2:
        # A flat scale holds each group's in turn, so a range of it is not a range of rows.
        m, n = ([_whole_if(x is not None and x.ndim == 1 and x.numel() != 1)] for x in (scale_a, scale_b))
        return Rule({}, {"a": "m_", "b": "n", "scale_a": "m", "scale_b": "n"}, ("mn",), _chunks(m=m, n=n))
    if b.ndim == 2:
        return Rule({"a": "mk"}, {"b": "k_", "scale_a": "m"}, ("m_",), _chunks(k=along_k))

    along_n: list[int | None] = []
    if given["gated"]:
        along_n.append(b.shape[2] // 2 if given["interleaved"] else WHOLE)
    group, rows = ("g", "gm") if a.ndim == 3 else (EXPERTS, "_")
    others = {"a": f"{rows}k", "scale_a": rows, "scale_b": f"{group}n", "bias": f"{group}n"}
    if stacked.is_blockwise(a, b, scale_a, scale_b):
        others |= {"scale_a": f"{rows}k", "scale_b": f"{group}kn"}
        along_n.append(_blocks(b, scale_b, -1))
        along_k.append(_blocks(b, scale_b, -2))
    return Rule({"b": f"{group}kn"}, others, (f"{rows}n",), _chunks(n=along_n, k=along_k, **{group: [b.shape[0]]}))


def _grouped_mm_list(given: Arguments) -> Rule:
    """Shards `grouped_mm_list`. All groups are split along the same axis, N or K."""
    bs, scales_b = given["b"], given["scale_b"] or [None] * len(given["b"])
    along_n, along_k = ([_blocks(b, scale, dim) for b, scale in zip(bs, scales_b, strict=True)] for dim in (-1, -2))
    along_n.append(_whole_if(given["gated"]))
    along_k += [_whole_if(given["activation"] or given["gated"]), *(b.shape[0] for b in bs)]
    # A 1D scale of `a` runs along M, and a 2D one ends in blocks of K.
    is_in_blocks = any(scale.ndim == 2 and scale.shape[1] != 1 for scale in given["scale_a"])
    others = {"a": "k", "scale_a": "k" if is_in_blocks else "", "scale_b": "kn", "bias": "n"}
    return Rule({"b": "kn"}, others, ("n",), _chunks(n=along_n, k=along_k))


def _rows(given: Arguments) -> Rule:
    """Shards `rms_norm` and `quantize`."""
    granularity, axes = given.get("granularity"), f"{_BATCH}k"
    if granularity == "tensor":
        return Rule({}, {}, ("",))
    is_by_block = granularity == "block" and given.get("norm_weight") is None
    return Rule({}, {"x": axes}, (axes,), {"k": _block_count(given["x"].shape[-1], BLOCK) if is_by_block else WHOLE})


def _attention(given: Arguments) -> Rule:
    """Shards both attention ops. A rank gets whole KV heads with their queries, or shares a single one."""
    if given.get("dropout_p"):
        raise ValueError(
            f"dropout_p is {given['dropout_p']}; it must be 0 with DTensors, as the ranks would not draw one mask"
        )
    heads, kv_heads = given["q"].shape[1], given["k"].shape[1]
    cache = "bh__" if given["page_table"] is None else "h__"
    others = dict.fromkeys(("q", "mask", "bias"), "bh__") | dict.fromkeys(("sinks", "k_scale", "v_scale"), "h")
    others |= {"seqlens": "b", "page_table": "b_"}
    outputs = "bh__", "bh_" if given["return_lse"] else ""
    return Rule({"k": cache, "v": cache}, others, outputs, {"h": heads if kv_heads == 1 else kv_heads})


RULES: dict[str, Callable[[Arguments], Rule]] = {
    "mm": _mm,
    "scaled_mm": _mm,
    "_fusable_scaled_mm": _mm,
    "dual_mm": _dual_mm,
    "merged_mm": _merged_mm,
    "mixed_mm": _mixed_mm,
    "_fusable_mixed_mm": _mixed_mm,
    "grouped_mm": _grouped_mm,
    "grouped_mm_list": _grouped_mm_list,
    "quantize": _rows,
    "_fusable_quantize": _rows,
    "rms_norm": _rows,
    "attention": _attention,
    "decode_attention": _attention,
}
