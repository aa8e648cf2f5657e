"""`quantize`: FP8 or int8 values with their scales, and optionally the RMS norm that comes before them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, shortcut
from cutlass_ops.ops.checks import FP8, check_are_tensors, either, refuse_type
from cutlass_ops.ops.rms_norm import EPS, as_rows, check_eps_type, check_norm, check_rows, normalized
from cutlass_ops.ops.scales import BLOCK, block_count

DTYPES = (*FP8, torch.int8)
GRANULARITIES = ("row", "tensor", "block")


def quantize(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    granularity: str = "row",
    norm_weight: Tensor | None = None,
    eps: float = EPS,
) -> tuple[Tensor, Tensor]:
    """Returns `q` and its float32 `scale`, such that `q * scale` is close to `x`.

    A scale is the largest magnitude that it covers over the largest value of `dtype`, or 1 where that gives 0.
    `q` is `x / scale`, rounded to nearest even and saturated. A NaN makes its scale NaN.

    Args:
        x: `[..., K]`; bf16, fp16 or fp32.
        dtype: e4m3, e5m2 or int8.
        granularity: "row" gives scales `[..., 1]`, "tensor" one scale `[]`, and "block" one for every 128 of a row,
            `[..., ceil(K / 128)]`.
        norm_weight: `[K]`; bf16, fp16 or fp32. With it, what is quantized is `rms_norm(x, norm_weight, eps=eps)`,
            not rounded in between. Not with "tensor".
        eps: the norm's, so only with `norm_weight`.
    """
    check_are_tensors({"x": x}, {"norm_weight": norm_weight})
    if not isinstance(dtype, torch.dtype):
        refuse_type("dtype", dtype, either(DTYPES))
    if not isinstance(granularity, str):
        refuse_type("granularity", granularity, either(GRANULARITIES))
    check_eps_type(eps)
    return OP(x, dtype, granularity, norm_weight, eps)


def run_into(
    q: Tensor,
    scale: Tensor,
    x: Tensor,
    granularity: str = "row",
    norm_weight: Tensor | None = None,
    eps: float = EPS,
    zero_scale: float = 1.0,
) -> None:
    """Writes the results to `q` and `scale`, which are contiguous. The arguments are already checked."""
    kernel = dispatch.kernel_for("quantize", q.device)
    if kernel is None:
        values, scales = reference(x, q.dtype, granularity, norm_weight, eps, zero_scale)
        q.copy_(values)
        scale.copy_(scales)
    elif x.numel() == 0:
        scale.fill_(zero_scale)
    else:
        scale = scale.view(1, 1) if granularity == "tensor" else as_rows(scale)
        kernel(as_rows(q), scale, as_rows(x), granularity, norm_weight, eps, zero_scale)


def reference(
    x: Tensor,
    dtype: torch.dtype,
    granularity: str = "row",
    norm_weight: Tensor | None = None,
    eps: float = EPS,
    zero_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The op in plain PyTorch, in fp32. It is what runs on a CPU."""
    x = x.contiguous().float() if norm_weight is None else normalized(x, norm_weight, eps)
    limits = torch.iinfo(dtype) if dtype == torch.int8 else torch.finfo(dtype)
    k = x.shape[-1]
    if x.numel() == 0:
        amax = x.new_zeros(_scale_shape(x.shape, granularity))
    elif granularity == "block":
        amax = F.pad(x.abs(), (0, -k % BLOCK)).unflatten(-1, (-1, BLOCK)).amax(-1)
    else:
        amax = x.abs().amax() if granularity == "tensor" else x.abs().amax(-1, keepdim=True)
    # On a GPU, PyTorch turns a division by a Python number into a product with its reciprocal.
    scale = amax / torch.full_like(amax, limits.max)
    scale = scale.where(scale != 0, zero_scale)
    q = x / (scale.repeat_interleave(BLOCK, -1)[..., :k] if granularity == "block" else scale)
    if dtype == torch.int8:
        q = q.round().nan_to_num(0)
    return q.clamp(limits.min, limits.max).to(dtype), scale


def _scale_shape(shape: torch.Size, granularity: str) -> tuple[int, ...]:
    if granularity == "tensor":
        return ()
    *rows, k = shape
    return *rows, 1 if granularity == "row" else block_count(k)


def _checked_outputs(
    x: Tensor,
    dtype: torch.dtype,
    granularity: str = "row",
    norm_weight: Tensor | None = None,
    eps: float = EPS,
    zero_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Checks the arguments and returns the outputs, unwritten. This is also the op's fake."""
    check_rows(x)
    if dtype not in DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be {either(DTYPES)}")
    if granularity not in GRANULARITIES:
        raise ValueError(f"granularity is {granularity!r}; it must be {either(GRANULARITIES)}")
    if norm_weight is not None:
        if granularity == "tensor":
            raise ValueError("norm_weight was given, but granularity is tensor; it must be None except by row or block")
        check_norm(x, "norm_weight", norm_weight, eps)
    elif eps != EPS:
        raise ValueError(f"eps is {eps}, but there is no norm; it must be left out unless norm_weight is given")
    shape, device = x.shape, x.device
    q = torch.empty(shape, dtype=dtype, device=device)
    return q, torch.empty(_scale_shape(shape, granularity), dtype=torch.float32, device=device)


def _run(
    x: Tensor,
    dtype: torch.dtype,
    granularity: str = "row",
    norm_weight: Tensor | None = None,
    eps: float = EPS,
    zero_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    q, scale = _checked_outputs(x, dtype, granularity, norm_weight, eps)
    run_into(q, scale, x, granularity, norm_weight, eps, zero_scale)
    return q, scale


# `zero_scale` replaces a scale of 0. The pass gives 0, as the formula that it replaces does: 0 / 0 is then NaN.
OP = library.define(
    f'quantize(Tensor x, ScalarType dtype, str granularity="row", Tensor? norm_weight=None, float eps={EPS},'
    " float zero_scale=1.0) -> (Tensor, Tensor)",
    shortcut.replayed("quantize", _run),
    _checked_outputs,
)
