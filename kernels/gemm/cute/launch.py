"""From a request to the launches of a CuTe matmul, on Hopper and on Blackwell."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.arguments import View, arguments_of
from cutlass_ops.kernels.gemm.cute import records
from cutlass_ops.kernels.gemm.cute.spec import Problem, TileSpec, Variant
from cutlass_ops.kernels.gemm.epilogue.term import Operand, Staging
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK, Blockwise
from cutlass_ops.kernels.gemm.prologue.rows import RowPrologue
from cutlass_ops.kernels.gemm.request import Form, Request, Weight, launchable, promotes
from cutlass_ops.kernels.gemm.tail import FLAG_BYTES, Tail
from cutlass_ops.kernels.runtime.layout import ALIGNMENT, ceil_div, has_aligned_rows
from cutlass_ops.kernels.runtime.overlap import Overlap
from cutlass_ops.kernels.runtime.plan import Plan

MAX_STRIDE = 2**31 - 2**12  # bytes; a gather keeps a stride in 32 bits

Select = Callable[[Problem, Variant, tuple[int, ...]], TileSpec]  # also takes the request's `widths`


def launch(plan: Plan, request: Request | list[Request], select: Select) -> None:
    """`select` is the architecture's choice of a kernel."""
    if isinstance(request, list):
        _launch_list(plan, [_with_some_k(plan, group) for group in request if group.out.numel()], select)
        return
    for part in launchable(plan, request, _is_k_major):
        _launch_one(plan, _with_some_rows(plan, _with_some_k(plan, part)), select)


def tuning_subject(problem: Problem, variant: Variant, widths: tuple[int, ...]) -> dict[str, object]:
    """Returns what a tuning result is kept for. A change here needs a migration of the stored ones."""
    fields = {name: getattr(variant, name) for name in ("form", "a", "b", "epilogue", "gather", "packed")}
    return {
        "problem": problem._replace(row_tiles=0),
        **fields,
        "widths": widths if variant.form == Form.MERGED else None,
    }


def _launch_one(plan: Plan, request: Request, select: Select) -> None:
    is_one_weight, request = len(request.weights) == 1, request.with_sides_apart()
    k_major = _layouts(request, is_one_weight)
    request = _readable(plan, request, k_major)
    # A copy of a weight, or of the offsets, is written just before the launch.
    is_copied = any(plan.owns(x) for each in (*request.weights, [request.offsets]) for x in each if x is not None)
    overlap = min(plan.overlap, Overlap.FENCE) if is_copied else plan.overlap
    variant = _variant([request], k_major, is_one_weight)

    (m, n, k), form, groups, sm_count = request.sizes, request.form, request.groups, plan.target.sm_count
    rows = ceil_div(m, groups) if form == Form.RAGGED_M else m
    depth = ceil_div(k, groups) if form == Form.RAGGED_K else k
    row_tiles = m if form == Form.RAGGED_M and m <= groups and k_major[0] else 0
    spec = select(_problem(variant, rows, n, depth, groups)._replace(row_tiles=row_tiles), variant, request.widths)
    tail = Tail()
    if variant.combine:
        clusters = spec.tiles(1, n)
    elif form == Form.RAGGED_M:  # The number of tiles is on the device. This many there can be.
        tiles = row_tiles * spec.tiles(1, n) or spec.tiles(m, n) + min(groups, m) * spec.tiles(1, n)
        clusters = tiles if spec.config.split_k > 1 else min(spec.resident_clusters(sm_count), tiles)
    else:
        clusters, tail, _ = spec.schedule(sm_count, groups * sum(spec.tiles(m, width) for width in request.widths), k)
    if tail.tiles:
        config = spec.config
        warps = tail.tiles * tail.pieces * config.cluster * 4 * config.tile_warpgroups
        tail = tail._replace(workspace=plan.empty((warps, config.partial_bytes + FLAG_BYTES), torch.uint8))
    plan.launch(spec, (arguments_of(request), clusters, overlap, tail))


def _launch_list(plan: Plan, groups: list[Request], select: Select) -> None:
    """A small kernel writes a table of the groups, and then one matmul walks it."""
    if not groups:
        return
    # One kernel has one layout for each operand. That of the largest is taken, and any that differ are copied.
    a = max((group.a for group in groups), key=Tensor.numel)
    b = max((group.weights[0].data for group in groups), key=Tensor.numel)
    is_gated = groups[0].epilogue.gate is not None
    has_odd_gate = is_gated and any(group.out.shape[1] % 8 for group in groups)  # An N-major side would be misaligned.
    k_major = _is_k_major(a), has_odd_gate or _is_k_major(b.mT)
    groups = [_readable(plan, group, k_major) for group in groups]
    variant = _variant(groups, k_major, is_one_weight=True)
    rows = ceil_div(sum(group.out.shape[0] for group in groups), len(groups))
    k, n = b.shape
    spec = select(_problem(variant, rows, n // variant.epilogue.sides, k, len(groups)), variant, ())

    table = plan.empty((len(groups), records.RECORD_BYTES), torch.uint8)
    fields = [records.to_record(variant, arguments_of(group)) for group in groups]
    capacity = next((size for size in records.CAPACITIES if size >= len(groups)), records.CAPACITIES[-1])
    for first in range(0, len(groups), capacity):
        part = fields[first : first + capacity]
        padding = [(0,) * len(part[0])] * (capacity - len(part))
        plan.launch(records.TableSpec(spec, capacity), (table[first], len(part), (*part, *padding)))

    blank, unused = spec.example_arguments(), View(table, 256, 256)  # The launch makes tensor maps that none reads.
    arguments = blank._replace(
        m=256, n=256, k=256, groups=len(groups), a=unused, grouping=blank.grouping._replace(table=table),
        weights=tuple(weight._replace(b=unused) for weight in blank.weights),
    )  # fmt: skip
    tiles = sum(spec.tiles(*group.out.shape) for group in groups)
    plan.launch(spec, (arguments, min(spec.resident_clusters(plan.target.sm_count), tiles), Overlap.PREFETCH, Tail()))


def _variant(groups: Sequence[Request], k_major: tuple[bool, ...], is_one_weight: bool) -> Variant:
    first = groups[0]
    epilogue, format = first.epilogue_spec, first.format
    if first.blockwise and is_one_weight and epilogue.gate:
        format = Blockwise(continued=True, aligned=all(group.out.shape[-1] % BLOCK == 0 for group in groups))
    return Variant(
        first.a.dtype,
        first.a.dtype if first.packed else first.weights[0].data.dtype,
        epilogue,
        promotes(first.a.dtype, first.fast_accum),
        all(map(_has_aligned_out, groups)),
        first.form,
        k_major,
        first.gather.index.dtype if first.gather else None,
        format,
        len(first.widths),
        RowPrologue.of(first.prologue) if first.prologue else None,
        first.combine.variant if first.combine else None,
    )


def _problem(variant: Variant, m: int, n: int, k: int, groups: int) -> Problem:
    sides, blockwise = variant.epilogue.sides, variant.blockwise is not None
    return Problem(m, n * sides, k * variant.a.itemsize, variant.promote, groups, sides, variant.k_major, blockwise)


def _layouts(request: Request, is_one_weight: bool) -> tuple[bool, ...]:
    """Returns the variant's `k_major`."""
    if request.packed:
        return True, True
    a = request.gather is not None or request.combine is not None or _is_k_major(request.a)
    first, last = (_is_k_major(request.weights[i].data.mT) for i in (0, -1))
    return (a, first) if is_one_weight or first == last else (a, first, last)


def _readable(plan: Plan, request: Request, k_major: tuple[bool, ...]) -> Request:
    """Returns the request with its operands as TMA can read them in these layouts, copied only if need be."""

    def in_layout(operand: Tensor, is_k_major: bool) -> Tensor:
        matrix = operand if is_k_major else operand.mT
        if _is_readable(matrix):
            return operand
        matrix = plan.copy(matrix, pads_rows=True)
        return matrix if is_k_major else matrix.mT

    def weight_in_layout(weight: Weight, is_k_major: bool) -> Weight:
        if not request.packed:
            return weight._replace(data=in_layout(weight.data.mT, is_k_major).mT)
        tables = {name: in_layout(getattr(weight, name), True) for name in request.packed.tables}
        return weight._replace(data=in_layout(weight.data.mT, True).mT, **tables)

    weights = (weight_in_layout(weight, k_major[-1 if i else 1]) for i, weight in enumerate(request.weights))
    return replace(request, a=in_layout(request.a, k_major[0]), weights=tuple(weights))


def _with_some_k(plan: Plan, request: Request) -> Request:
    """Returns the request with one step of zeros in place of an empty K. A tensor map cannot be empty."""
    a, is_blockwise = request.a, request.blockwise is not None
    if a.shape[-1] > 0:
        return request
    scales = plan.zeros((), torch.float32) if is_blockwise else None
    dtype = a.dtype if request.packed else request.weights[0].data.dtype
    shapes = [(*weight.data.shape[:-2], request.width_of(weight), 16) for weight in request.weights]
    weights = tuple(Weight(plan.zeros(shape, dtype).mT, scales) for shape in shapes)
    a = plan.zeros((*a.shape[:-1], 16), a.dtype)
    return replace(request, a=a, a_scales=scales, weights=weights, format=request.blockwise)


def _with_some_rows(plan: Plan, request: Request) -> Request:
    """Returns the request with a row of zeros for a gather to miss, if `a` has none."""
    a = request.a
    if a.shape[-2] > 0:
        return request

    def zeros(operand: Operand) -> object:
        return plan.zeros((), operand.content.dtype) if operand.staging is Staging.A_ROW else operand.content

    a_scales = None if request.a_scales is None else plan.zeros((), torch.float32)
    return replace(request.map_operands(zeros), a=plan.zeros((1, a.shape[-1]), a.dtype), a_scales=a_scales)


def _is_readable(matrix: Tensor) -> bool:
    """Returns whether TMA can read a matrix with its last dimension contiguous."""
    rows, columns = matrix.shape[-2:]
    stride = 0 if rows == 1 else matrix.stride(-2)
    return has_aligned_rows(matrix) and (stride == 0 or columns <= stride < MAX_STRIDE // matrix.itemsize)


def _is_k_major(operand: Tensor) -> bool:
    """Returns whether `[..., rows, K]` is best read along K. The tensor cores transpose 16-bit operands only."""
    return operand.itemsize == 1 or _is_readable(operand) or not _is_readable(operand.mT)


def _has_aligned_out(request: Request) -> bool:
    out = request.out
    has_whole_runs = not any(width * out.itemsize % ALIGNMENT for width in request.widths)
    tiles = request.epilogue.staged(Staging.TILE)
    return has_whole_runs and _is_readable(out) and all(has_aligned_rows(operand.content) for operand in tiles)
