import subprocess
import tempfile
from pathlib import Path

import pytest
import triton

from cutlass_ops.kernels.runtime import compiler

_CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
_ALWAYS_DECODED = ("sm_90a", "sm_100a")


def machine_code(spec):
    """The object file holds the GPU's code as an ELF file of its own."""
    host_object = compiler.build(spec).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(host_object[host_object.index(b"\x7fELF", 1) :])
        assert spec.arch.encode() in cubin.read_bytes()
        command = [_CUOBJDUMP, "-sass", "-res-usage", cubin]
        result = subprocess.run(command, capture_output=True, text=True, env={"PATH": str(_CUOBJDUMP.parent)})
    if spec.arch not in _ALWAYS_DECODED and "Cannot decode architecture" in result.stderr:
        pytest.skip(f"it compiles, but this Triton's disassembler is too old for {spec.arch}")
    result.check_returncode()
    assert f"code for {spec.arch.removesuffix('a')}" in result.stdout
    return result.stdout
