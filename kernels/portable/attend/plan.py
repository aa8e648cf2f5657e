"""Lists what a mask leaves, so that the rest is never read and what is left can be shared evenly.

A list belongs to a sequence, a group of heads and a block of queries. It is a count, and then in rising order the
first key of each *granule* that any of those rows sees. Decode lists single keys, and prefill whole tiles.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from cutlass_ops.kernels.common.attention.arguments import Strided
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.arithmetic import bound
from cutlass_ops.kernels.portable.attend import masking
from cutlass_ops.kernels.portable.attend.problem import Problem
from cutlass_ops.kernels.portable.attend.tensors import at
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.plan import Plan


@dataclass(frozen=True)
class PlanForm:
    granule: int
    rows: int  # of the mask, read at once
    keys: int  # likewise
    mask_run: int = 1
    warps: int = 16
    stages: int = 1


def no_lists() -> Strided:
    return program.strided(None, torch.int32)


def list_keys(plan: Plan, problem: Problem, form: PlanForm, heads_each: int, queries_each: int) -> Strided:
    """Adds the launch that writes a list for each `[sequence, group of heads, block of queries]`, or one for all."""
    sizes, mask = problem.sizes, problem.mask
    sequences = sizes.batch if mask.stride0 or problem.seqlens.stride0 else 1
    groups, heads_each = (sizes.kv_heads * sizes.ratio // heads_each, heads_each) if mask.stride1 else (1, 1)
    blocks = ceil_div(sizes.queries, queries_each)
    shape = sequences, groups, blocks, 1 + ceil_div(sizes.capacity, form.granule)
    lists = program.strided(plan.empty(shape, torch.int32))
    arguments = problem, lists, groups, blocks, heads_each, queries_each
    program.launch(plan, cutlass_ops_portable_plan, sequences * groups * blocks, form, *arguments)
    return lists


@triton.jit
def cutlass_ops_portable_plan(
    problem: Problem,
    plan: Strided,
    groups: tl.tensor,
    blocks: tl.tensor,
    heads_each: tl.tensor,
    queries_each: tl.tensor,
    form: tl.constexpr,
) -> None:
    sizes, index = problem.sizes, tl.program_id(0)
    batch, group, block = index // blocks // groups, index // blocks % groups, index % blocks
    entries, length = at(plan, batch, group, block), masking.length_of(problem, batch)
    first_query = block * queries_each
    queries = tl.minimum(queries_each, sizes.queries - first_query)
    first, end = masking.span(sizes, length, first_query, first_query + queries - 1)
    # Where all queries have the same row of the mask, one row with the span of them all stands for them.
    further = tl.where(problem.mask.stride2 == 0, queries - 1, 0)
    queries -= further

    count = 0
    for chunk in range(bound(first // form.keys), bound(tl.cdiv(end, form.keys))):
        keys = chunk * form.keys + tl.arange(0, form.keys)
        seen = tl.zeros([form.rows, form.keys], tl.int1)
        for step in range(bound(tl.cdiv(heads_each * queries, form.rows))):
            row = step * form.rows + tl.arange(0, form.rows)
            wanted, query = row < heads_each * queries, first_query + row % queries
            rows = at(problem.mask, batch, group * heads_each + row // queries, query)
            kept = masking.keeps(masking.read_mask(problem, rows, keys, wanted, form.mask_run))
            own_first, own_end = masking.span(sizes, length, query, query + further)
            seen |= kept & wanted[:, None] & masking.within(keys[None, :], own_first[:, None], own_end[:, None])
        granules: tl.constexpr = form.keys // form.granule
        live = tl.max(tl.max(seen.to(tl.int32).reshape(form.rows, granules, form.granule), 2), 0)
        starts = chunk * form.keys + tl.arange(0, granules) * form.granule
        tl.store(entries + count + tl.cumsum(live, 0), starts, mask=live != 0)
        count += tl.sum(live, 0)
    tl.store(entries, count)
