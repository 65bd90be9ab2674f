"""Decides which of a checkpoint's values goes to which variable, and refuses to guess."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from budget.errors import UsageError

# These may come and go: a metric starts afresh, and the step does not touch an idle variable.
_OPTIONAL_GROUPS = ("metrics", "idle")
_NUMBER = re.compile(r"[_#]?\d+")


class _MisfitError(Exception):
    pass


class Traits(NamedTuple):
    """What tells a variable from others of its shape, beside its key. Each may be unknown.

    Attributes:
        name: Made from the name that the user gave its layer.
        whole, first, next: Its `Role` in the train step.
    """

    name: str | None = None
    whole: str | None = None
    first: str | None = None
    next: str | None = None


@dataclasses.dataclass(frozen=True)
class Entry:
    """A variable, in a model or in a checkpoint.

    Attributes:
        key: Its path from the model or, if there is none, a name in `<>`. Format 1 has no keys.
        shape: None if it may change.
    """

    group: str
    index: int
    key: str | None
    shape: tuple[int, ...] | None
    dtype: str

    def takes(self, stored: Entry) -> bool:
        """Numbers can be cast to each other, and text cannot."""
        is_castable = (self.dtype == "string") == (stored.dtype == "string")
        return is_castable and self.shape in (None, stored.shape)

    @property
    def is_optional(self) -> bool:
        """A schedule may take the place of a plain rate, which is a variable, or the reverse."""
        return self.group in _OPTIONAL_GROUPS or "_learning_rate" in (self.key or "").split(".")


class Side:
    """The variables of the model or of the checkpoint.

    Args:
        traits: By key. Format 2 has none.
    """

    def __init__(self, entries: Iterable[Entry], traits: Mapping[Any, Sequence[Any]] | None):
        self.entries = list(entries)
        self.has_traits = traits is not None
        self.traits = {one: Traits(*(traits or {}).get(one.key, ())[:4]) for one in self.entries}
        needed = [one.key for one in self.entries if one.key and not one.is_optional]
        self.places = _without_gaps(needed)

    def count(self, group: str) -> int:
        return sum(entry.group == group and not entry.is_optional for entry in self.entries)


def match(present: Side, stored: Side, folder: str) -> dict[Entry, Entry]:
    """The stored entry for each present one that has one."""
    try:
        if all(entry.key for entry in stored.entries):
            return _Match(present, stored).pairs()
        return _by_order(present.entries, stored.entries)
    except _MisfitError as misfit:
        raise UsageError(
            f"The model no longer fits the checkpoint {folder!r}: {misfit}. Nothing was "
            "changed. Use the model that the run began with, or a new model_dir."
        ) from None


class _Match:
    """Two variables are paired if they alone have something in common, the surest thing first."""

    def __init__(self, present: Side, stored: Side) -> None:
        self._present, self._stored = present, stored
        self._pairs: dict[Entry, Entry] = {}

    def pairs(self) -> dict[Entry, Entry]:
        self._pair_by(lambda side, one: side.traits[one].whole)
        by_role = set(self._pairs)
        self._pair_by(lambda side, one: side.traits[one].name)
        by_name = set(self._pairs)
        self._pair_by(self._place)
        self._pair_by(lambda side, one: side.traits[one].first)
        self._pair_by(lambda _, one: None if one.is_optional else (one.group, one.shape))
        self._require_all_paired()
        self._require_no_contradiction(by_role)
        self._require_slots_in_order(by_name)
        return self._pairs

    def _place(self, side: Side, entry: Entry) -> Hashable:
        """A key with no path follows the order of use, so it holds only while the role does."""
        place = side.places.get(entry.key or "", entry.key) or ""
        is_counted = place.startswith("<") and self._stored.has_traits
        return (side.traits[entry].whole or id(side), place) if is_counted else place

    def _pair_by(self, trait: Callable[[Side, Entry], Hashable]) -> None:
        found = collections.defaultdict[Hashable, tuple[list[Entry], list[Entry]]](lambda: ([], []))
        for index, (side, left) in enumerate(self._unpaired()):
            for entry in left:
                found[trait(side, entry)][index].append(entry)
        found.pop(None, None)
        for ours, theirs in found.values():
            if len(ours) == len(theirs) == 1 and ours[0].takes(theirs[0]):
                self._pairs[ours[0]] = theirs[0]

    def _unpaired(self) -> list[tuple[Side, list[Entry]]]:
        sides = (self._present, self._pairs.keys()), (self._stored, set(self._pairs.values()))
        return [(side, [one for one in side.entries if one not in done]) for side, done in sides]

    def _require_all_paired(self) -> None:
        ours, theirs = (
            [one for one in left if not one.is_optional] for _, left in self._unpaired()
        )
        for group in dict.fromkeys(entry.group for entry in ours + theirs):
            had, has = self._stored.count(group), self._present.count(group)
            if had != has:
                raise _other_count(group, had, has)
        by_key = {entry.key: entry for entry in theirs}
        for entry in ours:
            if theirs and not any(map(entry.takes, theirs)):
                raise _other_shape(entry, by_key.get(entry.key, theirs[0]))
        if ours or theirs:
            raise _uncertain(ours or theirs)

    def _require_no_contradiction(self, by_role: set[Entry]) -> None:
        """Where one thing says that two variables have changed places, another must not deny it."""
        new, old = self._present.traits, self._stored.traits
        stored_keys = {entry.key for entry in self._stored.entries}
        for trait in (lambda one: one.name, lambda one: one.first, lambda one: one.next):
            now, before = set(map(trait, new.values())), set(map(trait, old.values()))
            for entry, source in self._pairs.items():
                ours, theirs = trait(new[entry]), trait(old[source])
                if ours and theirs and ours != theirs and ours in before and theirs in now:
                    raise _uncertain([entry, source])
        for entry in by_role:
            source = self._pairs[entry]
            # A number in a key may be only the order in which a framework has met the layers.
            is_moved = _NUMBER.sub("", entry.key or "") != _NUMBER.sub("", source.key or "")
            is_named = new[entry].name and new[entry].name == old[source].name
            if is_moved and entry.key in stored_keys and not is_named:
                raise _uncertain([entry, source])

    def _require_slots_in_order(self, by_name: set[Entry]) -> None:
        """An optimizer keeps its averages in the order of the weights."""
        order = [
            self._pairs[one].index
            for one in self._present.entries
            if one.group == "weights" and one in self._pairs
        ]
        slots = [
            one
            for one in self._pairs
            if one.group == "optimizer" and one.shape and one not in by_name
        ]
        if slots and order != sorted(order):
            raise _uncertain(slots)


def _without_gaps(keys: Iterable[str]) -> dict[str, str]:
    """Counts only a list's items that have variables, so that a new layer with none moves no other.

    >>> _without_gaps(["layers.1.kernel", "layers.4.kernel"])["layers.4.kernel"]
    'layers.1.kernel'
    """
    paths = {key: key.split(".") for key in keys}
    numbers = collections.defaultdict[tuple[str, ...], set[int]](set)
    for path in paths.values():
        for depth, part in enumerate(path):
            if part.isdecimal():
                numbers[*path[:depth],].add(int(part))
    ranks = {
        (*start, str(number)): str(rank)
        for start, found in numbers.items()
        for rank, number in enumerate(sorted(found))
    }
    return {
        key: ".".join(ranks.get((*path[: depth + 1],), part) for depth, part in enumerate(path))
        for key, path in paths.items()
    }


def _by_order(present: Sequence[Entry], stored: Sequence[Entry]) -> dict[Entry, Entry]:
    """Format 1 knows nothing else."""
    pairs: dict[Entry, Entry] = {}
    for group in ("weights", "optimizer", "other", "metrics"):
        ours, theirs = ([one for one in side if one.group == group] for side in (present, stored))
        if group == "metrics":
            if len(ours) == len(theirs) and all(map(Entry.takes, ours, theirs)):
                pairs.update(zip(ours, theirs, strict=True))
            continue
        if group == "other" and any(one.key == "pace.line" for one in present):
            theirs = _without_schedules(theirs, len(theirs) - len(ours))
        if len(ours) != len(theirs):
            raise _other_count(group, len(theirs), len(ours))
        for entry in ours:
            # Some of the group `other` was written in no fixed order.
            source = max(
                theirs if group == "other" else theirs[:1],
                key=lambda one: (entry.takes(one), entry.dtype == one.dtype),
            )
            if not entry.takes(source):
                raise _other_shape(entry, source)
            theirs.remove(source)
            pairs[entry] = source
    return pairs


def _without_schedules(stored: Sequence[Entry], surplus: int) -> list[Entry]:
    """Format 1 has two variables for each `BudgetSchedule`, after those that Keras lists."""
    left = list(stored)
    for kind in [((), "int64"), ((2,), "float32")] * (surplus // 2):
        for entry in [one for one in left if (one.shape, one.dtype) == kind][-1:]:
            left.remove(entry)
    return left


def _other_count(group: str, had: int, has: int) -> _MisfitError:
    return _MisfitError(f"it holds {had} variables in '{group}', and the model has {has}")


def _other_shape(entry: Entry, source: Entry) -> _MisfitError:
    return _MisfitError(
        f"{entry.key} is {entry.dtype} of the shape {entry.shape}, "
        f"and was {source.dtype} of the shape {source.shape}"
    )


def _uncertain(entries: Sequence[Entry]) -> _MisfitError:
    keys = list(dict.fromkeys(str(entry.key) for entry in entries))
    return _MisfitError(
        f"it is not certain which stored values belong to {', '.join(keys[:4])}"
        f"{' and others' * (len(keys) > 4)}, since variables of one shape have been renamed or "
        "have changed places"
    )
