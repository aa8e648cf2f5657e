"""The benchmark behind `cutlass-ops bench`. docs/benchmark.md gives the method, and how to add a suite."""

from cutlass_ops.tuning.timing import copies_needed, rotated, time_interleaved

__all__ = ["copies_needed", "rotated", "time_interleaved"]
