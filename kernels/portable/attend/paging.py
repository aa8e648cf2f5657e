"""Reads a tile of a dense or paged cache."""

import triton
import triton.language as tl

from cutlass_ops.kernels.portable.arithmetic import from_fp8
from cutlass_ops.kernels.portable.attend.problem import Problem
from cutlass_ops.kernels.portable.attend.tensors import at, row_pointers


@triton.jit
def read_tile(
    problem: Problem, batch: tl.tensor, kv_head: tl.tensor, keys: tl.tensor, wanted: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    """Loads K and V as `[keys, dims]` in q's dtype. A key that is unwanted or outside the pool is 0, and unread."""
    sizes = problem.sizes
    if form.paged:
        page = tl.load(at(problem.page_table, batch, keys >> sizes.page_shift), mask=wanted, other=0)
        slot = keys & ((1 << sizes.page_shift) - 1)
        wanted &= (page >= 0) & (page < sizes.pool_pages)
    else:
        page, slot = batch, keys
    k = _read_rows(problem, at(problem.k, page, kv_head, slot), wanted, form)
    return k, _read_rows(problem, at(problem.v, page, kv_head, slot), wanted, form)


@triton.jit
def _read_rows(problem: Problem, rows: tl.tensor, wanted: tl.tensor, form: tl.constexpr) -> tl.tensor:
    pointers, exists = row_pointers(rows, wanted, problem.head_size, form.dims, form.cache_alignment)
    tile = tl.load(pointers, mask=exists, other=0)
    if form.fp8 != "":
        tile = from_fp8(tile, form.fp8, form.native_fp8, problem.q.address.dtype.element_ty)
    return tile
