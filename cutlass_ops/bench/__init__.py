"""The benchmark behind `cutlass-ops bench`: `session` runs the `suites`. docs/benchmark.md gives the method."""

from cutlass_ops.bench.suites import generate
from cutlass_ops.tuning.timing import copies_needed, rotated, time_interleaved

__all__ = ["copies_needed", "generate", "rotated", "time_interleaved"]
