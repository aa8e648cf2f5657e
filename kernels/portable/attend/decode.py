"""Decode attention. A program takes a block of the rows of one KV head, and an equal share of the keys that they see.

Row `r` of a KV head is query `r % queries` of its head `r // queries`. With more than one split, programs leave their
pieces of the softmax in a workspace, and a second kernel merges those in a fixed order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import Sizes, Strided
from cutlass_ops.kernels.portable.arithmetic import bound, dot, narrow
from cutlass_ops.kernels.portable.attend import masking, paging, softmax
from cutlass_ops.kernels.portable.attend.config import COMBINED_AT_ONCE
from cutlass_ops.kernels.portable.attend.problem import Outputs, Problem
from cutlass_ops.kernels.portable.attend.softmax import NO_LOGIT
from cutlass_ops.kernels.portable.attend.tensors import at, entry_or, spread
from cutlass_ops.kernels.portable.program import strided
from cutlass_ops.kernels.runtime.plan import Plan

_PIECE_PADDING = 4  # floats after a piece's sums: its peak, its total, and two that keep the next piece aligned


class Pieces(NamedTuple):
    splits: Any
    workspace: Strided  # [B, Hq, Q, splits, D + _PIECE_PADDING]


@dataclass(frozen=True)
class CombineForm:
    dims: int
    pieces: int = COMBINED_AT_ONCE
    warps: int = 4
    stages: int = 1


def pieces_for(plan: Plan, q: Tensor, splits: int) -> Pieces:
    if splits == 1:
        return Pieces(1, strided(None))
    workspace = plan.empty((*q.shape[:3], splits, q.shape[3] + _PIECE_PADDING), torch.float32)
    return Pieces(splits, Strided(workspace, *workspace.stride()[:4]))


@triton.jit
def cutlass_ops_portable_decode(
    problem: Problem,
    outputs: Outputs,
    plan: Strided,
    pieces: Pieces,
    k_scale: Strided,
    softcap: tl.tensor,
    form: tl.constexpr,
) -> None:
    sizes, index = problem.sizes, tl.program_id(0)
    block, index = index % sizes.row_blocks, index // sizes.row_blocks
    split, index = index % pieces.splits, index // pieces.splits
    kv_head, batch = index % sizes.kv_heads, index // sizes.kv_heads
    row = block * form.rows + tl.arange(0, form.rows)
    is_row = row < sizes.ratio * sizes.queries
    head, query = kv_head * sizes.ratio + tl.where(is_row, row // sizes.queries, 0), row % sizes.queries

    pointers, exists = spread(at(problem.q, batch, head, query), is_row, problem.head_size, form.dims, 16)
    q = tl.load(pointers, mask=exists, other=0)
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
    share, spare = tiles // pieces.splits, tiles % pieces.splits
    first_tile = split * share + tl.minimum(split, spare)

    peak, total, sums = softmax.start(form.rows, form.dims)
    for tile in range(bound(first_tile), bound(first_tile + share + (split < spare).to(tl.int32))):
        place = tile * form.keys + tl.arange(0, form.keys)
        is_key = place < count
        keys = tl.load(entries + 1 + place, mask=is_key, other=0) if form.listed else first + place
        k, v = paging.read_tile(problem, batch, kv_head, keys, is_key, form)
        logits = dot(q, k.T, None) * scale
        if form.softcap:
            logits = softmax.capped(logits, softcap)
        if form.masked:
            rows = at(problem.mask, batch, head, query)
            logits = masking.apply_mask(logits, masking.read_mask(problem, rows, keys, is_row, 1))
        is_seen = is_key[None, :] & masking.within(keys[None, :], own_first[:, None], own_end[:, None])
        peak, total, sums, weights = softmax.advance(peak, total, sums, tl.where(is_seen, logits, NO_LOGIT))
        sums = dot(narrow(weights, q.dtype), v, sums)

    if pieces.splits == 1:
        v_scale = entry_or(outputs.v_scale, kv_head, 1.0)
        softmax.finish(outputs, batch, head, query, is_row, peak, total, sums, v_scale, problem.head_size)
    else:
        piece = at(pieces.workspace, batch, head, query) + split * pieces.workspace.stride3
        places, is_place = spread(piece, is_row, problem.head_size, form.dims, 16)
        tl.store(places, sums, mask=is_place)
        tl.store(piece + problem.head_size, peak, mask=is_row)
        tl.store(piece + problem.head_size + 1, total, mask=is_row)


@triton.jit
def cutlass_ops_portable_combine(
    sizes: Sizes, head_size: tl.tensor, outputs: Outputs, pieces: Pieces, form: tl.constexpr
) -> None:
    """A program for each row."""
    index, heads = tl.program_id(0), sizes.kv_heads * sizes.ratio
    query, head, batch = index % sizes.queries, index // sizes.queries % heads, index // sizes.queries // heads
    peak, total, sums = softmax.start(1, form.dims)
    for step in range(bound(tl.cdiv(pieces.splits, form.pieces))):
        split = step * form.pieces + tl.arange(0, form.pieces)
        is_split = split < pieces.splits
        piece = at(pieces.workspace, batch, head, query) + split * pieces.workspace.stride3
        pointers, exists = spread(piece, is_split, head_size, form.dims, 16)
        their_sums = tl.load(pointers, mask=exists, other=0)
        peaks = tl.load(piece + head_size, mask=is_split, other=NO_LOGIT)
        totals = tl.load(piece + head_size + 1, mask=is_split, other=0)
        top = tl.maximum(peak, tl.max(peaks, 0))
        kept, weights = softmax.weight(peak, top), softmax.weight(peaks, top)
        total = total * kept + tl.sum(weights * totals, 0)
        sums = sums * kept[:, None] + tl.sum(weights[:, None] * their_sums, 0)[None, :]
        peak = top
    v_scale, one = entry_or(outputs.v_scale, head // sizes.ratio, 1.0), tl.arange(0, 1)
    softmax.finish(outputs, batch, head + one, query, one == 0, peak, total, sums, v_scale, head_size)
