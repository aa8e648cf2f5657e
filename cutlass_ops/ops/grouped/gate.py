"""The arguments of `grouped_mm` that shape its gate."""

from typing import Any

import torch

from cutlass_ops.kernels.gemm.epilogue.gate import PLAIN_GATE, Gate

_FP32 = torch.finfo(torch.float32)


def gate_arguments(gate: Gate) -> dict[str, Any]:
    """Returns the gate's options that are not at their defaults, by their names in the op."""
    numbers = {"gate_limit": gate.limit, "gate_alpha": gate.alpha, "up_offset": gate.offset}
    given = {name: number for name, number in numbers.items() if number is not None}
    return {"interleaved": True, **given} if gate.interleaved else given


def why_invalid(gate: Gate, gated: bool, activation: str | None, blockwise: bool = False) -> str | None:
    if gate == PLAIN_GATE:
        return None
    for name, given in gate_arguments(gate).items():
        if not gated:
            return f"{name} is {given}, but gated is False; it must be left out unless gated is True"
        if not abs(given) <= _FP32.max:
            return f"{name} is {given}; it must be None or finite in float32"
    if gate.limit is not None and gate.limit <= 0:
        return f"gate_limit is {gate.limit}; it must be None or positive"
    if gate.alpha is not None and activation != "silu":
        return f"gate_alpha is {gate.alpha}, but activation is {activation!r}; it must be None except with 'silu'"
    if gate.interleaved and blockwise:
        return "interleaved is True, but the scales are blockwise; it must be False with those"
    return None
