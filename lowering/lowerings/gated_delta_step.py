"""`gated_delta_step` in Inductor's IR. Its kernel takes any strides."""

from functools import partial
from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import gated_delta_step


def _problem(given: dict[str, Any]) -> dict[str, object]:
    key_size, value_size = hints(given["state"].shape[-2:])
    return {"key_size": key_size, "value_size": value_size}


LOWERING = Lowering(gated_delta_step.OPERATOR, partial(call_kernel, gated_delta_step.OPERATOR), _problem)
