"""A run's results in a JSON file: writing them, and reading several runs as one."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cutlass_ops.bench.cases import FLOOR, OURS, Case, Result, Results, Score, Suite
from cutlass_ops.utils.files import write_atomically

Machine = Mapping[str, str | None]

_MUST_AGREE = ("GPU", "kernels")
_DERIVED = ("name", "parameters", "ratio", "share_of_floor")
_FIELDS = {  # of a Result, by their keys in the file
    **{name: name for name in ("microseconds", "figures", "left_out", "note", "failure")},
    **{"rivals": "baselines", "optional_rivals": "optional_baselines"},
}


class Run(NamedTuple):
    machine: Machine
    results: dict[Case, Result]
    unknown: Sequence[str] = ()  # saved cases that no suite has


def write(path: Path, machine: Machine, suites: Sequence[Suite], results: Results) -> None:
    content = {
        suite.name: {"targets": [*map(_target, suite.scores(results))], "cases": [*map(_row, suite.rows(results))]}
        for suite in suites
    }
    # JSON has no infinity, which is the error of a result with NaN.
    finite = json.loads(json.dumps({"machine": machine, "suites": content}), parse_constant=lambda name: None)
    write_atomically(path, json.dumps(finite, indent=1).encode())


def read(paths: Sequence[Path], suites: Sequence[Suite]) -> Run:
    """Merges runs. A case that several files have comes from the last. Raises ValueError, naming the file."""
    cases = {(suite.name, case.name): case for suite in suites for case in suite.cases}
    machine, results, unknown = dict[str, str | None](), dict[Case, Result](), []
    for path in paths:
        try:
            saved = json.loads(path.read_bytes())
            theirs = dict(saved["machine"].items())
            rows = {(suite, row["name"]): row for suite, content in saved["suites"].items() for row in content["cases"]}
            results |= {cases[key]: _result(cases[key], row) for key, row in rows.items() if key in cases}
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not what `bench --json` writes: {reason}") from None
        for key in _MUST_AGREE:
            if machine and (new := theirs.get(key)) != (old := machine.get(key)):
                raise ValueError(f"{path} has {key} {new}, but {paths[0]} has {old}; such runs cannot be merged")
        machine |= theirs
        unknown += [f"{suite} {name}" for suite, name in rows if (suite, name) not in cases]
    return Run(machine, results, unknown)


def _target(score: Score) -> dict[str, Any]:
    fields = score._asdict()
    target = fields.pop("target")
    given = {name: getattr(target, name) for name in ("label", "goal", "limit_ms", "at_most")}
    return given | fields | {"cases": len(target.cases)}


def _row(result: Result) -> dict[str, Any]:
    derived = result.case.name, dataclasses.asdict(result.case), result.ratio(), result.ratio(FLOOR)
    fields = {key: getattr(result, name) for key, name in _FIELDS.items()}
    return dict(zip(_DERIVED, derived, strict=True)) | fields | result.details


def _result(case: Case, row: dict[str, Any]) -> Result:
    if not all(isinstance(us, int | float) and 0 < us < math.inf for us in row["microseconds"].values()):
        raise ValueError(f"a time of {case.name} is no positive number")
    if not row["failure"] and OURS not in row["microseconds"]:
        raise ValueError(f"{case.name} has neither a time of ours nor a failure")
    result = Result(case, **{name: row[key] for key, name in _FIELDS.items() if key in row})
    result.figures = {name: {who: float(x) for who, x in values.items()} for name, values in result.figures.items()}
    result.details = {key: value for key, value in row.items() if key not in (*_DERIVED, *_FIELDS)}
    return result
