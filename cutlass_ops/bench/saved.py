"""A run's results in a JSON file: writing them, and reading several runs as one."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutlass_ops.bench import report
from cutlass_ops.bench.cases import OURS, Case, Result, Suite

Machine = Mapping[str, str | None]

_MUST_AGREE = ("GPU", "kernels")
_DERIVED = ("name", "parameters", "ratio", "share_of_floor")


@dataclass
class Run:
    machine: Machine
    results: dict[Case, Result] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)  # saved cases that no suite has


def write(path: Path, machine: Machine, suites: Sequence[Suite], results: report.Results) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps({"machine": machine, "suites": report.as_json(suites, results)}, indent=1))
    partial.replace(path)


def read(paths: Sequence[Path], suites: Sequence[Suite]) -> Run:
    """A case that several files have comes from the last. Raises ValueError, naming the file."""
    cases = {(suite.name, case.name): case for suite in suites for case in suite.table}
    merged = Run({})
    for index, path in enumerate(paths):
        try:
            run = _run(json.loads(path.read_bytes()), cases)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not what `bench --json` writes: {reason}") from None
        for key in _MUST_AGREE:
            if index and (new := run.machine.get(key)) != (old := merged.machine.get(key)):
                raise ValueError(f"{path} has {key} {new}, but {paths[0]} has {old}; such runs cannot be merged")
        merged = Run({**merged.machine, **run.machine}, merged.results | run.results, merged.unknown + run.unknown)
    return merged


def _run(saved: Any, cases: Mapping[tuple[str, str], Case]) -> Run:
    run = Run(dict(saved["machine"].items()))
    for suite, content in saved["suites"].items():
        for row in content["cases"]:
            if (case := cases.get((suite, row["name"]))) is None:
                run.unknown.append(f"{suite} {row['name']}")
            else:
                run.results[case] = _result(case, row)
    return run


def _result(case: Case, row: dict[str, Any]) -> Result:
    rest = {key: value for key, value in row.items() if key not in _DERIVED}
    times, failure = rest.pop("microseconds"), rest.pop("failure")
    if not all(isinstance(us, int | float) and 0 < us < math.inf for us in times.values()):
        raise ValueError(f"a time of {case.name} is no positive number")
    if not failure and OURS not in times:
        raise ValueError(f"{case.name} has neither a time of ours nor a failure")
    figures = {name: {who: float(x) for who, x in values.items()} for name, values in rest.pop("figures", {}).items()}
    rivals, optional, note = list(rest.pop("rivals")), list(rest.pop("optional_rivals", ())), str(rest.pop("note", ""))
    return Result(case, times, rivals, note, rest, str(failure) if failure else None, figures, optional)
