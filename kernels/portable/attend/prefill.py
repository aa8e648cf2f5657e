"""Attention for many queries. A program takes a block of one head's queries through the tiles of keys that they see."""

import triton
import triton.language as tl

from cutlass_ops.kernels.common.attention.arguments import DropoutArgs, Strided
from cutlass_ops.kernels.portable.arithmetic import bound, dot, narrow
from cutlass_ops.kernels.portable.attend import dropout, masking, paging, softmax
from cutlass_ops.kernels.portable.attend.problem import Outputs, Problem
from cutlass_ops.kernels.portable.attend.softmax import NEG_INF
from cutlass_ops.kernels.portable.attend.tensors import at, row_pointers


@triton.jit
def cutlass_ops_portable_attention(
    problem: Problem, outputs: Outputs, plan: Strided, dropout_args: DropoutArgs, softcap: tl.tensor, form: tl.constexpr
) -> None:
    sizes, index = problem.sizes, tl.program_id(0)
    heads = sizes.kv_heads * sizes.ratio
    block = sizes.row_blocks - 1 - index % sizes.row_blocks  # Later queries see more keys, so they start first.
    head, batch = index // sizes.row_blocks % heads, index // sizes.row_blocks // heads
    first_query = block * form.rows
    last_query = tl.minimum(first_query + form.rows, sizes.queries) - 1
    query = first_query + tl.arange(0, form.rows)
    is_row = query < sizes.queries

    pointers, exists = row_pointers(at(problem.q, batch, head, query), is_row, problem.head_size, form.dims, 16)
    q = tl.load(pointers, mask=exists, other=0)
    length = masking.length_of(problem, batch)
    own_first, own_end = masking.span(sizes, length, query, query)
    first, end = masking.span(sizes, length, first_query, last_query)
    common_first, common_end = masking.span(sizes, length, last_query, first_query)
    if form.listed:
        entries = at(plan, batch, head, block)
        tiles = tl.load(entries)
    else:
        tiles = tl.cdiv(end, form.keys) - first // form.keys
    if form.dropout:
        seed = tl.load(dropout_args.seed)

    row_max, row_sum, acc = softmax.init(form.rows, form.value_dims if form.value_dims else form.dims)
    for tile in range(bound(tiles)):
        first_key = (tl.load(entries + 1 + tile) // form.keys if form.listed else first // form.keys + tile) * form.keys
        keys = first_key + tl.arange(0, form.keys)
        k, v = paging.read_tile(problem, batch, head // sizes.ratio, keys, masking.within(keys, first, end), form)
        logits = dot(q, k.T, None) * problem.scale
        if form.softcap:
            logits = softmax.softcap(logits, softcap)
        if form.masked:
            rows = at(problem.mask, batch, head, query)
            logits = masking.apply_mask(logits, masking.read_mask(problem, rows, keys, is_row, form.mask_run))
        if (first_key < common_first) | (first_key + form.keys > common_end):
            logits = tl.where(masking.within(keys[None, :], own_first[:, None], own_end[:, None]), logits, NEG_INF)
        row_max, row_sum, acc, weights = softmax.update(row_max, row_sum, acc, logits)
        if form.dropout:
            is_kept = dropout.levels(seed, batch, head, query, first_key, form.keys) >= dropout_args.threshold
            weights = tl.where(is_kept, weights, 0.0)
        acc = dot(narrow(weights, q.dtype), v, acc)
    softmax.finalize(
        outputs, batch, head, query, is_row, row_max, row_sum, acc, dropout_args.factor, problem.value_size
    )
