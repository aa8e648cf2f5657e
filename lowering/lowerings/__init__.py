"""Inductor lowerings, one op a file: the wrapper calls the op's `run_into` on a buffer that Inductor plans."""

from cutlass_ops.lowering.lowerings import decode_attention, scaled_mm
from cutlass_ops.lowering.lowerings.extern import Lowering

LOWERINGS: dict[object, Lowering] = {
    lowering.op: lowering for lowering in (scaled_mm.LOWERING, decode_attention.LOWERING)
}

for _lowering in LOWERINGS.values():
    _lowering.register()
