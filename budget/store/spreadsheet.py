"""Reads a CSV log, in whatever form a spreadsheet has saved it."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import IO

from budget.errors import UsageError, shown

_MAX_TITLE_ROWS = 10
_COUNTS = ("step", "steps")


class Sheet:
    """Reads one of our logs, also after a spreadsheet has saved it.

    Iterating gives rows as long as `columns`, without empty rows or a torn last one.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._name = name
        self.columns: list[str] = []
        self._lines_above = 0
        self._text = text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        blank = True
        with self._explained():
            for line in itertools.islice(text, _MAX_TITLE_ROWS):
                blank = blank and not line.strip()
                # Not the one that is most frequent: a metric's name may hold many of another.
                self._delimiter = max(",;\t", key=lambda one: _sets_step_apart(line, one))
                self._reader = csv.reader(itertools.chain([line], text), delimiter=self._delimiter)
                cells = [cell.strip() for cell in next(self._reader)]
                if "step" in map(str.lower, cells):
                    self.columns = cells
                    while not self.columns[-1]:
                        self.columns.pop()
                    return
                self._lines_above += 1
        if not blank:
            raise UsageError(f"{name}: expected a header row with a `step` column, found none.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise UsageError(f"{self._name} is not UTF-8. Save it as CSV UTF-8.") from None
        except csv.Error as error:
            raise UsageError(f"{self._name} is not CSV: {error}.") from None

    def index(self, column: str) -> int:
        """The position of one of our own columns, in any letter case."""
        if column in self.columns:
            return self.columns.index(column)
        names = [name.lower() for name in self.columns]
        if column not in names:
            raise UsageError(f"{self._name}: expected a column `{column}`, found {shown(names)}.")
        return names.index(column)

    def __iter__(self) -> Iterator[list[str]]:
        if not self.columns:
            return
        width, short = len(self.columns), None
        with self._explained():
            for row in self._reader:
                if not "".join(row).strip():
                    continue
                if short:  # Another row follows, so it was trimmed and not torn.
                    yield short + [""] * (width - len(short))
                    short = None
                if self._delimiter != ",":
                    row = [cell.replace(",", ".") for cell in row]  # Decimal commas.
                if len(row) < width:
                    short = row
                else:
                    yield row[:width]

    def rows(self, *columns: str) -> Iterator[tuple[list[str], list[float]]]:
        """Each row, with its cells in these columns as numbers. An empty cell is NaN."""
        indices = [(self.index(name), name in _COUNTS) for name in columns if self.columns]
        for row in self:
            yield row, [self._number(row, index, is_count) for index, is_count in indices]

    def _number(self, row: Sequence[str], index: int, is_count: bool) -> float:
        cell = row[index].strip()
        try:
            if not (is_count and cell[-4:-3] == "."):  # `2.000` may be two or two thousand.
                return float(cell or math.nan)
        except ValueError:
            pass
        raise UsageError(
            f"{self._name}, line {self._lines_above + self._reader.line_num}: expected a plain "
            f"number in `{self.columns[index]}`, with no thousands separator, got {shown(cell)}."
        )


def _sets_step_apart(line: str, delimiter: str) -> bool:
    return "step" in (cell.strip('" \r\n\t').lower() for cell in line.split(delimiter))
