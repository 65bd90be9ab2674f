"""The `best/` folder: an export, and the record of the evaluation that it won."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable

from budget.log import logger
from budget.store import exports
from budget.store.files import Location
from budget.store.formats import from_stored, parse, strict

BEST = "best"
# The next export is made whole here before it takes the place of the last.
_NEXT = ".best-next"
_RECORD = "best.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Best:
    """It lies beside the weights, and not in a checkpoint, so no kill can part the two.

    Attributes:
        serial: Counts the exports that `best/` has held.
        era: That of its score. See `Position.era_of`.
        files: What tells the export from a user's files. Format 2 has none.
    """

    serial: int = 0
    era: int = 0
    step: int = 0
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    files: exports.Marks | None = None


class BestFolder:
    def __init__(self, run: Location) -> None:
        self._folder = run / BEST
        self._next = run / _NEXT

    def read(self) -> Best | None:
        """The newest whole export, even if a kill came before it was in its place."""
        records = filter(None, map(_read, (self._folder, self._next)))
        return max(records, key=lambda best: best.serial, default=None)

    def require_room(self, names: Iterable[str]) -> None:
        """Refuses an export of these files, if it would replace a user's."""
        if self.read() != (last := _read(self._folder)):
            return  # A kill has cut off a swap, for which there was room.
        if last is None:
            exports.require_room(self._folder, [*names, _RECORD], {})
        elif last.files is not None:
            exports.require_room(self._folder, names, last.files)

    def settle(self) -> None:
        """Puts a whole export in its place, and clears away one that is not whole or is older."""
        if (best := self.read()) and best != (last := _read(self._folder)):
            replaced = [_RECORD, *(best.files or ()), *((last and last.files) or ())]
            self._next.move_over(self._folder, replaced, last=_RECORD)
        self._next.remove()

    def replace(self, best: Best, fill: Callable[[Location], None], *, keeps_last: bool) -> Best:
        """With `keeps_last`, the export that is there stays under another name."""
        self._next.make_folder()
        fill(self._next)
        self._next.sync()
        best = dataclasses.replace(best, files=exports.marks_in(self._next))
        self.require_room(best.files or ())
        if keeps_last and (last := _read(self._folder)):
            kept = self._folder.beside(f"{BEST}.{last.serial}-step-{last.step}")
            self._folder.copy_to(kept)
            logger.warning(
                "The best score so far cannot be compared any more. Its model is now in %r.",
                kept.url,
            )
        _write(self._next, best)
        self.settle()
        return best

    def amend(self, best: Best) -> None:
        _write(self._folder, best)


def _read(folder: Location) -> Best | None:
    try:
        best = from_stored(Best, parse((folder / _RECORD).read()))
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError):
        return None
    return best if best.serial else None  # A user's file may have this name too.


def _write(folder: Location, best: Best) -> None:
    document = {**dataclasses.asdict(best), "metrics": strict(best.metrics)}
    (folder / _RECORD).write(json.dumps(document, indent=2).encode() + b"\n")
