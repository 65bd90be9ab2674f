"""The training batches, pass after pass, and the way back to a place in them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from budget.errors import UsageError
from budget.timing.clock import Clock
from tpu.backends.protocols import Backend, Ran
from tpu.data.inputs import is_a_function
from tpu.data.source import OTHER_PIPELINE, Cursor, Facts, Place, Source
from tpu.state.checkpoint import Stored

# A replay reports, and can be stopped, about this often.
_REPLAY_SECS = 0.25


class Feed:
    """It outlives a traced step, so a new stage goes on from it.

    Attributes:
        batches: How many of the stream's batches lie behind it.
        steps_per_epoch: As given, or a pass's length once that is known.
        has_epochs: False for endless data with no `steps_per_epoch`.
    """

    def __init__(self, backend: Backend, steps_per_epoch: int | None, clock: Clock) -> None:
        self._backend, self._agree, self._clock = backend, backend.cluster.agree, clock
        self._is_a_function = is_a_function(backend.inputs.train)
        self._place, self._step = Place(), 0
        facts = Facts() if self._is_a_function else self.source.facts
        self.batches = 0
        self.steps_per_epoch = steps_per_epoch or facts.epoch
        self.has_epochs = bool(self.steps_per_epoch) or facts.repeats
        self._learns_the_epoch = facts.repeats and not self.steps_per_epoch
        self._caveats: list[str] = []
        self._cursor: Cursor | None = None
        self._error: Exception | None = None
        self._opened_at = 0
        self._has_moved = self._has_ended = self._is_in_a_later_pass = False

    @functools.cached_property
    def source(self) -> Source:
        """A function is asked for its data only once the job's first step is known."""
        return self._backend.source(self._step)

    @property
    def place(self) -> Place:
        """Where it stands or, until it has been brought there, where it should."""
        return dataclasses.replace(self._place, batches=max(self.batches, self._place.batches))

    @property
    def has_begun(self) -> bool:
        return bool(self.place.batches or self.place.origin)

    def run(self, steps: Callable[[Any, int], Ran], count: int) -> Ran:
        """Runs up to `count` steps. It returns early where a first pass of unknown length ends."""
        total = Ran(error=self._error)
        while not self._error:
            if not (cursor := self.open()):
                return total._replace(ended=True)
            ran = steps(cursor, count - total.steps)
            total, self._error = total.then(ran), ran.error
            self.batches, self._step = self.batches + ran.steps, self._step + ran.steps
            if not ran.ended or self._leave(cursor):
                break
        return total._replace(ended=False)

    def look_ahead(self) -> None:
        """Finds out whether the last batch was the last of its pass."""
        try:
            while (cursor := self.open()) and cursor.is_at_its_end() and not self._leave(cursor):
                pass
        except Exception as error:
            self._error = error  # The next loop reports it, after the steps so far are saved.
            if not self._backend.cluster.can_leave_a_loop:
                raise

    def open(self) -> Cursor | None:
        """The cursor in hand, or the next one. None if the data has run out."""
        if self._cursor is None and not self._has_ended:
            self._cursor, self._opened_at = self.source.open(), self.batches
        return self._cursor

    def get_state(self, at_a_hang: int | None) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The notes that `restore` needs, and the files of a bookmark if there is one.

        Args:
            at_a_hang: `batches`, if a call is waiting on the cursor, which is then left alone.
        """
        place = self.place
        is_there = at_a_hang is None and self.batches == place.batches and not self._error
        place = place if at_a_hang is None else dataclasses.replace(place, batches=at_a_hang)
        if self._error:
            self.source.forget()  # A bookmark may hold the bad record, which is about to be mended.
        notes, files = self.source.get_state(place, self.open if is_there else None)
        step = self._step + place.batches - self.place.batches
        return {"step": step, "data": {**notes, "place": dataclasses.asdict(place)}}, files

    def restore(self, stored: Stored) -> None:
        """Takes on what `get_state` gave, once. Format 1 has only the step, and one stream."""
        if self._has_moved:
            return
        data = stored.notes.get("data", {})
        self._place = Place(**data.get("place", {}))
        self._step = stored.notes.get("step", self._place.batches)
        if self._is_a_function or not data:
            self._place = Place(batches=self._step)
        files = stored.private(self.source.bookmark_files)
        [all_have_them] = self._agree([len(files) == len(self.source.bookmark_files)])
        self.source.set_state(data, files if all_have_them else {})
        self.move_to_its_place()

    def forget_the_place(self) -> None:
        """Lets `restore` come again, in a job that goes back."""
        self._close_the_cursor()
        if not self.source.can_go_back:
            vars(self).pop("source").close()
            self._backend.inputs.start_over()
        self.batches, self._error = 0, None
        self._has_moved = self._has_ended = self._is_in_a_later_pass = False

    def skip(self, count: int) -> None:
        self._skip(count, self._step + count)
        self._step += count

    def move_to_its_place(self) -> None:
        """Does what can be done at once, unless it has. `replay` does the rest."""
        if not self._has_moved:
            self._has_moved = True
            self._fit_the_data()
            self.source.move_to(self._place)

    def replay(self, step: int) -> Iterator[int]:
        """Reads up to the place, just as training did, and yields how far of `step` that is."""
        self.batches = self.source.batches_behind()
        whole = left = self._place.batches - self.batches
        is_worth_a_word = whole > 1
        count, reported = 1.0, self._clock.now()
        if is_worth_a_word:
            yield 0
        while left:
            wanted, began = min(int(count), left), self._clock.now()
            self._skip(wanted, step)
            left, now = left - wanted, self._clock.now()
            fits = _REPLAY_SECS * wanted / max(now - began, 1e-6)
            count, is_early = self._agree(
                [max(1, int(min(fits, 4 * count))), now - reported < _REPLAY_SECS]
            )
            if is_worth_a_word and not (is_early and left):
                reported = now
                # What was skipped counts as passed. Smaller batches can outnumber the steps.
                yield max(1, step - left * min(step, whole) // whole)

    def restart(self) -> bool:
        """Opens a fresh pass, and returns whether the data had a place to lose."""
        self.move_to_its_place()
        source = self.source
        if self._place.batches and source.facts.is_replayed:
            self._close_the_cursor()
            self._has_ended = self._is_in_a_later_pass = False
            self._place = self._place.at_a_fresh_pass(self.steps_per_epoch)
            source.forget()
            source.move_to(self._place)
        self.batches = self._place.batches
        return source.facts.is_replayed

    def settings(self) -> dict[str, Any]:
        """A replay that has not reached the place cannot tell of the batch there."""
        is_short = self.source.facts.is_replayed and self.batches < self._place.batches
        return self.source.settings(Place() if is_short else self.place)

    def caveats(self) -> list[str]:
        return [*self._caveats, *self.source.caveats()]

    def close(self) -> None:
        self._close_the_cursor()
        if "source" in vars(self):
            self.source.close()

    def _close_the_cursor(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor = None

    def _skip(self, count: int, step: int) -> None:
        while count:
            if not (cursor := self.open()):
                raise UsageError(
                    f"train: the data ends after {self.batches:,} batches, before the checkpoint's "
                    f"step {step:,}. Expected the data that the run began with."
                )
            skipped = cursor.skip(count)
            self.batches += skipped
            if count := count - skipped:
                self._leave(cursor)

    def _leave(self, cursor: Cursor) -> bool:
        """Closes a cursor that has ended, and returns whether that showed an epoch's length."""
        self._close_the_cursor()
        if not cursor.ends_a_pass:
            return False
        is_empty = self._is_in_a_later_pass and self.batches == self._opened_at
        self._has_ended, self._is_in_a_later_pass = is_empty or not self.source.facts.repeats, True
        length = self._place.length or self.batches or None
        if self.source.facts.repeats:
            self._place = dataclasses.replace(self._place, length=length)
        if is_news := self._learns_the_epoch and length != self.steps_per_epoch:
            self.steps_per_epoch = length
        return is_news

    def _fit_the_data(self) -> None:
        """Turns the stored place into one in the data as it is now."""
        old, new = self._place, self.source.facts
        resized = _differ(old.batch_size, new.batch_size)
        # Other workers may read other files than the chief, whose fingerprint this is.
        changed = self._backend.cluster.index == 0 and (
            _differ(old.fingerprint, new.fingerprint) or _differ(old.files, new.files)
        )
        resized, changed = (value < 0 for value in self._agree([-resized, -changed]))
        if changed and not resized and self.has_begun:
            self._caveats.append(OTHER_PIPELINE)
        # A bookmark of format 2 holds places in files that may be others by now.
        if changed or resized or (new.files and not old.files):
            self.source.forget()
        is_same = not (changed or resized) and len(old.draws or ()) == len(new.draws)
        self._place = dataclasses.replace(
            self._moved(old, new, changed, resized),
            fingerprint=new.fingerprint,
            files=new.files,
            batch_size=new.batch_size,
            draws=list(old.draws or () if is_same else new.draws),
        )

    def _moved(self, old: Place, new: Facts, changed: bool, resized: bool) -> Place:
        if not (new.is_replayed or new.length):
            return Place(batches=old.batches)
        if new.length:
            if _differ(old.length, new.length):
                return old.at_the_same_share(new.length)
            return dataclasses.replace(old, length=new.length)
        if resized and new.repeats:
            self.steps_per_epoch = None if self._learns_the_epoch else self.steps_per_epoch
            return dataclasses.replace(old.at_a_fresh_pass(None), length=None)
        if resized:
            assert old.batch_size and new.batch_size
            return dataclasses.replace(old, batches=old.batches * old.batch_size // new.batch_size)
        if changed:
            kept = old.within_its_pass() if new.can_skip_passes else old
            return dataclasses.replace(kept, length=None)
        if old.draws is None and self._learns_the_epoch:  # Format 1 has only an epoch's length.
            return dataclasses.replace(old, length=old.length or self.steps_per_epoch)
        return old


def _differ(old: object, new: object) -> bool:
    return old is not None and new is not None and old != new
