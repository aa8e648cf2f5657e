"""`quantize`: FP8 or int8 values with their scales, and optionally the RMS norm that comes before them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.kernels.common.rows import RowRequest, Scales
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops.checks import FP8, either
from cutlass_ops.ops.operator import Call, Launch, Operator, Output
from cutlass_ops.ops.rms_norm import EPS, as_rows, check_norm, check_rows, normalized
from cutlass_ops.ops.scales import block_count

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
    return OPERATOR(x, dtype, granularity, norm_weight, eps)


@dataclass
class Quantize(Call):
    x: Tensor
    dtype: torch.dtype
    granularity: str = "row"
    norm_weight: Tensor | None = None
    eps: float = EPS
    zero_scale: float = 1.0  # replaces a scale of 0. The pass gives 0, as the formula that it replaces does.
    adds_one: bool = False  # to the norm's weight; for the pass, on Hopper

    name = "quantize"
    returns = "(Tensor, Tensor)"

    def check(self) -> list[Output]:
        x, granularity, eps = self.x, self.granularity, self.eps
        check_rows(x)
        if self.dtype not in DTYPES:
            raise TypeError(f"dtype is {self.dtype}; it must be {either(DTYPES)}")
        if granularity not in GRANULARITIES:
            raise ValueError(f"granularity is {granularity!r}; it must be {either(GRANULARITIES)}")
        if self.norm_weight is not None and granularity == "tensor":
            raise ValueError("norm_weight was given, but granularity is tensor; it must be None except by row or block")
        if self.norm_weight is not None:
            check_norm(x, "norm_weight", self.norm_weight, eps)
        elif eps != EPS:
            raise ValueError(f"eps is {eps}, but there is no norm; it must be left out unless norm_weight is given")
        *rows, k = x.shape
        scales = () if granularity == "tensor" else (*rows, 1 if granularity == "row" else block_count(k))
        return [Output(x.shape, self.dtype), Output(scales, torch.float32)]

    def reference(self, q: Tensor, scale: Tensor) -> None:
        weight = self.norm_weight
        x = self.x.contiguous().float() if weight is None else normalized(self.x, weight, self.eps, self.adds_one)
        limits, k = torch.iinfo(q.dtype) if q.dtype == torch.int8 else torch.finfo(q.dtype), x.shape[-1]
        if x.numel() == 0:
            amax = torch.zeros_like(scale)
        elif self.granularity == "block":
            amax = F.pad(x.abs(), (0, -k % BLOCK)).unflatten(-1, (-1, BLOCK)).amax(-1)
        else:
            amax = x.abs().amax() if self.granularity == "tensor" else x.abs().amax(-1, keepdim=True)
        # On a GPU, PyTorch turns a division by a Python number into a product with its reciprocal.
        ratio = amax / torch.full_like(amax, limits.max)
        scale.copy_(ratio.where(ratio != 0, self.zero_scale))
        values = x / (scale.repeat_interleave(BLOCK, -1)[..., :k] if self.granularity == "block" else scale)
        values = values.round().nan_to_num(0) if q.dtype == torch.int8 else values
        q.copy_(values.clamp(limits.min, limits.max))

    def launch(self, kernel: Launch, plan: Plan, q: Tensor, scale: Tensor) -> None:
        if q.numel() == 0:
            plan.call(Tensor.fill_, scale, self.zero_scale)
            return
        q, x, scale = (as_rows(plan, each) for each in (q, self.x, scale.unsqueeze(0)))
        scales = Scales[self.granularity.upper()]
        kernel(plan, RowRequest(q, x, self.norm_weight, self.eps, scales, scale, self.zero_scale, self.adds_one))


OPERATOR = Operator(Quantize)
OP = OPERATOR.overload
