"""The table from an op and an architecture to the module of its kernel.

A family's folder has one module for all matmuls, one for the row ops, and one for each attention op. Such a module
loads no CuTe compiler on import, and has these functions:

- `launch(plan, request)` adds the kernel's launches to a plan, and may take a `config` in place of its own choice;
- `describe(target, ...)` names the config that it would choose;
- `loses_to_stock(target, ...)` gives the reason where PyTorch's own kernel is faster, else None.

A CuTe family's `catalog.specs(op, arch)` lists every config for the common dtypes.
"""

import importlib
from dataclasses import dataclass
from types import ModuleType

from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.target import capability

MATMULS = ("scaled_mm", "mm", "dual_mm", "merged_mm", "mixed_mm", "grouped_mm", "grouped_mm_list")
OPS = (*MATMULS, "quantize", "rms_norm", "decode_attention", "attention")
# What the pass makes of a decode layer on Hopper. On other cards it leaves those graphs as they are.
FUSED_OPS = ("fused_mm", "fused_decode_attention", "plan_mask", "route_tokens", "fused_grouped_mm")
TRITON_ONLY = ("gated_delta_step",)  # Its kernel for Hopper is in Triton, whichever family is asked for.
OLDEST_ARCH = "sm80"
_FORMS_OF = dict.fromkeys(("fused_mixed_mm", "grouped_mixed_mm"), "mixed_mm")  # They run wherever that op does.
_MODULES = dict.fromkeys(MATMULS, "gemm.launch") | dict.fromkeys(("quantize", "rms_norm"), "rows.launch")
_MODULES |= dict.fromkeys(("fused_mm", "fused_grouped_mm"), "gemm.launch")
_MODULES |= {"fused_decode_attention": "decode_attention", "route_tokens": "router.launch"}


@dataclass(frozen=True)
class Kernels:
    """A family of kernels, and the cards and ops that it serves."""

    folder: str
    family: str  # as in CUTLASS_OPS_KERNELS
    archs: tuple[str, ...] | None  # None for all from OLDEST_ARCH on
    ops: tuple[str, ...] = OPS
    needs_verifying: bool = False
    lacks_forms: tuple[str, ...] = ()  # The launchers of these ops may raise UnsupportedError.

    def serves(self, arch: str) -> bool:
        return capability(arch) >= capability(OLDEST_ARCH) if self.archs is None else arch in self.archs

    def has(self, op: str) -> bool:
        return base_op(op) in self.ops

    def module(self, op: str) -> ModuleType:
        return self._import(_MODULES.get(base_op(op), op))

    def specs(self, op: str, arch: str) -> list[KernelSpec]:
        """Returns every config of a CuTe family for the common dtypes."""
        return list(dict.fromkeys(self._import("catalog").specs(op, arch)))

    def _import(self, name: str) -> ModuleType:
        return importlib.import_module(f"cutlass_ops.kernels.{self.folder}.{name}")


HOPPER = Kernels(
    "sm90", "cute", ("sm90",), (*OPS, *FUSED_OPS, "latent_attention"), lacks_forms=("decode_attention", "attention")
)
BLACKWELL = Kernels(
    "sm100",
    "cute",
    ("sm100", "sm101", "sm103", "sm110"),
    ("scaled_mm", "mm", "grouped_mm", "grouped_mm_list", "decode_attention"),
    needs_verifying=True,
    lacks_forms=OPS,
)
PORTABLE = Kernels("portable", "triton", None, (*OPS, *TRITON_ONLY, "latent_attention"))
TABLE = (HOPPER, BLACKWELL, PORTABLE)  # the best first


def base_op(op: str) -> str:
    """Returns the op whose kernels this one is a form of, or else itself."""
    return _FORMS_OF.get(op, op)


def kernels_for(op: str, arch: str) -> list[Kernels]:
    return [kernels for kernels in TABLE if kernels.serves(arch) and kernels.has(op)]


def cute_kernels(arch: str) -> Kernels | None:
    return next((kernels for kernels in TABLE if kernels.family == "cute" and kernels.serves(arch)), None)
