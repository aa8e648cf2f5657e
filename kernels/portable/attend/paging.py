"""Reads a tile of a dense or paged cache."""

import triton
import triton.language as tl

from cutlass_ops.kernels.portable.arithmetic import from_fp8
from cutlass_ops.kernels.portable.attend.problem import Problem, Rope
from cutlass_ops.kernels.portable.attend.tensors import at, row_pointers


@triton.jit
def read_tile(
    problem: Problem, batch: tl.tensor, kv_head: tl.tensor, keys: tl.tensor, wanted: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    """Loads K and V as `[keys, dims]` in q's dtype. A key that is unwanted or outside the pool is 0, and unread."""
    page, slot, wanted = _locate(problem, batch, keys, wanted, form)
    k = _read_rows(problem, at(problem.k, page, kv_head, slot), wanted, form)
    if form.value_dims:
        rows = at(problem.v, page, kv_head, slot)
        pointers, exists = row_pointers(rows, wanted, problem.value_size, form.value_dims, 16)
        return k, tl.load(pointers, mask=exists, other=0)
    else:
        return k, _read_rows(problem, at(problem.v, page, kv_head, slot), wanted, form)


@triton.jit
def read_latent_tile(
    problem: Problem, rope: Rope, batch: tl.tensor, keys: tl.tensor, wanted: tl.tensor, form: tl.constexpr
) -> tl.tuple:
    """As `read_tile`, for the latent, which serves as both K and V, and for the further columns of K."""
    page, slot, wanted = _locate(problem, batch, keys, wanted, form)
    pointers, exists = row_pointers(at(rope.k, page, 0, slot), wanted, rope.size, form.rope_dims, 16)
    return _read_rows(problem, at(problem.k, page, 0, slot), wanted, form), tl.load(pointers, mask=exists, other=0)


@triton.jit
def _locate(problem: Problem, batch: tl.tensor, keys: tl.tensor, wanted: tl.tensor, form: tl.constexpr) -> tl.tuple:
    """Returns each key's page and slot, and whether to read it."""
    sizes = problem.sizes
    if form.paged:
        page = tl.load(at(problem.page_table, batch, keys >> sizes.page_shift), mask=wanted, other=0)
        slot = keys & ((1 << sizes.page_shift) - 1)
        wanted &= (page >= 0) & (page < sizes.pool_pages)
    else:
        page, slot = batch, keys
    return page, slot, wanted


@triton.jit
def _read_rows(problem: Problem, rows: tl.tensor, wanted: tl.tensor, form: tl.constexpr) -> tl.tensor:
    pointers, exists = row_pointers(rows, wanted, problem.head_size, form.dims, form.cache_alignment)
    tile = tl.load(pointers, mask=exists, other=0)
    if form.fp8 != "":
        tile = from_fp8(tile, form.fp8, form.native_fp8, problem.q.address.dtype.element_ty)
    return tile
