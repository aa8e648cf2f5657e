"""Lets a tuning result overrule a launcher's config, and tells the tuner the launcher's candidates.

The results are read once in a process, so that its eager calls and its compiled graphs agree.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from cutlass_ops.kernels.runtime import plan, tuning_file
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.tuning_file import CONFIGS, Entry, Results, TuningFileError

log = logging.getLogger("cutlass_ops")

T = TypeVar("T")
S = TypeVar("S")

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MIN_KEYS_PER_SPLIT = 128
_MAX_SPLITS_PER_SM = 8


class Steering(enum.Enum):
    """What the tuner may give a launcher in place of a config."""

    OFFER = "raise the Offer, and launch nothing"
    DEFAULT = "launch as if there were no tuning results"


class Offer(Exception):
    """Carries a launch's candidate configs to the tuner. `subject` has all that decides which configs fit."""

    def __init__(
        self, card: Target, subject: dict[str, Any], default: T, candidates: Iterable[T], spec_of: Callable[[T], Any]
    ) -> None:
        self.card, self.subject, self.default = card, plain(subject), _name_of(default)
        self.specs = {self.default: spec_of(default)}
        self.others: dict[str, Any] = {}  # the configs, by name
        for config in candidates:
            with contextlib.suppress(ValueError):  # It does not fit this variant.
                if (name := _name_of(config)) not in self.specs:
                    self.specs[name], self.others[name] = spec_of(config), config


def pick(
    card: Target,
    given: Any,
    default: T,
    candidates: Callable[[], Iterable[T]],
    spec_of: Callable[[T], S],
    **subject: Any,
) -> S:
    """Returns the spec of the caller's config, or else of the one that was kept, or else of the default."""
    if given is Steering.OFFER:
        raise Offer(card, subject, default, candidates(), spec_of)
    if given is not None:
        return spec_of(default if given is Steering.DEFAULT else given)
    entry = find(card, CONFIGS, plain(subject)) if card in _all() else None
    if entry is None or entry["choice"] is None:
        return spec_of(default)
    offer = Offer(card, subject, default, candidates(), spec_of)
    if entry["choice"] not in offer.specs:
        _warn_once(
            f"A tuning result in {tuning_file.path_of(card)} is passed over: the config {entry['choice']} no longer "
            f"exists, or does not fit {tuning_file.key(offer.subject)}. Tune it again."
        )
    return offer.specs.get(entry["choice"], offer.specs[offer.default])


def pick_splits(card: Target, given: Any, units: int, keys: int, **subject: Any) -> int | None:
    """Picks decode's number of splits, whose default is None. Each of `units` reads at most `keys` keys."""
    most = max(1, min(keys // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS_PER_SM * card.sm_count // units))
    tried: list[int | None] = [splits for splits in _SPLITS if splits <= most]
    return pick(card, given, None, lambda: tried, lambda splits: splits, keys=keys, **subject)


def plain(value: Any) -> Any:
    """Returns a value as JSON. Defaults, and a dict's None and False, are left out so new fields spoil no result."""
    if isinstance(value, (torch.dtype, enum.Enum)):
        return value.name.lower() if isinstance(value, enum.Enum) else str(value).removeprefix("torch.")
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items() if each is not None and each is not False}
    if dataclasses.is_dataclass(value):
        fields = [(each.name, getattr(value, each.name), each.default) for each in dataclasses.fields(value)]
    elif hasattr(value, "_fields"):
        fields = [(name, each, value._field_defaults.get(name)) for name, each in value._asdict().items()]
    elif isinstance(value, (list, tuple)):  # An epilogue's terms are told apart by their types.
        return [{type(each).__name__: plain(each)} if dataclasses.is_dataclass(each) else plain(each) for each in value]
    else:
        return value
    return {name: plain(each) for name, each, default in fields if each != default}


def cards() -> list[Target]:
    """Returns the cards that have results."""
    return list(_all())


def entries(card: Target, section: str) -> dict[str, Entry]:
    return _all().get(card, Results()).sections[section]


def find(card: Target, section: str, subject: dict[str, Any]) -> Entry | None:
    """Returns the entry for `subject`, which has been through `plain`, or None."""
    return entries(card, section).get(tuning_file.key(subject))


def keep(card: Target, section: str | None = None, entry: Entry | None = None) -> bool:
    """Stores an entry, or with none just starts the card's file. On False, only this process has it."""
    results = _all().setdefault(card, Results())
    if section and entry:
        results.sections[section] = results.sections[section] | {tuning_file.key(entry["for"]): entry}
        plan.forget()
    try:
        results.created = tuning_file.write(card, section, entry)
    except TuningFileError as error:
        _warn_once(f"Tuning results hold for this process alone: {error}")
        return False
    return True


def digest() -> str:
    """Returns a hash that changes with any decision, and when a file is started anew, since all is then timed again."""
    decisions = [
        (repr(card), results.created, sorted((key, entry["choice"]) for key, entry in section.items()))
        for card, results in sorted(_all().items(), key=lambda item: repr(item[0]))
        for section in results.sections.values()
    ]
    return hashlib.sha256(repr(decisions).encode()).hexdigest() if decisions else ""


def forget() -> None:
    """Makes the next calls read the results again."""
    for cached in (_all, _warn_once):
        cached.cache_clear()
    plan.forget()


def _name_of(config: Any) -> str:
    return "default" if config is None else f"split{config}" if isinstance(config, int) else config.name


@functools.cache
def _all() -> dict[Target, Results]:
    return tuning_file.read_all()


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
