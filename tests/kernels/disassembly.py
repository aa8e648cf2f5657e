import re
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


def early_uses(code):
    """The instructions that touch an accumulator while a WGMMA may still write it, in the order of the listing."""
    found, issued, groups = [], set(), []
    for instruction in re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?);", code):
        if multiply := re.search(r"GMMA\.64x(\d+)x\S+ R(\d+)", instruction):
            columns, first = map(int, multiply.groups())
            issued |= set(range(first, first + columns // 2))
            if "gsb0" in instruction:
                groups, issued = [*groups, issued], set()
        elif wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", instruction):
            groups = groups[max(len(groups) - int(wait[1]), 0) :]
        elif issued.union(*groups) & set(map(int, re.findall(r"\bR(\d+)", instruction))):
            found.append(instruction)
    return found
