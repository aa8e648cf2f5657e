"""What the attention ops share: each describes its call as a request, for a kernel or for the reference."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops.attend.reference import compute
from cutlass_ops.ops.operator import Call, Launch, Output


class AttentionCall(Call):
    """A call of an attention op. Its second output is the log-sum-exp, which is empty unless it is asked for."""

    q: Tensor
    return_lse: bool

    returns = "(Tensor, Tensor)"

    def request(self, out: Tensor, lse: Tensor | None) -> AttentionRequest:
        raise NotImplementedError

    def compute(self, request: AttentionRequest) -> tuple[Tensor, Tensor]:
        return compute(request)

    def outputs(self, width: int) -> list[Output]:
        rows = self.q.shape[:3]
        return [Output((*rows, width), self.q.dtype), Output(rows if self.return_lse else (0,), torch.float32)]

    def launch(self, kernel: Launch, plan: Plan, out: Tensor, lse: Tensor | None = None) -> None:
        kernel(plan, self.request(out, lse if self.return_lse else None))

    def reference(self, out: Tensor, lse: Tensor | None = None) -> None:
        result, log_sum = self.compute(self.request(out, None))
        out.copy_(result)
        if self.return_lse and lse is not None:
            lse.copy_(log_sum)
