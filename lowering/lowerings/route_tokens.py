"""`route_tokens` in Inductor's IR."""

from functools import partial

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel
from cutlass_ops.ops import route_tokens

LOWERING = Lowering(route_tokens.OPERATOR, partial(call_kernel, route_tokens.OPERATOR), lambda given: {})
