"""Inductor lowerings, one op a file: the wrapper calls the op's `run_into` on a buffer that Inductor plans."""

from cutlass_ops.lowering.lowerings.extern import Lowering
from cutlass_ops.utils.imports import modules_with

LOWERINGS: dict[object, Lowering] = {
    module.LOWERING.op: module.LOWERING for module in modules_with("LOWERING", __name__)
}

for _lowering in LOWERINGS.values():
    _lowering.register()
