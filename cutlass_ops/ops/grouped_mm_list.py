"""The op behind `grouped_mm` on lists: each group has its own sizes and its own tensors.

In the schema, an empty list stands for absent scales or biases.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, limits, scales
from cutlass_ops.ops.checks import FLOATS, check_tensor, refuse_shape
from cutlass_ops.ops.grouped import backward, reference
from cutlass_ops.ops.grouped.options import OPERAND_DTYPES, SCALE_DTYPES, check_options, partner_dtypes


def check_length(name: str, tensors: Sequence[object], groups: int) -> None:
    if len(tensors) != groups:
        raise ValueError(f"{name} has {len(tensors)} entries; it must be a list of {groups}, as a")


def run_into(
    outs: Sequence[Tensor],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scale_a: Sequence[Tensor] | None = None,
    scale_b: Sequence[Tensor] | None = None,
    bias: Sequence[Tensor] | None = None,
    activation: str | None = None,
    gated: bool = False,
    fast_accum: bool = False,
) -> None:
    """Writes the results to `outs`, whose rows are contiguous. The arguments are already checked."""
    blockwise = any(map(scales.has_blocks, scale_b or (), b))
    if not blockwise:
        scale_a, scale_b = _vectors(scale_a, a, 0), _vectors(scale_b, b, 1)
    vectors = scale_a, scale_b, _vectors(bias, b, 1)
    kernel = dispatch.kernel_for("grouped_mm_list", outs[0].device)
    if kernel is None:
        for group, out in enumerate(outs):
            row_scale, column_scale, added = (None if each is None else each[group] for each in vectors)
            out.copy_(reference.one_group(a[group], b[group], row_scale, column_scale, added, activation, gated))
    elif blockwise:
        kernel(outs, a, b, *vectors, activation, gated, fast_accum, blockwise=True)
    else:
        kernel(outs, a, b, *vectors, activation, gated, fast_accum)


def _vectors(given: Sequence[Tensor] | None, operands: Sequence[Tensor], dim: int) -> list[Tensor] | None:
    """1D views, each with an entry for every position along its operand's `dim`."""
    if not given:
        return None
    return [
        vector if vector.shape == (size := operand.shape[dim],) else vector.view(-1).expand(size)
        for vector, operand in zip(given, operands, strict=True)
    ]


def _checked_outputs(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scale_a: Sequence[Tensor],
    scale_b: Sequence[Tensor],
    bias: Sequence[Tensor],
    activation: str | None = None,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> list[Tensor]:
    """Checks the arguments and returns the outputs, unwritten. This is also the op's fake."""
    if not a:
        raise ValueError("a has 0 entries; it must be a list of at least one group")
    device = a[0].device
    check_length("b", b, len(a))
    _check_list("a", a, len(a), OPERAND_DTYPES, device)
    _check_list("b", b, len(a), partner_dtypes(a[0]), device)
    dtype = check_options(a[0].dtype, bool(scale_a), bool(scale_b), activation, out_dtype, fast_accum)
    _check_list("scale_a", scale_a, len(a), SCALE_DTYPES, device)
    _check_list("scale_b", scale_b, len(a), SCALE_DTYPES, device)
    _check_list("bias", bias, len(a), FLOATS, device)

    outs, are_vectors = [], True
    for i, (left, right) in enumerate(zip(a, b, strict=True)):
        if left.ndim != 2:
            refuse_shape(f"a[{i}]", left, "[M, K]")
        m, k = left.shape
        if right.ndim != 2 or right.shape[0] != k:
            refuse_shape(f"b[{i}]", right, f"[K, N] with K = {k}, as in a[{i}]")
        n = right.shape[1]
        limits.check_dimensions(f"a[{i}]", left)
        limits.check_dimensions(f"b[{i}]", right)
        if gated and n % 2 != 0:
            refuse_shape(f"b[{i}]", right, "[K, N] with N even, as gated is True")
        if scale_a and are_vectors:
            are_vectors = _is_vector(scale_a[i], m, (m, 1)) and _is_vector(scale_b[i], n, (1, n))
        if bias and bias[i].shape != ((n,) if bias[i].ndim == 1 else (1, n)):
            refuse_shape(f"bias[{i}]", bias[i], f"[N] or [1, N] with N = {n}")
        outs.append(torch.empty(m, n // 2 if gated else n, dtype=dtype, device=device))
    if not are_vectors:
        scales.check(list(_described(a, b, scale_a, scale_b)), fast_accum)
    return outs


def _check_list(
    name: str, tensors: Sequence[Tensor], groups: int, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """The first entry has one of the dtypes, and the others have the first's."""
    if tensors:
        check_length(name, tensors, groups)
        check_tensor(f"{name}[0]", tensors[0], dtypes, device)
        dtype = tensors[0].dtype
        for i, tensor in enumerate(tensors):
            if tensor.dtype != dtype or tensor.device != device:
                check_tensor(f"{name}[{i}]", tensor, (dtype,), device)


def _is_vector(scale: Tensor, length: int, as_matrix: tuple[int, int]) -> bool:
    return scales.is_plainly(scale, (length,) if scale.ndim == 1 else as_matrix)


def _described(
    a: Sequence[Tensor], b: Sequence[Tensor], scale_a: Sequence[Tensor], scale_b: Sequence[Tensor]
) -> Iterator[scales.Scale]:
    """The scales are shaped as in `scaled_mm`, or 1D."""
    for i, (left, right) in enumerate(zip(a, b, strict=True)):
        rows = scales.of_rows(f"scale_a[{i}]", scale_a[i], left)
        columns = scales.of_columns(f"scale_b[{i}]", scale_b[i], right)
        yield rows._replace(rowwise={"[M]": (left.shape[0],), **rows.rowwise})
        yield columns._replace(rowwise={"[N]": (right.shape[1],), **columns.rowwise})


def _run(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scale_a: Sequence[Tensor],
    scale_b: Sequence[Tensor],
    bias: Sequence[Tensor],
    activation: str | None = None,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> list[Tensor]:
    outs = _checked_outputs(a, b, scale_a, scale_b, bias, activation, gated, out_dtype, fast_accum)
    run_into(outs, a, b, scale_a, scale_b, bias, activation, gated, fast_accum)
    return outs


OP = library.define(
    "grouped_mm_list(Tensor[] a, Tensor[] b, Tensor[] scale_a, Tensor[] scale_b, Tensor[] bias,"
    " str? activation=None, bool gated=False, ScalarType? out_dtype=None, bool fast_accum=False) -> Tensor[]",
    _run,
    _checked_outputs,
    backward.listed,
)
