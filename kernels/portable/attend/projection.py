"""Multiplies each head's rows by its own part of latent attention's up-projection.

The weight is `[H * (N + V), C]`. A head's first N rows take its query to the latent, and its other V the result back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import Strided
from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.arithmetic import dot, follow, from_fp8, narrow, to_fp32
from cutlass_ops.kernels.portable.attend.config import FP8_CODES, padded
from cutlass_ops.kernels.portable.attend.tensors import at, row_pointers
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import capability

_BLOCK = tl.constexpr(BLOCK)


class Part(NamedTuple):
    """Head `h` has `rows` rows of the weight, from `first + h * step` on."""

    weight: Strided
    scale: Strided
    scale_rows: Any  # of the weight, that share a scale
    first: Any
    step: Any
    rows: Any
    columns: Any


@dataclass(frozen=True)
class ProjectionForm:
    to_latent: bool
    rows: int  # of a tile of the weight
    columns: int  # likewise; they lie in one block of scales
    steps: int  # tiles that a program adds up
    fp8: str
    native_fp8: bool
    is_dependent: bool
    tokens: int = 16
    warps: int = 4
    stages: int = 1


@contextmanager
def between_projections(plan: Plan, request: AttentionRequest) -> Iterator[AttentionRequest]:
    """Yields the request on the latent alone, with its cache's rows aligned."""
    assert request.latent is not None
    weight, scale, k = request.latent.weight, request.latent.weight_scale, plan.with_aligned_rows(request.k)
    request = replace(request, k=k, v=k)
    if weight is None:
        yield request
        return
    with request.aligned(plan, out=16, q=16, cache=16) as request:
        q, out = (plan.empty((*request.q.shape[:3], k.shape[3]), request.q.dtype) for _ in range(2))
        _project(plan, request.q, weight, scale, q, to_latent=True)
        yield replace(request, q=q, out=out)
        _project(plan, out, weight, scale, request.out, to_latent=False)


def _project(plan: Plan, x: Tensor, weight: Tensor, scale: Tensor | None, out: Tensor, to_latent: bool) -> None:
    """`x` and `out` are `[B, H, Q, width]`, with aligned rows."""
    (batch, heads, queries, _), (total, columns) = x.shape, weight.shape
    rows, step = (x if to_latent else out).shape[3], total // heads
    tile = (padded(rows), 64, 1) if to_latent else (32, BLOCK, ceil_div(columns, BLOCK))
    arch = plan.target.arch
    form = ProjectionForm(to_latent, *tile, FP8_CODES.get(weight.dtype, ""), capability(arch) >= 89, arch == "sm90")
    is_by_row = scale is None or scale.numel() == 1 or len(scale) == total
    part = Part(
        program.strided(plan.with_aligned_rows(weight)), program.strided(scale), 1 if is_by_row else BLOCK,
        0 if to_latent else step - rows, step, rows, columns,
    )  # fmt: skip
    blocks = ceil_div(out.shape[3], form.columns if to_latent else form.rows)
    programs = ceil_div(batch * queries, form.tokens) * heads * blocks
    arguments = program.strided(x), part, program.strided(out), batch, heads, queries, blocks
    program.launch(plan, cutlass_ops_latent_projection, programs, form, *arguments)


@triton.jit
def cutlass_ops_latent_projection(
    x: Strided, part: Part, out: Strided, batch: tl.tensor, heads: tl.tensor, queries: tl.tensor, blocks: tl.tensor,
    form: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = x.address.dtype.element_ty
    index = tl.program_id(0)
    block, head = index % blocks, index // blocks % heads
    if form.is_dependent:
        _prefetch(part, head, block, form)
    follow(form)
    token = index // blocks // heads * form.tokens + tl.arange(0, form.tokens)
    is_token = token < batch * queries
    inputs, results = at(x, token // queries, head, token % queries), at(out, token // queries, head, token % queries)
    if form.to_latent:
        first, width = block * form.columns, part.columns
        tile = _read_weight(part, head, 0, first, dtype, form)
        product = dot(_read(inputs, is_token, 0, part.rows, form.rows), tile, None)
    else:
        first, width = block * form.rows, part.rows
        product = tl.zeros([form.tokens, form.rows], tl.float32)
        for step in tl.static_range(form.steps):
            tile = _read_weight(part, head, first, step * form.columns, dtype, form)
            product = dot(_read(inputs, is_token, step * form.columns, part.columns, form.columns), tile.T, product)
    pointers, exists = row_pointers(results + first, is_token, width - first, product.shape[1], 16)
    tl.store(pointers, narrow(product, dtype), mask=exists)


@triton.jit
def _prefetch(part: Part, head: tl.tensor, block: tl.tensor, form: tl.constexpr) -> None:
    """Brings the program's weights to the L2, while the kernel before it runs."""
    first_row, first_column = (0, block * form.columns) if form.to_latent else (block * form.rows, 0)
    row = tl.minimum(first_row + tl.arange(0, form.rows), part.rows - 1)[:, None]
    column = tl.minimum(first_column + 64 * tl.arange(0, 1 if form.to_latent else 8), part.columns - 1)[None, :]
    pointers = at(part.weight, part.first + head * part.step + row) + column
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _read(rows: tl.tensor, wanted: tl.tensor, first: tl.tensor, width: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Loads `count` columns from `first` on, with 0 past the rows' `width`."""
    pointers, exists = row_pointers(rows + first, wanted, width - first, count, 16)
    return tl.load(pointers, mask=exists, other=0)


@triton.jit
def _read_weight(
    part: Part, head: tl.tensor, first_row: tl.tensor, first_column: tl.tensor, dtype: tl.constexpr, form: tl.constexpr
) -> tl.tensor:
    own = first_row + tl.arange(0, form.rows)
    row, is_row = part.first + head * part.step + own, own < part.rows
    tile = _read(at(part.weight, row), is_row, first_column, part.columns, form.columns)
    if form.fp8 != "":
        scale = tl.load(at(part.scale, row // part.scale_rows, first_column // _BLOCK), mask=is_row, other=0)
        tile = narrow(to_fp32(from_fp8(tile, form.fp8, form.native_fp8, tl.float16)) * scale[:, None], dtype)
    return tile
