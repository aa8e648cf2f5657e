"""Tuning results on disk: a JSON file for each kind of card. docs/tuning.md has the format.

They are the user's data. A file appears by an atomic rename, so readers need no lock, and one that cannot be read
whole is never written.
"""

import json
import logging
import os
import re
import stat
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from cutlass_ops import settings
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.tuning_migration import from_format_1
from cutlass_ops.utils.files import write_atomically

log = logging.getLogger("cutlass_ops")

FORMAT = 2
CONFIGS, ROUTES = SECTIONS = "configs", "routes"
OURS, STOCK = "ours", "stock"
_LOCK_SECONDS = 30  # A process that holds the lock for longer has been stopped.

Entry = dict[str, Any]


class TuningFileError(Exception):
    """A file of results cannot be read, or added to. The message names it."""


@dataclass
class Results:
    """The results of one kind of card. Each section maps the `key` of an entry's subject to the entry."""

    created: str = ""
    sections: dict[str, dict[str, Entry]] = field(default_factory=lambda: {name: {} for name in SECTIONS})


def key(subject: dict[str, Any]) -> str:
    return json.dumps(subject, sort_keys=True)


def folder() -> Path:
    return settings.cache_dir() / "tuning"


def path_of(card: Target) -> Path:
    return folder() / (re.sub(r"[^a-z0-9]+", "-", f"{card.arch} {card.sm_count} {card.name}".lower()) + ".json")


def read_all() -> dict[Target, Results]:
    try:
        paths = sorted(folder().glob("*.json"))
    except (OSError, RuntimeError):  # The latter if there is no home folder.
        return {}
    found = {}
    for path in paths:
        try:
            document = _read(path)
        except TuningFileError as error:
            log.warning("Tuning results are passed over: %s", error)
        else:
            found[Target(**document["card"])] = _results(document, path)
    return found


def write(card: Target, section: str | None = None, entry: Entry | None = None) -> str:
    """Adds an entry, in place of any for the same thing, or with none just starts the file. Returns when it began."""
    path = path_of(card)
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with FileLock(path.resolve().with_suffix(".lock"), timeout=_LOCK_SECONDS):
            exists = path.exists()
            document = _read(path) if exists else _empty(card)
            if document["card"] != asdict(card):
                raise TuningFileError(f"{path} is for {document['card']['name']!r}, not {card.name!r}; move it away")
            # A rename would replace a read-only file, and for root the system calls every file writable.
            if exists and not (os.access(path, os.W_OK) and path.stat().st_mode & stat.S_IWUSR):
                raise TuningFileError(f"{path} is read-only")
            if section and entry:
                kept = (
                    old for old in document[section] if not (_is_entry(old, section) and old["for"] == entry["for"])
                )
                document[section] = [*kept, entry]
            if entry or not exists:
                write_atomically(path, json.dumps(document, indent=1).encode() + b"\n")
    except (OSError, NotImplementedError) as error:  # The latter where the file system has no locks.
        reason = getattr(error, "strerror", None) or error
        raise TuningFileError(f"cannot write {path} ({reason}); set CUTLASS_OPS_CACHE_DIR") from None
    return str(document.get("created"))


def _empty(card: Target) -> dict[str, Any]:
    created = datetime.now(UTC).isoformat()
    return {"format": FORMAT, "card": asdict(card), "created": created, **{name: [] for name in SECTIONS}}


def _read(path: Path) -> dict[str, Any]:
    def damaged(how: object) -> TuningFileError:
        return TuningFileError(f"{path} is damaged ({how}); repair it, or move it away")

    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise TuningFileError(f"cannot read {path} ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise damaged(f"not JSON: {error}") from None
    if not isinstance(document, dict) or "format" not in document:
        raise damaged("it names no format")
    if document["format"] not in (1, FORMAT):
        raise TuningFileError(
            f"{path} is in format {document['format']!r}, and this cutlass-ops knows those up to {FORMAT}; "
            "upgrade, or set CUTLASS_OPS_CACHE_DIR"
        )
    card = document.get("card")
    kinds = {name: type(value) for name, value in card.items()} if isinstance(card, dict) else {}
    if kinds != {"arch": str, "sm_count": int, "name": str}:
        raise damaged("its card needs an arch, an sm_count and a name")
    if not all(isinstance(document.get(name), list) for name in SECTIONS):
        raise damaged(f"it needs the lists {' and '.join(SECTIONS)}")
    if (name := path_of(Target(**document["card"])).name) != path.name:
        raise TuningFileError(f"{path} has the results of another card; it must be named {name}")
    return from_format_1(document) if document["format"] == 1 else document


def _results(document: dict[str, Any], path: Path) -> Results:
    results = Results(str(document.get("created")))
    for section in SECTIONS:
        for place, entry in enumerate(document[section], 1):
            if _is_entry(entry, section):
                results.sections[section][key(entry["for"])] = entry
            else:
                log.warning("Entry %d of the %s in %s is damaged, and is passed over", place, section, path)
    return results


def _is_entry(entry: Any, section: str) -> bool:
    if not (isinstance(entry, dict) and isinstance(entry.get("for"), dict) and "choice" in entry):
        return False
    times, choice = entry.get("microseconds", {}), entry["choice"]
    has_times = isinstance(times, dict) and all(isinstance(time, (int, float)) for time in times.values())
    return has_times and (choice is None or (choice in (OURS, STOCK) if section == ROUTES else isinstance(choice, str)))
