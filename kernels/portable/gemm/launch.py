"""Launches every matmul in Triton. No operand is copied, and before sm89 FP8 is widened to fp16 in registers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.arguments import (
    GemmArguments,
    Grouping,
    arguments_of,
    blank_arguments,
)
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.gate import PLAIN_GATE, Gate
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.query import Query
from cutlass_ops.kernels.gemm.request import MAX_MEMBERS, Form, Request, launchable
from cutlass_ops.kernels.portable.gemm import compiler
from cutlass_ops.kernels.portable.gemm.heuristics import choose, specify, to_try
from cutlass_ops.kernels.portable.gemm.kernel import cutlass_ops_matmul, cutlass_ops_matmul_table
from cutlass_ops.kernels.portable.gemm.spec import Arguments, Config, Layout, Spec, Stage, Variant
from cutlass_ops.kernels.runtime import tuned
from cutlass_ops.kernels.runtime.layout import ALIGNMENT, ceil_div, has_aligned_rows, round_up
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target, capability

_TABLE_WORDS = 352  # that one launch writes, within the 4 KiB of parameters that every driver takes


def launch(plan: Plan, request: Request | list[Request], config: Config | None = None) -> None:
    if isinstance(request, list):
        _launch_list(plan, [group for group in request if group.out.numel()], config)
        return
    for part in launchable(plan, request, lambda weight: _layout_of([weight])):
        _launch_one(plan, part.with_sides_apart() if part.epilogue.interleaved or part.packed else part, config)


def _launch_one(plan: Plan, request: Request, config: Config | None) -> None:
    (m, n, k), groups, variant = request.sizes, request.groups, _variant([request])
    if request.form == Form.RAGGED_M:
        # The number of tiles is on the device. Each cut adds at most a tile of rows, and what its rounding repeats.
        cuts = min(groups, m)
        spec = _select(plan.target, variant, config, ceil_div(m, groups), n, k, cuts)
        tiles = spec.tiles(m + cuts * (spec.row_grain - 1), n) + cuts * spec.tiles(1, n)
    else:
        spec = _select(plan.target, variant, config, m, n, k, groups)
        tiles = groups * sum(spec.tiles(m, width) for width in request.widths)
    matmul = arguments_of(request)
    if request.form == Form.MERGED:  # One kernel serves any number of members.
        spare, blank = MAX_MEMBERS - len(matmul.widths), blank_arguments(spec.epilogue).weights
        matmul = matmul._replace(weights=matmul.weights + blank * spare, widths=matmul.widths + (0,) * spare)
    _add_launches(plan, spec, tiles, matmul)


def _launch_list(plan: Plan, groups: list[Request], config: Config | None) -> None:
    """A small kernel writes a table of the groups from its parameters, so that a CUDA graph keeps its own copy."""
    if not groups:
        return
    m, n, k = (ceil_div(sum(sizes), len(groups)) for sizes in zip(*(group.sizes for group in groups), strict=True))
    spec = _select(plan.target, _variant(groups), config, m, n, k, len(groups))
    words: list[Any] = []
    tiles = 0
    for group in map(arguments_of, groups):  # in the order that `tiles._record` reads
        (weight,) = group.weights
        views = group.a, group.a_scales, group.out, weight.b, weight.scales, *weight.operands, *group.operands
        words += [tiles, group.m, group.n, group.k, *(field for view in views for field in view[:3])]
        tiles += spec.tiles(group.m, group.n)
    table = plan.empty([round_up(len(words), _TABLE_WORDS)], torch.int64)
    words += [0] * (len(table) - len(words))
    for first in range(0, len(words), _TABLE_WORDS):
        arguments = table[first:], *words[first : first + _TABLE_WORDS]
        plan.call(compiler.run, cutlass_ops_matmul_table, (1, 1), arguments, None, plan.device, by_address=True)
    matmul = blank_arguments(spec.epilogue)._replace(groups=len(groups), grouping=Grouping(table=table))
    _add_launches(plan, spec, tiles, matmul)


def _add_launches(plan: Plan, spec: Spec, tiles: int, matmul: GemmArguments) -> None:
    def add(spec: Spec, splits: int, arguments: Arguments) -> None:
        plan.call(compiler.run, cutlass_ops_matmul, (tiles, splits), arguments, spec, plan.device, by_address=True)

    config = spec.config
    if config.splits == 1:
        add(spec, 1, Arguments(matmul))
        return
    # The number of splits is an argument, and the first stage has no use for the epilogue.
    workspace = plan.empty((tiles, config.splits, config.tile_m, config.tile_n), torch.int32)
    finish = replace(spec, config=replace(config, splits=1), stage=Stage.FINISH)
    bare = Epilogue(torch.float32, (Gate(spec.epilogue.interleaved),) if spec.epilogue.gate else ())
    without_operands = matmul._replace(
        operands=(), weights=tuple(each._replace(operands=()) for each in matmul.weights)
    )
    split = replace(finish, stage=Stage.SPLIT, epilogue=bare, aligned=False)
    add(split, config.splits, Arguments(without_operands, config.splits, workspace))
    add(finish, 1, Arguments(matmul, config.splits, workspace))


def _select(target: Target, variant: Variant, config: Any, m: int, n: int, k: int, groups: int) -> Spec:
    return tuned.pick(
        target, config, choose(target, variant, m, n, k, groups), partial(to_try, target, variant, m, n, k, groups),
        partial(specify, target.arch, variant), kernel="triton_gemm", m=m, n=n, k=k, groups=groups, variant=variant,
    )  # fmt: skip


def _variant(groups: Sequence[Request]) -> Variant:
    first = groups[0]
    epilogue = first.epilogue_spec
    halves = epilogue.gate is not None and len(first.weights) == 1
    a = _layout_of(group.a for group in groups)
    if first.gather and a is Layout.ROW_MAJOR:
        a = Layout.STRIDED
    if first.packed:
        sides = [Layout.K_MAJOR if all(_is_vectorizable(x.data.mT) for x in first.weights) else Layout.STRIDED]
    elif halves:  # The second half must start on a run.
        weights = [(group.weights[0].data, group.out.shape[-1]) for group in groups]
        sides = [_layout_of(part.mT for b, n in weights for part in (b, b[..., :n]))]
    else:
        sides = [_layout_of(group.weights[i].data.mT for group in groups) for i in (0, -1)]
    layouts, aligned = (a, sides[0], sides[-1]), all(map(_has_aligned_out, groups))
    if Layout.STRIDED in layouts:  # One kernel serves all odd operands.
        layouts, aligned = (Layout.STRIDED, Layout.STRIDED, Layout.STRIDED), False
    b = first.weights[0].data.dtype
    b = torch.uint8 if first.packed and b.is_floating_point else b  # Its bits are widened by hand.
    return Variant(
        first.a.dtype, b, epilogue, first.form, first.fast_accum, first.blockwise is not None,
        halves, first.gather.index.dtype if first.gather else None, first.packed, layouts, aligned,
    )  # fmt: skip


def _is_vectorizable(matrix: Tensor) -> bool:
    """Returns whether the last dimension is made of whole, aligned runs of 16 bytes."""
    return matrix.shape[-1] * matrix.itemsize % ALIGNMENT == 0 and has_aligned_rows(matrix)


def _layout_of(operands: Iterable[Tensor]) -> Layout:
    """Returns the layout that all of these `[..., rows, K]` have."""
    operands = [operand for operand in operands if operand.shape[-1]]
    if all(map(_is_vectorizable, operands)):
        return Layout.K_MAJOR
    return Layout.ROW_MAJOR if all(_is_vectorizable(operand.mT) for operand in operands) else Layout.STRIDED


def _has_aligned_out(request: Request) -> bool:
    tiles = (operand.content for operand in request.epilogue.operands if operand.is_tile)
    return all(map(_is_vectorizable, (*request.out.split(list(request.widths), -1), *tiles)))


def describe(target: Target, **sizes: Any) -> str:
    query = Query(**sizes)
    is_grouped, dtype = query.is_grouped, query.dtype
    variant = Variant(
        dtype, torch.int8 if query.bits else dtype, Epilogue(torch.bfloat16, (PLAIN_GATE,) * (query.gate_sides - 1)),
        Form.RAGGED_M if is_grouped else Form.DENSE, query.fast_accum, query.blockwise,
        packed=Packed(query.bits, True, 0, dtype) if query.bits else None,
    )  # fmt: skip
    m, n = query.rows_per_group, query.columns // query.gate_sides
    return choose(target, variant, m, n, query.k, min(query.groups, query.m)).name + query.suffix


def loses_to_stock(target: Target, **sizes: Any) -> str | None:
    query, card = Query(**sizes), capability(target.arch)
    if query.op == "grouped_mm":
        # On other cards PyTorch refuses FP8, and for 16 bits reads the offsets on the host and loops over the groups.
        stock_has_it = 90 <= card < 110
    elif query.blockwise and not query.stock_is_triton:
        stock_has_it = card == 90  # cuBLAS has these scales for Hopper alone.
    else:
        stock_has_it = card >= 89 or not (query.dtype.itemsize == 1 and query.dtype.is_floating_point)
    return "the Triton kernel is not known to be faster than PyTorch's" if stock_has_it else None
