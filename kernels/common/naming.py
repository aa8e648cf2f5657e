"""Names CuTe kernels for profilers."""

from typing import Any


def name_kernel(kernel: Any, name: str) -> None:
    """Names a kernel, without the 200 or so characters about its arguments that the DSL adds by default."""
    kernel.set_name_prefix(f"cutlass_ops_{name}", remove_cutlass_symbol=True, keep_mangled_name=False)
