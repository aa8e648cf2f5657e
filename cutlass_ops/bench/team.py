"""The variants that compete on one model, what was measured on them, and the results that follow from it."""

import abc
import collections
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from cutlass_ops.bench import breakdown
from cutlass_ops.bench.cases import OURS, Case, Result, Target
from cutlass_ops.bench.contest import worst_row_error
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE
from cutlass_ops.bench.variant import Variant
from cutlass_ops.bench.workload import FLOAT32, PROFILED_STEPS, STOCK, STOCK_GQA, Setup, Workload

PEAK, COLD, WARM, COMPILED_AGAIN = "peak_MiB", "cold_s", "warm_s", "recompiled"
# Rounding differences grow through the layers, so ours and stock are each judged by their distance from float32.
_ERROR_OVER_STOCKS = 1.5


@dataclass(frozen=True)
class ModelCase(Case, abc.ABC):
    workload: ClassVar[type[Workload]]

    @property
    @abc.abstractmethod
    def setup(self) -> Setup: ...

    @property
    def length(self) -> int:
        return self.setup.capacity

    @property
    def variants(self) -> Sequence[str]:
        return OURS, STOCK

    @property
    def checks_warm_start(self) -> bool:
        return False

    @property
    def needs_our_kernels(self) -> bool:
        """False where leaving everything to stock is a fair way to meet the goal."""
        return False

    @property
    def shortest_kv_copy(self) -> float:
        """In microseconds. A pointwise kernel that takes as long counts as one."""
        return math.inf


COST_TARGETS = [
    Target("peak memory, the worst case", lambda case: True, 1.0, figure=PEAK),
    Target("cold compile time, the worst case", lambda case: True, figure=COLD),
]


def why_wrong(error: float, stocks: float) -> str | None:
    """Both are distances from float32."""
    if not stocks < 1:
        return f"stock's result is {stocks:.3g} from float32, so ours cannot be judged"
    if not error < _ERROR_OVER_STOCKS * stocks:
        return f"wrong result: {error:.3g} from float32, where stock's is {stocks:.3g}"
    return None


class Team:
    """Serves the cases of one setup, which differ only in their length."""

    def __init__(self, cases: Sequence[ModelCase], caches: Path, compile_threads: int) -> None:
        self.cases, self.first, self._caches = cases, cases[0], caches
        self.variants = {name: Variant(name, caches / name, compile_threads) for name in self.first.variants}
        self.warm = Variant(OURS, caches / OURS, compile_threads) if self.first.checks_warm_start else None
        self.float32_failure: str | None = None
        # By the workload's method and the length, then by variant, with an entry for each time that it answered.
        self._answers: dict[tuple[str, int], dict[str, list[Any]]] = collections.defaultdict(dict)

    def add(self, name: str, compile_threads: int) -> Variant:
        """A variant beyond the case's own."""
        self.variants[name] = Variant(name, self._caches / name, compile_threads)
        return self.variants[name]

    def ask(self, variant: Variant, method: str, length: int) -> None:
        self.keep(variant.name, method, length, variant.ask(method, length))

    def keep(self, variant: str, method: str, length: int, answer: object) -> None:
        if answer is not None:
            self._answers[method, length].setdefault(variant, []).append(answer)

    def close(self) -> None:
        for variant in (*self.variants.values(), self.warm):
            if variant:
                variant.close()

    def result(self, case: ModelCase) -> Result:
        result = Result(case, rivals=[STOCK])
        rounds = self._answers["time_steps", case.length]
        wall, host = (
            {name: statistics.median(each[i] for each in rounds[name]) for name in self.variants if name in rounds}
            for i in (0, 1)
        )
        outputs = self._latest("outputs", case.length)
        errors = {}
        if FLOAT32 in outputs:
            errors = {name: worst_row_error(outputs[name], outputs[FLOAT32]) for name in wall if name in outputs}
        result.details = {"wall_microseconds": wall, "host_microseconds": host, "error_from_float32": errors}
        if OURS in outputs and STOCK in outputs:
            result.details["ours_from_stock"] = worst_row_error(outputs[OURS], outputs[STOCK])
        result.failure = self._failure(case, errors)
        result.microseconds = {name: us for name, us in wall.items() if name != OURS or not result.failure}
        self._add_breakdown(result, case, wall)
        self._add_costs(result)
        self._judge_max_autotune(result, errors)
        if not result.failure:
            result.note = "; ".join(self._notes(result, errors))
        return result

    def _latest(self, method: str, length: int) -> dict[str, Any]:
        answers = self._answers[method, length]
        return {name: answers[name][-1] for name in (*self.variants, FLOAT32) if name in answers}

    def _failure(self, case: ModelCase, errors: dict[str, float]) -> str | None:
        if self.float32_failure:
            return f"the float32 run failed: {self.float32_failure}"
        for name in (OURS, STOCK):
            if name not in errors:
                doing, error = next(iter(self.variants[name].failures.items()))
                return f"{name} failed in {doing}: {error}"
        if reason := why_wrong(errors[OURS], errors[STOCK]):
            return reason
        if case.needs_our_kernels and not self._ran_our_kernels():
            return "no kernel of ours ran"
        return None

    def _judge_max_autotune(self, result: Result, errors: dict[str, float]) -> None:
        if MAX_AUTOTUNE not in result.microseconds:
            return
        is_checked = MAX_AUTOTUNE in errors and STOCK in errors
        if reason := why_wrong(errors[MAX_AUTOTUNE], errors[STOCK]) if is_checked else "its result was not checked":
            del result.microseconds[MAX_AUTOTUNE]
            result.details["left_out"].setdefault(MAX_AUTOTUNE, {"the check": reason})
        else:
            result.optional_rivals = [MAX_AUTOTUNE]

    def _ran_our_kernels(self) -> bool:
        return bool((self.variants[OURS].first_step or {}).get("our_kernels_built"))

    def _add_breakdown(self, result: Result, case: ModelCase, wall: dict[str, float]) -> None:
        kernels, timeline = {}, {}
        for name, launches in self._latest("profile", case.length).items():
            if launches and name in wall:
                kinds = breakdown.by_kind(launches, PROFILED_STEPS, wall[name], case.shortest_kv_copy)
                for kind, microseconds in kinds.items():
                    result.figures.setdefault(kind, {})[name] = microseconds
                kernels[name] = breakdown.by_kernel(launches, PROFILED_STEPS)
                timeline[name] = breakdown.last_step(launches, PROFILED_STEPS, case.shortest_kv_copy)
                result.figures.setdefault("launches", {})[name] = len(timeline[name])
        result.details |= {"kernels": kernels, "timeline": timeline}

    def _add_costs(self, result: Result) -> None:
        if peaks := self._latest("peak_bytes", self.first.length):
            result.figures[PEAK] = {name: nbytes / 2**20 for name, nbytes in peaks.items()}
        processes = self.variants | ({"warm start": self.warm} if self.warm else {})
        steps = {name: variant.first_step for name, variant in processes.items() if variant.first_step}
        result.figures[COLD] = {name: steps[name]["seconds"] for name in self.variants if name in steps}
        if warm := steps.get("warm start"):
            result.figures[WARM] = {OURS: warm["seconds"]}
            # With the caches switched off, Inductor counts neither a hit nor a miss.
            graphs = warm["graphs_compiled"] or int(not warm["graphs_loaded"])
            result.figures[COMPILED_AGAIN] = {OURS: graphs + warm["our_kernels_built"]}
        failures = {name: variant.failures for name, variant in processes.items() if variant.failures}
        result.details |= {"first_step": steps, "left_out": failures}

    def _notes(self, result: Result, errors: dict[str, float]) -> list[str]:
        wall = result.microseconds
        notes = [f"error {errors[OURS]:.3f} (stock {errors[STOCK]:.3f})"]
        if STOCK_GQA in wall and wall[OURS] < wall[STOCK]:
            share = (wall[STOCK] - wall[STOCK_GQA]) / (wall[STOCK] - wall[OURS])
            result.details["share_of_gain_from_removed_copy"] = share
            notes.append(f"the copy is {share:.0%} of the gain")
        if not self._ran_our_kernels():
            notes.append("no kernel of ours ran")
        steps, failures = result.details["first_step"], result.details["left_out"]
        notes += [f"{name} skipped a CUDA graph" for name, step in steps.items() if step["cuda_graphs_skipped"]]
        return notes + [f"{name} failed in {', '.join(doing)}" for name, doing in failures.items()]
