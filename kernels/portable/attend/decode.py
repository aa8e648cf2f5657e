"""Decode attention. A program takes a block of the rows of one KV head, and an equal share of the keys that they see.

Row `r` of a KV head is query `r % queries` of its head `r // queries`. With more than one split, programs leave their
partial results in a workspace, and a second kernel merges those in a fixed order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import Sizes, Strided
from cutlass_ops.kernels.portable.arithmetic import bound, dot, follow, narrow
from cutlass_ops.kernels.portable.attend import masking, paging, softmax
from cutlass_ops.kernels.portable.attend.config import COMBINED_AT_ONCE
from cutlass_ops.kernels.portable.attend.problem import Outputs, Problem, Rope
from cutlass_ops.kernels.portable.attend.softmax import NEG_INF
from cutlass_ops.kernels.portable.attend.tensors import at, entry_or, row_pointers
from cutlass_ops.kernels.portable.program import strided
from cutlass_ops.kernels.runtime.plan import Plan

_PARTIAL_PADDING = 4  # floats after a partial accumulator: row_max, row_sum, and two that keep the next one aligned


class Partials(NamedTuple):
    splits: Any
    workspace: Strided  # [B, Hq, Q, splits, D + _PIECE_PADDING]


@dataclass(frozen=True)
class CombineForm:
    dims: int
    pieces: int = COMBINED_AT_ONCE
    warps: int = 4
    stages: int = 1
    is_dependent: bool = False

    @staticmethod
    def of(dims: int, splits: int) -> "CombineForm":
        if dims <= 256:
            return CombineForm(dims)
        return CombineForm(dims, pieces=8) if splits <= 8 else CombineForm(dims, warps=16)


def partials_for(plan: Plan, q: Tensor, splits: int) -> Partials:
    if splits == 1:
        return Partials(1, strided(None))
    workspace = plan.empty((*q.shape[:3], splits, q.shape[3] + _PARTIAL_PADDING), torch.float32)
    return Partials(splits, Strided(workspace, *workspace.stride()[:4]))


@triton.jit
def cutlass_ops_portable_decode(
    problem: Problem,
    outputs: Outputs,
    plan: Strided,
    partials: Partials,
    k_scale: Strided,
    softcap: tl.tensor,
    rope: Rope,
    form: tl.constexpr,
) -> None:
    follow(form)
    sizes, index = problem.sizes, tl.program_id(0)
    block, index = index % sizes.row_blocks, index // sizes.row_blocks
    split, index = index % partials.splits, index // partials.splits
    kv_head, batch = index % sizes.kv_heads, index // sizes.kv_heads
    row = block * form.rows + tl.arange(0, form.rows)
    is_row = row < sizes.ratio * sizes.queries
    head, query = kv_head * sizes.ratio + tl.where(is_row, row // sizes.queries, 0), row % sizes.queries

    pointers, exists = row_pointers(at(problem.q, batch, head, query), is_row, problem.head_size, form.dims, 16)
    q = tl.load(pointers, mask=exists, other=0)
    if form.rope_dims:
        rope_pointers, has_rope = row_pointers(at(rope.q, batch, head, query), is_row, rope.size, form.rope_dims, 16)
        q_rope = tl.load(rope_pointers, mask=has_rope, other=0)
    scale = problem.scale * entry_or(k_scale, kv_head, 1.0)
    length = masking.length_of(problem, batch)
    own_first, own_end = masking.span(sizes, length, query, query)
    if form.listed:
        entries = at(plan, batch, kv_head)
        count = tl.load(entries)
    else:
        first, end = masking.span(sizes, length, 0, sizes.queries - 1)
        count = end - first
    tiles = tl.cdiv(count, form.keys)
    share, spare = tiles // partials.splits, tiles % partials.splits
    first_tile = split * share + tl.minimum(split, spare)

    row_max, row_sum, acc = softmax.init(form.rows, form.dims)
    for tile in range(bound(first_tile), bound(first_tile + share + (split < spare).to(tl.int32))):
        place = tile * form.keys + tl.arange(0, form.keys)
        is_key = place < count
        keys = tl.load(entries + 1 + place, mask=is_key, other=0) if form.listed else first + place
        if form.rope_dims:
            v, k_rope = paging.read_latent_tile(problem, rope, batch, keys, is_key, form)
            logits = _dot(q, v.T, _dot(q_rope, k_rope.T, None, form), form) * scale
        else:
            k, v = paging.read_tile(problem, batch, kv_head, keys, is_key, form)
            logits = _dot(q, k.T, None, form) * scale
        if form.softcap:
            logits = softmax.softcap(logits, softcap)
        if form.masked:
            rows = at(problem.mask, batch, head, query)
            logits = masking.apply_mask(logits, masking.read_mask(problem, rows, keys, is_row, 1))
        is_seen = is_key[None, :] & masking.within(keys[None, :], own_first[:, None], own_end[:, None])
        row_max, row_sum, acc, weights = softmax.update(row_max, row_sum, acc, tl.where(is_seen, logits, NEG_INF))
        acc = _dot(narrow(weights, q.dtype), v, acc, form)

    if partials.splits == 1:
        v_scale = entry_or(outputs.v_scale, kv_head, 1.0)
        softmax.finalize(outputs, batch, head, query, is_row, row_max, row_sum, acc, v_scale, problem.head_size)
    else:
        partial = at(partials.workspace, batch, head, query) + split * partials.workspace.stride3
        places, is_place = row_pointers(partial, is_row, problem.head_size, form.dims, 16)
        tl.store(places, acc, mask=is_place)
        tl.store(partial + problem.head_size, row_max, mask=is_row)
        tl.store(partial + problem.head_size + 1, row_sum, mask=is_row)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, form: tl.constexpr) -> tl.tensor:
    if form.keys_first:
        return dot(b.T, a.T, None if acc is None else acc.T).T
    else:
        return dot(a, b, acc)


@triton.jit
def cutlass_ops_portable_combine(
    sizes: Sizes, head_size: tl.tensor, outputs: Outputs, partials: Partials, form: tl.constexpr
) -> None:
    """Reduces the partial results of one row in each program."""
    follow(form)
    index, heads = tl.program_id(0), sizes.kv_heads * sizes.ratio
    query, head, batch = index % sizes.queries, index // sizes.queries % heads, index // sizes.queries // heads
    row_max, row_sum, acc = softmax.init(1, form.dims)
    for step in range(bound(tl.cdiv(partials.splits, form.pieces))):
        split = step * form.pieces + tl.arange(0, form.pieces)
        is_split = split < partials.splits
        partial = at(partials.workspace, batch, head, query) + split * partials.workspace.stride3
        pointers, exists = row_pointers(partial, is_split, head_size, form.dims, 16)
        partial_acc = tl.load(pointers, mask=exists, other=0)
        row_maxes = tl.load(partial + head_size, mask=is_split, other=NEG_INF)
        row_sums = tl.load(partial + head_size + 1, mask=is_split, other=0)
        new_max = tl.maximum(row_max, tl.max(row_maxes, 0))
        row_scale, weights = softmax.weight(row_max, new_max), softmax.weight(row_maxes, new_max)
        row_sum = row_sum * row_scale + tl.sum(weights * row_sums, 0)
        acc = acc * row_scale[:, None] + tl.sum(weights[:, None] * partial_acc, 0)[None, :]
        row_max = new_max
    v_scale, one = entry_or(outputs.v_scale, head // sizes.ratio, 1.0), tl.arange(0, 1)
    softmax.finalize(outputs, batch, head + one, query, one == 0, row_max, row_sum, acc, v_scale, head_size)
