"""The table from an op and an architecture to the module of its kernel.

A kernel module loads no CuTe compiler on import, and has these functions:

- `launch(out, ...)` runs the kernel on torch tensors;
- `describe(target, **problem)` names the config that it would choose;
- `loses_to_stock(target, **problem)` gives the reason where PyTorch's own kernel is faster, else None;
- for CuTe, `specs(arch)` lists every config for the common dtypes, unless the folder's `catalog` does.
"""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.target import capability

OPS = (
    "scaled_mm", "mm", "dual_mm", "merged_mm", "mixed_mm", "grouped_mm", "grouped_mm_list", "quantize", "rms_norm",
    "decode_attention", "attention",
)  # fmt: skip
OLDEST_ARCH = "sm80"


@dataclass(frozen=True)
class Kernels:
    """A folder with a module for each of its ops."""

    folder: str
    family: str  # as in CUTLASS_OPS_KERNELS
    archs: tuple[str, ...] | None  # None for all from OLDEST_ARCH on
    ops: tuple[str, ...] = OPS
    needs_verifying: bool = False
    lacks_forms: bool = False  # A launcher may raise UnsupportedError.

    def serves(self, arch: str) -> bool:
        return capability(arch) >= capability(OLDEST_ARCH) if self.archs is None else arch in self.archs

    def has(self, op: str) -> bool:
        return op in self.ops and (Path(__file__).parent.parent / self.folder / f"{op}.py").exists()

    def module(self, op: str) -> ModuleType:
        return importlib.import_module(f"cutlass_ops.kernels.{self.folder}.{op}")

    def specs(self, op: str, arch: str) -> list[KernelSpec]:
        """Of a CuTe family: every config for the common dtypes."""
        if hasattr(module := self.module(op), "specs"):
            return module.specs(arch)
        return importlib.import_module(f"cutlass_ops.kernels.{self.folder}.catalog").specs(op)


HOPPER = Kernels("sm90", "cute", ("sm90",))
BLACKWELL = Kernels(
    "sm100",
    "cute",
    ("sm100", "sm101", "sm103", "sm110"),
    ("scaled_mm", "mm", "grouped_mm", "grouped_mm_list", "decode_attention"),
    needs_verifying=True,
    lacks_forms=True,
)
PORTABLE = Kernels("portable", "triton", None)
TABLE = (HOPPER, BLACKWELL, PORTABLE)  # the best first


def kernels_for(op: str, arch: str) -> list[Kernels]:
    return [kernels for kernels in TABLE if kernels.serves(arch) and kernels.has(op)]


def cute_kernels(arch: str) -> Kernels | None:
    return next((kernels for kernels in TABLE if kernels.family == "cute" and kernels.serves(arch)), None)
