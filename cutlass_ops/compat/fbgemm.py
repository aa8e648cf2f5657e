"""The rowwise FP8 matmuls of `torch.ops.fbgemm` and `torch.ops.mslk`. Weights are `[N, K]`, and results bf16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cutlass_ops.compat.scalars import as_flag
from cutlass_ops.compat.shapes import as_rows, as_scale, as_vector, with_leading_shape
from cutlass_ops.ops.checks import FP8, INDICES, check_are_tensors, check_tensor, refuse_shape, refuse_type
from cutlass_ops.ops.grouped_mm import grouped_mm
from cutlass_ops.ops.scaled_mm import scaled_mm


def f8f8bf16_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None, use_fast_accum: bool = True
) -> Tensor:
    """Returns `XQ @ WQ.T * x_scale * w_scale + bias` as `[..., N]`.

    Args:
        XQ: `[..., K]`, FP8, with M rows in all.
        WQ: `[N, K]`, FP8.
        x_scale: float32, M values in any shape.
        w_scale: float32, N values in any shape.
        bias: N values.
        use_fast_accum: keep the running sum in the tensor cores, which lose small terms.
    """
    check_are_tensors({"XQ": XQ}, {"bias": bias})
    use_fast_accum = as_flag("use_fast_accum", use_fast_accum)
    a, b, scale_a, scale_b = _one_matmul(as_rows("XQ", XQ), WQ, x_scale, w_scale)
    if bias is not None:
        bias = as_vector("bias", bias, (b.shape[1],), "row of WQ")
    return with_leading_shape(scaled_mm(a, b, scale_a, scale_b, bias=bias, fast_accum=use_fast_accum), XQ)


def f8f8bf16_rowwise_grouped(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> list[Tensor]:
    """`f8f8bf16_rowwise` for each entry of the lists, with fast accumulation. Each group has its own M, N and K."""
    for name, entries in (("XQ", XQ), ("WQ", WQ), ("x_scale", x_scale), ("w_scale", w_scale)):
        if not isinstance(entries, (list, tuple)):
            refuse_type(name, entries, "a list of tensors")
        if len(entries) != len(XQ):
            raise ValueError(f"{name} has {len(entries)} entries; it must be a list of {len(XQ)}, as XQ")
    if not XQ:
        return []
    groups = []
    for i in range(len(XQ)):
        groups.append(_one_matmul(XQ[i], WQ[i], x_scale[i], w_scale[i], f"[{i}]"))
        check_tensor(f"XQ[{i}]", XQ[i], (XQ[0].dtype,), XQ[0].device)
        check_tensor(f"WQ[{i}]", WQ[i], (WQ[0].dtype,), XQ[0].device)
    a, b, scale_a, scale_b = zip(*groups, strict=True)
    return grouped_mm(a, b, scale_a=scale_a, scale_b=scale_b, fast_accum=True)


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """Multiplies each run of rows by its group's weight, with fast accumulation. Rows in no group come out zero.

    Args:
        XQ: `[M, K]`, FP8, sorted by group.
        WQ: `[G, N, K]`, FP8.
        x_scale: float32, M values in any shape.
        w_scale: float32, G × N values in any shape.
        M_sizes: integers `[G]`, the rows of each group. A negative size counts as 0, and the groups stop at row M.
    """
    _check_operands(XQ, WQ, x_scale, w_scale)
    m, k = XQ.shape
    if WQ.ndim != 3 or WQ.shape[2] != k:
        refuse_shape("WQ", WQ, f"[G, N, K] with K = {k}, as in XQ")
    groups, n, _ = WQ.shape
    check_are_tensors({"M_sizes": M_sizes}, {})
    check_tensor("M_sizes", M_sizes, INDICES, XQ.device)
    if M_sizes.shape != (groups,):
        refuse_shape("M_sizes", M_sizes, f"[G] with G = {groups}, as in WQ")
    scale_a = as_scale("x_scale", x_scale, (m,), "row of XQ")
    scale_b = as_scale("w_scale", w_scale, (groups, n), "row of WQ")
    # The op reads the ends as their running maximum, so a sum that wraps after it has passed M does no harm.
    ends = M_sizes.clamp(0, m).cumsum(0, dtype=torch.int32)
    return grouped_mm(XQ, WQ.mT, ends, scale_a=scale_a, scale_b=scale_b, fast_accum=True)


def _one_matmul(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, entry: str = ""
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the operands and scales as `scaled_mm` takes them. `entry` follows each name in an error."""
    _check_operands(XQ, WQ, x_scale, w_scale, entry)
    m, k = XQ.shape
    if WQ.ndim != 2 or WQ.shape[1] != k:
        refuse_shape("WQ" + entry, WQ, f"[N, K] with K = {k}, as in XQ{entry}")
    scale_a = as_scale("x_scale" + entry, x_scale, (m, 1), "row of XQ" + entry)
    return XQ, WQ.T, scale_a, as_scale("w_scale" + entry, w_scale, (1, WQ.shape[0]), "row of WQ" + entry)


def _check_operands(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, entry: str = "") -> None:
    for name, tensor in (("XQ", XQ), ("WQ", WQ), ("x_scale", x_scale), ("w_scale", w_scale)):
        if not isinstance(tensor, Tensor):
            refuse_type(name + entry, tensor, "a tensor")
        check_tensor(name + entry, tensor, FP8 if name in ("XQ", "WQ") else (torch.float32,), XQ.device)
    if XQ.ndim != 2:
        refuse_shape("XQ" + entry, XQ, "[M, K]")
