"""`plan_mask` in Inductor's IR."""

from functools import partial

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel
from cutlass_ops.ops import plan_mask

LOWERING = Lowering(plan_mask.OPERATOR, partial(call_kernel, plan_mask.OPERATOR), lambda given: {})
