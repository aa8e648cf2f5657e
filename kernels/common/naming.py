"""What a profiler calls a CuTe kernel."""

from typing import Any


def name_kernel(kernel: Any, name: str) -> None:
    """By default the DSL adds about 200 characters that describe the arguments."""
    kernel.set_name_prefix(f"cutlass_ops_{name}", remove_cutlass_symbol=True, keep_mangled_name=False)
