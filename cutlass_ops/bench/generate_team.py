"""The recipes that compete on one `generate()` call, what was measured on them, and the result that follows from it."""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from cutlass_ops.bench import breakdown
from cutlass_ops.bench.cases import OURS, Case, Result
from cutlass_ops.bench.contest import worst_row_error
from cutlass_ops.bench.generator import Recipe
from cutlass_ops.bench.team import COLD, PEAK, why_wrong
from cutlass_ops.bench.variant import Variant
from cutlass_ops.bench.workload import FLOAT32, STOCK, Setup

STOCK_COMPILED = "stock_compiled"
FIRST_TOKEN, LATER_TOKEN = "first_token_ms", "later_token_us"
_RIVALS = (STOCK, STOCK_COMPILED)
_KERNELS_SHOWN = 30


@dataclass(frozen=True)
class GenerationCase(Case, abc.ABC):
    new_tokens: ClassVar[int]
    recipes: ClassVar[Mapping[str, Recipe]]

    @property
    @abc.abstractmethod
    def setup(self) -> Setup: ...


class GenerationTeam:
    """Each dict is by variant, and holds what has been measured so far."""

    def __init__(self, case: GenerationCase, caches: Path, compile_threads: int) -> None:
        self.case = case
        self.variants = {name: Variant(name, caches / name, compile_threads) for name in (*case.recipes, FLOAT32)}
        self.logits: dict[str, Tensor] = {}
        self.calls: dict[str, list[dict[str, float]]] = {}
        self.profiles: dict[str, dict[str, dict[str, Any]]] = {}

    def close(self) -> None:
        for variant in self.variants.values():
            variant.close()

    def result(self) -> Result:
        best = {name: min(calls, key=lambda call: call["whole"]) for name, calls in self.calls.items()}
        errors = {}
        if FLOAT32 in self.logits:
            errors = {name: worst_row_error(self.logits[name], self.logits[FLOAT32]) for name in best}
        stocks = min((errors[name] for name in _RIVALS if name in errors), default=None)
        wrong = {name: why for name in errors if stocks is not None and (why := why_wrong(errors[name], stocks))}
        failures = {name: variant.failures for name, variant in self.variants.items() if variant.failures}
        cold = {name: variant.first_step for name, variant in self.variants.items() if variant.first_step}

        result = Result(self.case, failure=self._failure(stocks) or wrong.get(OURS))
        result.microseconds = {name: 1e6 * call["whole"] for name, call in best.items() if name not in wrong}
        # Without one of the two, the other may be the slower.
        if all(name in best for name in (OURS, *_RIVALS)):
            result.rivals = [min(_RIVALS, key=lambda name: best[name]["whole"])]
        for name, call in best.items():
            for figure, value in self._figures(call).items():
                result.figures.setdefault(figure, {})[name] = value
        result.figures[COLD] = {name: step["seconds"] for name, step in cold.items()}
        result.details = {
            "calls": self.calls,
            "error_from_float32": errors,
            "first_step": cold,
            "left_out": failures,
            "profile": {name: self._profile(name, best[name]) for name in self.profiles},
        }
        notes = [f"against {name}" for name in result.rivals] or ["a rival is missing"]
        if OURS in errors and stocks is not None:
            notes.append(f"error {errors[OURS]:.3f} (stock {stocks:.3f})")
        notes += [f"{name} is wrong" for name in wrong]
        notes += [f"{name} skipped a CUDA graph" for name, step in cold.items() if step["cuda_graphs_skipped"]]
        result.note = "; ".join(notes + [f"{name} failed in {', '.join(doing)}" for name, doing in failures.items()])
        return result

    def _failure(self, stocks_error: float | None) -> str | None:
        for name, measured in ((OURS, self.calls), (FLOAT32, self.logits)):
            if name not in measured:
                reasons = (f"{name} failed in {doing}: {why}" for doing, why in self.variants[name].failures.items())
                return next(reasons, f"{name} was not measured")
        return "no rival was measured, so ours cannot be judged" if stocks_error is None else None

    def _figures(self, call: dict[str, float]) -> dict[str, float]:
        batch, tokens = self.case.setup.batch, self.case.new_tokens
        step = (call["whole"] - call["first_token"]) / (tokens - 1)
        figures = {
            "tokens_a_second": batch * tokens / call["whole"],
            "decoding_alone": batch / step,
            FIRST_TOKEN: 1e3 * call["first_token"],
            LATER_TOKEN: 1e6 * step,
        }
        return figures | ({PEAK: call["peak_bytes"] / 2**20} if "peak_bytes" in call else {})

    def _profile(self, name: str, call: dict[str, float]) -> dict[str, Any]:
        """In microseconds, for the prefill and for one decode step."""
        seconds = {"prefill": call["first_token"], "decode": call["median_step"]}
        return {
            phase: {
                "by_kind": breakdown.by_kind(seen["launches"], seen["steps"], 1e6 * seconds[phase], math.inf),
                "kernels": breakdown.by_kernel(seen["launches"], seen["steps"])[:_KERNELS_SHOWN],
                "host": seen["host"],
            }
            for phase, seen in self.profiles[name].items()
        }
