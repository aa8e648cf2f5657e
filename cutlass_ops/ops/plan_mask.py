"""`plan_mask`: the tiles of keys that a mask leaves, listed once for all the layers. Only the pass calls it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.decode_host import HALF_TILE_KEYS, plan_bytes
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops.checks import FLOATS, check_tensor, refuse_shape
from cutlass_ops.ops.operator import Call, Launch, Operator, Output


@dataclass
class PlanMask(Call):
    """The result is the `mask_plan` of a `decode_attention` on a 16-bit cache, with no lengths, pages or window."""

    mask: Tensor
    causal: bool

    name = "plan_mask"

    def check(self) -> list[Output]:
        mask = self.mask
        check_tensor("mask", mask, (torch.bool, *FLOATS), mask.device)
        if mask.ndim != 4 or mask.shape[1] != 1:
            refuse_shape("mask", mask, "[B, 1, Q, S]")
        return [Output((plan_bytes(mask.shape[0], mask.shape[3], HALF_TILE_KEYS),), torch.uint8)]

    def reference(self, out: Tensor) -> None:
        """Attention's reference reads the mask itself, so it needs no plan."""
        out.zero_()

    def launch(self, kernel: Launch, plan: Plan, out: Tensor) -> None:
        kernel(plan, out, self.mask, self.causal)


OPERATOR = Operator(PlanMask)
OP = OPERATOR.overload
