"""The scaled matmuls of `vllm._custom_ops`."""

import torch
from torch import Tensor

from cutlass_ops.compat.shapes import as_rows, as_scale, as_vector, with_leading_shape
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.ops.checks import FP8, check_are_tensors, check_tensor, checked_width
from cutlass_ops.ops.scaled_mm import scaled_mm
from cutlass_ops.ops.scales import block_count


def cutlass_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """Returns `(scale_a * a) @ (scale_b * b) + bias` as `[..., N]`.

    As in vLLM on Hopper, FP8 uses fast accumulation unless the scales are in blocks.

    Args:
        a: `[..., K]`, FP8 or int8, with M rows in all.
        b: `[K, N]`; column-major is the fast layout.
        scale_a: float32; 1 or M values in any shape, or for FP8 in blocks, `[M, ceil(K / 128)]`.
        scale_b: float32; 1 or N values in any shape, or in blocks, `[ceil(K / 128), ceil(N / 128)]`.
        out_dtype: as in `scaled_mm`.
        bias: N values.
    """
    check_are_tensors({"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}, {"bias": bias})
    rows = as_rows("a", a)
    m, k = rows.shape
    n = checked_width("b", b, k)
    blockwise = _is_blockwise(scale_a, scale_b, m, n, k)
    if not blockwise:
        scale_a, scale_b = _rowwise(scale_a, scale_b, m, n)
    fast_accum = a.dtype in FP8 and not blockwise
    out = scaled_mm(rows, b, scale_a, scale_b, bias=_bias(bias, n), out_dtype=out_dtype, fast_accum=fast_accum)
    return with_leading_shape(out, a)


def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`cutlass_scaled_mm` for int8 activations with a zero point.

    Args:
        azp_adj: int32, N values: the column sums of `b`. Without `azp`, already multiplied by the one zero point.
        azp: int32, M values: each row's zero point.
    """
    required: dict[str, object] = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "azp_adj": azp_adj}
    check_are_tensors(required, {"azp": azp, "bias": bias})
    check_tensor("a", a, (torch.int8,), a.device)
    rows = as_rows("a", a)
    m, k = rows.shape
    n = checked_width("b", b, k)
    scale_a, scale_b = _rowwise(scale_a, scale_b, m, n)
    azp_adj = as_vector("azp_adj", azp_adj, (1, n), "column of b")
    azp = a.new_ones((), dtype=torch.int32) if azp is None else as_vector("azp", azp, (m, 1), "row of a")
    out = scaled_mm(rows, b, scale_a, scale_b, bias=_bias(bias, n), azp=azp, azp_adj=azp_adj, out_dtype=out_dtype)
    return with_leading_shape(out, a)


def _is_blockwise(scale_a: Tensor, scale_b: Tensor, m: int, n: int, k: int) -> bool:
    if (scale_a.numel() == m or scale_a.numel() == 1) and (scale_b.numel() == n or scale_b.numel() == 1):
        return False
    # If either is plainly in blocks, `scaled_mm` says best what is wrong with the other.
    return (scale_a.ndim == 2 and k > BLOCK and scale_a.shape == (m, block_count(k))) or (
        scale_b.ndim == 2 and scale_b.numel() != 1 and scale_b.shape == (block_count(k), block_count(n))
    )


def _rowwise(scale_a: Tensor, scale_b: Tensor, m: int, n: int) -> tuple[Tensor, Tensor]:
    return as_scale("scale_a", scale_a, (m, 1), "row of a"), as_scale("scale_b", scale_b, (1, n), "column of b")


def _bias(bias: Tensor | None, n: int) -> Tensor | None:
    return None if bias is None else as_vector("bias", bias, (n,), "column of b")
