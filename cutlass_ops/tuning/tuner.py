"""Decides between a call's configs, and between our op and stock, and keeps the decisions."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import torch

from cutlass_ops.kernels.runtime import dispatch, tuned
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.tuned import Steering
from cutlass_ops.kernels.runtime.tuning_file import CONFIGS, OURS, ROUTES, STOCK, Entry, key
from cutlass_ops.tuning import compiling, trials
from cutlass_ops.tuning.calls import Call
from cutlass_ops.tuning.problems import Problem

log = logging.getLogger("cutlass_ops")

MARGIN = 1.03  # A win is clear if it is this large in each of two timings.
_LEAST = "stock's matmuls"


@dataclass
class Tuner:
    """Tunes each call and problem once. One that cannot be tuned is logged, and stays as it was."""

    again: bool = False  # also time what has a result
    tell: Callable[[str], None] = field(default=log.info)
    timed: int = 0
    known: int = 0
    failures: int = 0
    _seen: set[object] = field(default_factory=set)

    def tune_call(self, call: Call) -> None:
        if not (call.is_empty or call.named.get("num_splits")):
            self._attempt(call, call.device, lambda: self._choose_config(call))

    def tune_problem(self, problem: Problem, device: torch.device, card: Target) -> None:
        call = problem.call(device)
        if not call.is_empty:
            self.tune_call(call)
            self._attempt(problem, device, lambda: self._choose_route(problem, call, card))

    def _attempt(self, subject: Call | Problem, device: torch.device, work: Callable[[], None]) -> None:
        if reason := trials.why_no_timing(device):
            log.debug("%s is not tuned: %s", subject, reason)
        elif self._is_new((subject, device)):
            try:
                with trials.isolated(device):
                    work()
            except Exception as error:  # The user's compile goes on, as it would have without tuning.
                self._fail("%s is not tuned: %s: %s", subject, type(error).__name__, str(error))

    def _choose_config(self, call: Call) -> None:
        exact = call.operands(exact=True)[0]
        offer = trials.offer_for(call, exact)
        if offer is None or not self._is_new((offer.card, key(offer.subject))):
            return
        old = tuned.find(offer.card, CONFIGS, offer.subject)
        is_stale = old is not None and old["choice"] is not None and old["choice"] not in offer.specs
        if old and not (is_stale or self.again):
            self.known += 1
            return
        compiling.in_parallel(offer.specs.values())
        default, ways = offer.default, {offer.default: Steering.DEFAULT, **offer.others}
        candidates = {name: trials.candidate(call.op, way) for name, way in ways.items()}
        faults = trials.faults(call.op, exact, candidates)
        for name, fault in faults.items():
            self._fail("%s: %s is left out: %s", call, name, fault)
        if default in faults:
            return
        del exact
        sets = trials.rotation(call)
        times = trials.microseconds({name: run for name, run in candidates.items() if name not in faults}, sets)
        best = min(times, key=times.__getitem__)
        if _beats(times, best, default):  # The best of many is often a lucky one.
            times |= trials.microseconds({name: candidates[name] for name in (default, best)}, sets)
        choice = best if _beats(times, best, default) else None
        details = {"call": str(call), "kernels": _family(call.op, offer.card), "default": default}
        self._keep(offer.card, CONFIGS, offer.subject, choice, times, details)
        outcome = f"{best} at {times[best]:.1f} µs, in place of {default}" if choice else f"{default} stays"
        self.tell(f"{call}: {outcome} at {times[default]:.1f} µs ({len(times)} timed)")

    def _choose_route(self, problem: Problem, call: Call, card: Target) -> None:
        if route_for(problem, card) and not self.again:
            self.known += 1
            return
        _, whole, least = problem.posed()
        candidates: dict[str, trials.Candidate] = {OURS: trials.candidate(call.op, trials.Way.USUAL)}
        reason = problem.why_no_stock(card)
        if whole and not reason:
            candidates[STOCK] = whole
            faults = trials.faults(call.op, call.operands(exact=True)[0], candidates)
            if OURS in faults:
                self._fail("%s is not timed against stock: %s", problem, faults[OURS])
                return
            reason = faults.get(STOCK)
        if reason:
            self._keep(card, ROUTES, _subject(problem, card), None, {}, {"note": reason})
            self.tell(f"{problem}: stock is not timed: {reason}")
            return
        if least and least is not whole:
            candidates[_LEAST] = least
        sets = trials.rotation(call)
        timings = [trials.microseconds(candidates, sets) for _ in range(2)]
        choice = None
        if all(_beats(times, STOCK, OURS) for times in timings):
            choice = STOCK
        elif least and all(_beats(times, OURS, STOCK if least is whole else _LEAST) for times in timings):
            choice = OURS
        times = timings[-1]
        self._keep(card, ROUTES, _subject(problem, card), choice, times, {})
        outcome = f"compiled graphs take {choice}" if choice else "routing is unchanged"
        self.tell(f"{problem}: ours {times[OURS]:.1f} µs, stock {times[STOCK]:.1f} µs; {outcome}")

    def _keep(
        self,
        card: Target,
        section: str,
        subject: dict[str, Any],
        choice: str | None,
        times: Mapping[str, float],
        details: Mapping[str, Any],
    ) -> None:
        rounded = {name: round(time, 2) for name, time in times.items()}
        entry = {"for": subject, "choice": choice, **details, "microseconds": rounded}
        entry |= {"date": datetime.now(UTC).date().isoformat(), "torch": str(torch.__version__)}
        if tuned.keep(card, section, entry):
            self.timed += 1
        else:
            self.failures += 1

    def _is_new(self, thing: object) -> bool:
        is_new = thing not in self._seen
        self._seen.add(thing)
        return is_new

    def _fail(self, message: str, *arguments: object) -> None:
        self.failures += 1
        log.warning(message, *arguments)


def route_for(problem: Problem, card: Target) -> Entry | None:
    return tuned.find(card, ROUTES, _subject(problem, card))


def _subject(problem: Problem, card: Target) -> dict[str, Any]:
    return tuned.plain({"op": problem.op, "kernels": _family(problem.op, card), **dict(problem.sizes)})


def _family(op: str, card: Target) -> str | None:
    kernels = dispatch.choose(op, card).kernels
    return kernels.family if kernels else None


def _beats(times: Mapping[str, float], one: str, other: str) -> bool:
    return times[one] * MARGIN < times[other]
