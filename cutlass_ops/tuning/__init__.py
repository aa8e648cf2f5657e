"""Times configs and stock on the user's shapes, and keeps the winners. docs/tuning.md is the manual."""

from cutlass_ops.kernels.runtime import tuned

OPS = ("scaled_mm", "mm", "dual_mm", "merged_mm", "mixed_mm", "grouped_mm", "decode_attention")


def reload() -> None:
    """Reads the results again, as another process may have added to them. Captured CUDA graphs keep their kernels."""
    tuned.forget()
