"""The run's exports, the last and the best, told from a user's files of the same names.

Each export is first made whole in a folder of its own, and its files are marked. Only a file
that still has its mark is ever replaced or removed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from budget.errors import DamagedCheckpointError, UsageError
from budget.log import logger
from budget.store import checksums
from budget.store.files import Location, temporary_folder
from budget.store.formats import from_stored, parse, strict

BEST = "best"
_BEST_RECORD = "best.json"
_CHECKED_BYTES = 1 << 20
# A mark that no file has. It says that the run has gone on, and has exported nothing since.
_OUTDATED = [-1, None]

# By each file's name, the marks that it may have: a kill may come just before it is replaced.
Marks = dict[str, Sequence[Sequence[Any]]]


class Exports:
    """The export in `model_dir` itself.

    Attributes:
        marks: None for a run of format 1 or 2. What has the name of its export is then its own.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._record = root / ".exports.json"
        self.marks: Marks | None = {}

    def read(self, *, is_resumed: bool) -> None:
        self.marks = None if is_resumed else {}
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            self.marks = {
                name: [[size, crc] for size, crc in marks]
                for name, marks in parse(self._record.read()).items()
                if not (os.path.isabs(name) or ".." in name.split("/"))
            }

    @property
    def is_outdated(self) -> bool:
        return any(_OUTDATED in marks for marks in (self.marks or {}).values())

    def begin(self) -> None:
        """Without a record, the next job would take the run for one of an earlier format."""
        if self.marks == {}:
            self._record.write(b"{}")

    def require_room(self, names: Iterable[str] = ()) -> None:
        if self.marks is not None:
            _require_room(self._root, [*names, *self.marks], self.marks)

    def set_aside_damaged(self) -> None:
        """A file that cannot be loaded may also be a user's, of another model."""
        for name in _foreign(self._root, self.marks or (), self.marks or {}):
            (self._root / name).set_aside("damaged")

    def replace(self, write: Callable[[str], None]) -> None:
        """Each file takes its place whole. What the last export had besides is removed."""
        with contextlib.ExitStack() as stack:
            made = self._root / ".export-next"
            if not made.is_local:
                made = Location.at(stack.enter_context(temporary_folder()))
            stack.callback(made.remove)
            made.remove()  # A kill may have left it.
            if new := _make(made, lambda folder: write(folder.url)):
                self._put_in_place(made, new)
            elif self.marks and not self.is_outdated:
                record = {name: [*marks, _OUTDATED] for name, marks in self.marks.items()}
                self._record.write(json.dumps(record).encode())

    def _put_in_place(self, made: Location, new: Marks) -> None:
        root, old = self._root, self.marks or {}
        if self.marks is not None:
            _require_room(root, new, old)
        found = {name: _mark(root / name) for name in old if (root / name).exists()}
        last = {name: [mark] for name, mark in found.items() if _is_among(mark, old[name])}
        either = {name: [*last.get(name, ()), *new.get(name, ())] for name in last | new}
        self._record.write(json.dumps(either).encode())
        for name in new:
            (made / name).move_to(root / name)
        if left_over := last.keys() - new.keys():
            for name in left_over:
                (root / name).remove()
            self._record.write(json.dumps(new).encode())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Best:
    """It lies beside the weights, and not in a checkpoint, so no kill can part the two.

    Attributes:
        serial: Counts the exports that `best/` has held.
        era: That of its score. Only scores of one era can be compared.
        files: What tells the export from a user's files. Format 2 has none.
    """

    serial: int = 0
    era: int = 0
    step: int = 0
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    files: Marks | None = None


class BestFolder:
    """`best/`. An export counts once it has its record, so the next job can finish a swap."""

    def __init__(self, run: Location) -> None:
        self._folder = run / BEST
        self._next = run / ".best-next"

    def read(self) -> Best | None:
        """The newest whole export, even if a kill came before it was in its place."""
        return self.find()[0]

    def find(self) -> tuple[Best | None, Location]:
        """The same, with its folder. In this order, a swap between the two reads is not missed."""
        coming, placed = _read_best(self._next), _read_best(self._folder)
        is_coming = coming and coming.serial > (placed.serial if placed else 0)
        return (coming, self._next) if is_coming else (placed, self._folder)

    def require_room(self, names: Iterable[str]) -> None:
        """Refuses an export of these files, if it would replace a user's."""
        if self.read() != (last := _read_best(self._folder)):
            return  # A kill has cut off a swap, for which there was room.
        if last is None:
            _require_room(self._folder, [*names, _BEST_RECORD], {})
        elif last.files is not None:
            _require_room(self._folder, names, last.files)

    def settle(self) -> None:
        """Puts a whole export in its place, and clears away one that is not whole or is older."""
        if (best := self.read()) and best != (last := _read_best(self._folder)):
            replaced = [_BEST_RECORD, *(best.files or ()), *((last and last.files) or ())]
            self._next.move_over(self._folder, replaced, last=_BEST_RECORD)
        self._next.remove()

    def replace(self, best: Best, fill: Callable[[Location], None], *, keeps_last: bool) -> Best:
        """With `keeps_last`, the export that is there stays under another name."""
        best = dataclasses.replace(best, files=_make(self._next, fill))
        self.require_room(best.files or ())
        if keeps_last and (last := _read_best(self._folder)):
            kept = self._folder.beside(f"{BEST}.{last.serial}-step-{last.step}")
            self._folder.copy_to(kept)
            logger.warning(
                "The best score so far cannot be compared any more. Its model is now in %r.",
                kept.url,
            )
        _write_best(self._next, best)
        self.settle()
        return best

    def amend(self, best: Best) -> None:
        _write_best(self._folder, best)


def copy_whole(source: Location, files: Marks, target: Location) -> None:
    """Copies an export to a disk. A file with no marks is taken as it is."""
    for name, marks in files.items():
        if os.path.isabs(name) or ".." in name.split("/") or not (source / name).exists():
            raise DamagedCheckpointError(f"{name} is gone")
        (source / name).copy_to(target / name)
        if marks and not _is_among(_mark(target / name), marks):
            raise DamagedCheckpointError(f"{name} is not as the run wrote it")


def _read_best(folder: Location) -> Best | None:
    try:
        best = from_stored(Best, parse((folder / _BEST_RECORD).read()))
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError):
        return None
    return best if best.serial else None  # A user's file may have this name too.


def _write_best(folder: Location, best: Best) -> None:
    text = json.dumps(strict(dataclasses.asdict(best)), indent=2)
    (folder / _BEST_RECORD).write(f"{text}\n".encode())


def _make(folder: Location, fill: Callable[[Location], None]) -> Marks:
    folder.make_folder()
    fill(folder)
    folder.sync()
    return {name: [_mark(folder / name)] for name in folder.files()}


def _mark(file: Location) -> list[int | None]:
    """To read a file in a bucket would take too long, so there its size must do."""
    is_readable = file.is_local and not file.is_folder()
    return [file.size(), checksums.of_file(file.url, _CHECKED_BYTES) if is_readable else None]


def _is_among(mark: Sequence[Any], marks: Iterable[Sequence[Any]]) -> bool:
    size, crc = mark
    return any(size == one[0] and (crc == one[1] or None in (crc, one[1])) for one in marks)


def _foreign(folder: Location, names: Iterable[str], marks: Marks) -> list[str]:
    """Those of `names` that are in the folder, and are not as this run wrote them."""
    there = [name for name in names if (folder / name).exists()]
    return [name for name in there if not _is_among(_mark(folder / name), marks.get(name, ()))]


def _require_room(folder: Location, names: Iterable[str], marks: Marks) -> None:
    if foreign := _foreign(folder, names, marks):
        raise UsageError(
            f"{(folder / foreign[0]).url!r} is not as this run wrote it, so it is left alone, and "
            "the model cannot be exported there. Move it away, or have it written under another "
            "name, and run again."
        )
