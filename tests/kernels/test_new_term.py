"""A term that no kernel knows of runs on every backend, with each kind of operand, and composes with the others."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.out_scale import OutScale
from cutlass_ops.kernels.gemm.epilogue.residual import Residual
from cutlass_ops.kernels.gemm.epilogue.row_weight import RowWeight
from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term, reads
from cutlass_ops.kernels.gemm.request import Request, Weight
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops.matmul import MatmulCall
from tests.helpers import BF16
from tests.kernels.disassembly import machine_code
from tests.kernels.dry_run import launches_on
from tests.portable.interpreter import interpreted


@dataclass(frozen=True)
class Modulate(Term):
    gain: Any = reads(Staging.COLUMN)  # noqa: RUF009
    shift: Any = reads(Staging.TILE)  # noqa: RUF009

    def apply(self, f, x, gain, shift):
        return x * (1.0 + gain) + f.relu(shift)


@dataclass
class Modulated(MatmulCall):
    a: Tensor
    b: Tensor
    gain: Tensor
    shift: Tensor
    residual: Tensor
    rows: Tensor
    divisor: Tensor

    def requests(self, out):
        terms = Modulate((self.gain,), self.shift), Gate(), Residual(self.residual), RowWeight(self.rows)
        yield Request(out, self.a, (Weight(self.b),), (*terms, OutScale(self.divisor)))


def run(device, m):
    """Returns the call's result, and the exact one. Small integers keep every step exact."""
    torch.manual_seed(0)
    shapes = (m, 32), (80, 32), (80,), (m, 40), (m, 40), (m, 1)
    a, b, gain, shift, residual, rows = (torch.randint(-2, 3, shape).to(device, BF16) for shape in shapes)
    tensors = [a, b.T, gain, shift, residual, rows, torch.tensor(4.0, device=device)]
    out = torch.full((m, 40), torch.nan, device=device)
    if kernel := dispatch.kernel_for("mm", out.device):
        plan = dispatch.new_plan(out.device)
        *stand_ins, result = map(plan.stand_in, [*tensors, out])
        Modulated(*stand_ins).launch(kernel, plan, result)
        plan.run([*tensors, out], [x.data_ptr() for x in (*tensors, out)])
    else:
        Modulated(*tensors).reference(out)
    gate, up = ((a.float() @ b.float().T) * (1 + gain)).chunk(2, 1)
    return out, ((gate + shift.relu()) * (up + shift.relu()) + residual) * rows / 4


@pytest.mark.parametrize("m", [5, 200])
def test_it_gives_the_exact_result(device, m):
    assert torch.equal(*run(device, m))


def test_it_does_so_in_triton():
    assert torch.equal(*interpreted(run, "cpu", 5))


def test_it_compiles_for_hopper():
    with launches_on() as launches:
        run("cpu", 5)

    assert "HGMMA" in machine_code(launches[0].spec)
