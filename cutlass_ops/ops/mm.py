"""`mm`: a bf16 or fp16 matmul with its bias, activation and residual in the epilogue."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.residual import Residual
from cutlass_ops.kernels.gemm.request import Request
from cutlass_ops.ops import gradients, limits
from cutlass_ops.ops.checks import HALF, check_activation, check_bias, check_residual, check_tensor
from cutlass_ops.ops.matmul import MatmulCall, activation_term, bias_term, scaled
from cutlass_ops.ops.operator import Operator, Output
from cutlass_ops.ops.schema import ActivationName


def mm(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """Returns `activation(a @ b + bias) + residual`, rounded once to the dtype of `a`. Every tensor has a gradient.

    Args:
        a: `[M, K]`, bf16 or fp16; row-major or column-major.
        b: `[K, N]`, of the same dtype; likewise.
        bias: `[N]` or `[1, N]`; bf16, fp16 or fp32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        residual: `[M, N]` with any strides; bf16, fp16 or fp32.
    """
    return OPERATOR(a, b, bias, activation, residual)


@dataclass
class Mm(MatmulCall):
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    activation: ActivationName = None
    residual: Tensor | None = None

    name = "mm"

    def check(self) -> list[Output]:
        a, b = self.a, self.b
        check_tensor("a", a, HALF, a.device)
        check_tensor("b", b, (a.dtype,), a.device)
        m, n = limits.checked_sizes(a, b)
        check_bias("bias", self.bias, n, a.device)
        check_activation(self.activation)
        check_residual(self.residual, m, n, a.device)
        return [Output((m, n), a.dtype)]

    def requests(self, out: Tensor) -> Iterator[Request]:
        residual = None if self.residual is None else Residual(self.residual)
        yield scaled(
            out, self.a, [self.b], None, (), (bias_term(self.bias), activation_term(self.activation), residual)
        )

    def with_gradient(self, run: Callable[[], Tensor]) -> Tensor:
        return gradients.with_gradient(run, self.a, [self.b], [self.bias], self.activation, self.residual)


OPERATOR = Operator(Mm)
OP = OPERATOR.overload
