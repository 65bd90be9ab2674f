"""The run's exports, the last and the best, told from a user's files of the same names."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from budget.errors import UsageError
from budget.log import logger
from budget.store import checksums
from budget.store.files import Location, temporary_folder
from budget.store.formats import from_stored, parse, strict

_RECORD = ".exports.json"
# The next export is made whole here before its files take their places.
_NEXT = ".export-next"
_CHECKED_BYTES = 1 << 20

# By each file's name, the marks that it may have: a kill may come just before it is replaced.
Marks = dict[str, Sequence[Sequence[Any]]]


def marks_in(folder: Location) -> Marks:
    return {name: [_mark(folder / name)] for name in folder.files()}


def is_ours(folder: Location, name: str, marks: Marks) -> bool:
    size, crc = _mark(folder / name)
    return any(
        size == one[0] and (crc == one[1] or None in (crc, one[1])) for one in marks.get(name, ())
    )


def _is_foreign(folder: Location, name: str, marks: Marks) -> bool:
    return (folder / name).exists() and not is_ours(folder, name, marks)


def require_room(folder: Location, names: Iterable[str], marks: Marks) -> None:
    for name in names:
        if _is_foreign(folder, name, marks):
            raise UsageError(
                f"{(folder / name).url!r} is not as this run wrote it, so it is left alone, and "
                "the model cannot be exported there. Move it away, or have it written under "
                "another name, and run again."
            )


def _mark(file: Location) -> list[int | None]:
    """To read a file in a bucket would take too long, so there its size must do."""
    is_readable = file.is_local and not file.is_folder()
    return [file.size(), checksums.of_file(file.url, _CHECKED_BYTES) if is_readable else None]


class Exports:
    """The export in `model_dir` itself.

    Attributes:
        marks: None for a run of format 1 or 2. What has the name of its export is then its own.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self.marks: Marks | None = {}

    def read(self, *, is_resumed: bool) -> None:
        self.marks = None if is_resumed else {}
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            found = parse((self._root / _RECORD).read()).items()
            self.marks = {
                name: [[size, crc] for size, crc in marks]
                for name, marks in found
                if not (os.path.isabs(name) or ".." in name.split("/"))
            }

    def begin(self) -> None:
        if self.marks == {}:
            self._write({})

    def require_room(self, names: Iterable[str] = ()) -> None:
        if self.marks is not None:
            require_room(self._root, [*names, *self.marks], self.marks)

    def set_aside_damaged(self) -> None:
        """A file that cannot be loaded may also be a user's, of another model."""
        for name in self.marks or ():
            if _is_foreign(self._root, name, self.marks or {}):
                (self._root / name).set_aside("damaged")

    def replace(self, write: Callable[[str], None]) -> None:
        """Each file takes its place whole. What the last export had besides is removed."""
        root, old = self._root, self.marks or {}
        with contextlib.ExitStack() as stack:
            made = (
                root / _NEXT
                if root.is_local
                else Location.at(stack.enter_context(temporary_folder()))
            )
            made.remove()
            made.make_folder()
            stack.callback(made.remove)
            write(made.url)
            made.sync()
            new = marks_in(made)
            if not new:
                return
            if self.marks is not None:
                require_room(root, new, old)
            ours = [name for name in old if (root / name).exists() and is_ours(root, name, old)]
            last = {name: [_mark(root / name)] for name in ours}
            self._write({name: [*last.get(name, ()), *new.get(name, ())] for name in last | new})
            for name in new:
                (root / name).take_over((made / name).url)
        if left_over := last.keys() - new.keys():
            for name in left_over:
                (root / name).remove()
            self._write(new)

    def _write(self, marks: Marks) -> None:
        (self._root / _RECORD).write(json.dumps(marks).encode())


BEST = "best"
# The next export is made whole here before it takes the place of the last.
_BEST_NEXT = ".best-next"
_BEST_RECORD = "best.json"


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
    files: Marks | None = None


class BestFolder:
    def __init__(self, run: Location) -> None:
        self._folder = run / BEST
        self._next = run / _BEST_NEXT

    def read(self) -> Best | None:
        """The newest whole export, even if a kill came before it was in its place."""
        records = filter(None, map(_read, (self._folder, self._next)))
        return max(records, key=lambda best: best.serial, default=None)

    def require_room(self, names: Iterable[str]) -> None:
        """Refuses an export of these files, if it would replace a user's."""
        if self.read() != (last := _read(self._folder)):
            return  # A kill has cut off a swap, for which there was room.
        if last is None:
            require_room(self._folder, [*names, _BEST_RECORD], {})
        elif last.files is not None:
            require_room(self._folder, names, last.files)

    def settle(self) -> None:
        """Puts a whole export in its place, and clears away one that is not whole or is older."""
        if (best := self.read()) and best != (last := _read(self._folder)):
            replaced = [_BEST_RECORD, *(best.files or ()), *((last and last.files) or ())]
            self._next.move_over(self._folder, replaced, last=_BEST_RECORD)
        self._next.remove()

    def replace(self, best: Best, fill: Callable[[Location], None], *, keeps_last: bool) -> Best:
        """With `keeps_last`, the export that is there stays under another name."""
        self._next.make_folder()
        fill(self._next)
        self._next.sync()
        best = dataclasses.replace(best, files=marks_in(self._next))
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
        best = from_stored(Best, parse((folder / _BEST_RECORD).read()))
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError):
        return None
    return best if best.serial else None  # A user's file may have this name too.


def _write(folder: Location, best: Best) -> None:
    document = {**dataclasses.asdict(best), "metrics": strict(best.metrics)}
    (folder / _BEST_RECORD).write(json.dumps(document, indent=2).encode() + b"\n")
