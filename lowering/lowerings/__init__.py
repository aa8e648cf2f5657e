"""Inductor lowerings, one op a file: the wrapper calls the op's `run_into` on a buffer that Inductor plans."""

from cutlass_ops.discovery import modules_with
from cutlass_ops.lowering.lowerings.extern import Lowering

LOWERINGS: dict[object, Lowering] = {
    module.LOWERING.op: module.LOWERING for module in modules_with("LOWERING", __name__)
}

for _lowering in LOWERINGS.values():
    _lowering.register()
