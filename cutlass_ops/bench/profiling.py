"""Where a step's time goes, from the kernels that a profile saw."""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

PROFILED_STEPS = 4
MATMULS, ATTENTION, KV_COPIES, SMALL, GAPS = KINDS = ("matmuls", "attention", "KV_copies", "small_kernels", "gaps")

# The first that matches decides. Inductor names a kernel after its neighbours too, so its names say little.
_PATTERNS = (
    (re.compile("^triton_(poi|per|red|for|spl)_"), SMALL),
    (re.compile("cutlass_ops_(sm[0-9]+_|triton_|portable_)?(decode|attention|mask_plan|combine)"), ATTENTION),
    (re.compile("cutlass_ops_(sm[0-9]+_|triton_|portable_)?(gemm|[a-z]*_?mm|list_table)"), MATMULS),
    (re.compile("cutlass_ops_"), SMALL),
    (re.compile("sdpa|fmha|flash|attention|cudnn", re.IGNORECASE), ATTENTION),
    (re.compile("gemm|gemv|nvjet|cublas|splitk|^triton_tem_", re.IGNORECASE), MATMULS),
)


class Launch(NamedTuple):
    start: float  # microseconds
    duration: float
    kernel: str


def new_profiler() -> torch.profiler.profile:
    return torch.profiler.profile(activities=list(torch.profiler.supported_activities()))


def gpu_launches(profiler: torch.profiler.profile) -> list[Launch]:
    return sorted(
        Launch(event.time_range.start, event.time_range.elapsed_us(), event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    )


def kind_of(launch: Launch, shortest_kv_copy: float = math.inf) -> str:
    """Classifies a launch by its name. Only its duration tells a copy of the cache from other pointwise kernels."""
    if launch.kernel.startswith("triton_poi_") and launch.duration >= shortest_kv_copy:
        return KV_COPIES
    return next((kind for pattern, kind in _PATTERNS if pattern.search(launch.kernel)), SMALL)


def by_kind(launches: Sequence[Launch], steps: int, step_us: float, shortest_kv_copy: float) -> dict[str, float]:
    """Returns microseconds a step. `step_us` was timed without the profiler, and the gaps are what is left of it."""
    totals = dict.fromkeys(KINDS, 0.0)
    for launch, microseconds in zip(launches, _own_times(launches), strict=True):
        totals[kind_of(launch, shortest_kv_copy)] += microseconds / steps
    totals[GAPS] = max(step_us - sum(totals.values()), 0)
    return totals


def by_kernel(launches: Sequence[Launch], steps: int) -> list[dict[str, Any]]:
    """Returns each kernel's launches and microseconds a step, the largest first."""
    times = collections.defaultdict(list)
    for launch, microseconds in zip(launches, _own_times(launches), strict=True):
        times[launch.kernel].append(microseconds)
    by_total = sorted(times.items(), key=lambda item: -sum(item[1]))
    return [{"kernel": name, "launches": len(us) / steps, "microseconds": sum(us) / steps} for name, us in by_total]


def last_step(launches: Sequence[Launch], steps: int, shortest_kv_copy: float) -> list[dict[str, Any]]:
    """Returns one step's launches in order, with times from the start of its first."""
    step = launches[-math.ceil(len(launches) / steps) :]
    return [
        launch._asdict() | {"start": launch.start - step[0].start, "kind": kind_of(launch, shortest_kv_copy)}
        for launch in step
    ]


def _own_times(launches: Sequence[Launch]) -> list[float]:
    """Returns each launch's duration, less its overlap with earlier launches, for which it only waits."""
    times, busy_until = [], -math.inf
    for start, duration, _ in launches:
        times.append(max(start + duration - max(start, busy_until), 0))
        busy_until = max(busy_until, start + duration)
    return times
