"""The training data, pass after pass, and the way back to a place in it."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from budget.errors import UsageError, shown
from budget.frameworks import loaded, torch_loaders
from budget.frameworks.generators import Generators
from budget.own_loop import tree
from budget.timing.clock import Clock

END: Any = object()
_UNREAD: Any = object()
# How often a replay lets the job look at the clock and the signals.
_REPORT_SECS = 0.05
_AFTER_A_FAULT = "The data has failed within a batch, and may have drawn its random numbers twice."
_DIFFERS = (
    "The data did not give the same batch after a resume as before it, so the run is no longer "
    "exact. It has changed, or its order or its augmentation depends on something that is not "
    "saved, such as persistent workers, or a random generator that is not in `state`."
)


class Batches:
    """It reads as a bare loop would, so the data draws the same random numbers.

    Between two loops the next batch is read already. A resume reads that one again, and so can
    tell whether it has found the place. A new pass is never opened ahead, since a hook may change
    the data first.

    Attributes:
        epoch: The index of the pass that is open, or was last.
        done: How many batches that pass has handed out.
        length: How many it has in all, if that is known.
        open_secs: How long the last pass took to give its first batch.
        is_read_once: Whether the data is a generator, and so has no way back.
        error: Why there are no more batches, once a read has given `END` for that reason.
        bookmark: The data's own state from before the next batch, if it stores its place.
    """

    def __init__(self, data: Iterable[Any], generators: Generators, clock: Clock) -> None:
        if not isinstance(data, Iterable) or isinstance(data, str | Mapping):
            raise UsageError(
                "batches: expected a loader, a list or another iterable of batches, got "
                f"{shown(data)}."
            )
        self.length, self.open_secs = length_of(data), 0.0
        self.caveats: list[str] = []
        self.is_read_once = isinstance(data, Iterator) and not loaded.access(data)
        self._data, self._generators, self._clock = data, generators, clock
        self.start_over()
        generators.add(generators_of(data, "train"))

    def start_over(self) -> None:
        """As in a new job."""
        self.epoch, self.done = -1, 0
        self.bookmark: Any = None
        self.error: Exception | None = None
        self._has_failed = False
        self._pass: Iterator[Any] = iter(())
        self._next = END
        self._at_the_start: Mapping[str, Any] = {}  # The generators' states, as the pass began.
        self._before_next: Mapping[str, Any] = {}
        self._expected: int | None = None

    def mark_the_start(self) -> None:
        """For data that keeps a place of its own, and will have to go back to this one."""
        if access := loaded.access(self._data):
            with self._generators.kept():  # To tell its place, a loader opens a pass.
                self.bookmark = self._place()
                if self.bookmark is not None:
                    access.set(tree.copied(self.bookmark))

    def skip(self, count: int) -> int:
        """Reads so many batches, and returns how many there were."""
        for done in range(count):
            if self.read() is END and (self.error or self.begin_pass() is END):
                return done
        return count

    def read(self) -> Any:
        """The next batch of this pass, or `END` until `begin_pass`."""
        if (batch := self._next) is _UNREAD:
            try:
                batch = next(self._pass)
            except Exception as error:
                self._next = self._end(error, {})
                return END
        elif batch is END:
            return END
        self._next = _UNREAD
        self.done += 1
        return batch

    def begin_pass(self) -> Any:
        """Returns its first batch, or `END` if it has none."""
        began, at_the_start = self._clock.now(), self._generators.get()
        try:
            batch = next(batches := self._open(self.epoch + 1), END)
            if batch is END and self.bookmark is not None:  # The place that it stored was its end.
                batch = next(batches := self._open(self.epoch + 1), END)
        except Exception as error:
            self._generators.set(at_the_start)
            self.error = error
            return END
        if batch is END:
            self.error = self._why_empty()
            return END
        self._pass, self._at_the_start, self._next = batches, at_the_start, _UNREAD
        self.epoch, self.done, self.open_secs = self.epoch + 1, 1, self._clock.now() - began
        self._compare(batch)
        return batch

    def _end(self, error: Exception, before: Mapping[str, Any]) -> Any:
        """A read that fails may have drawn random numbers. They are given back, if that can be."""
        if not isinstance(error, StopIteration):
            self.error, self._has_failed, self.bookmark = error, True, None
            self._generators.set(before)
            self._before_next = before
        return END

    def put_back(self, batch: Any) -> None:
        """For one that was handed out, and not trained on."""
        self._next, self.done = batch, self.done - 1
        self._before_next, self.bookmark = self._generators.get(), None

    def look_ahead(self) -> None:
        if self._next is _UNREAD:
            self._before_next, self.bookmark = self._generators.get(), self._place()
            try:
                self._next = next(self._pass)
            except Exception as error:
                self._next = self._end(error, self._before_next)
        if self.is_over:
            self.bookmark = self._place() if loaded.access(self._data) and self.done else None
        elif self.length is not None and self.done >= self.length:
            self.length = None  # It was only a guess.

    @property
    def is_over(self) -> bool:
        """Whether the pass is known to have no more."""
        return self._next is END and not self._has_failed

    @property
    def is_at_the_last(self) -> bool:
        if self.length is None:
            self.look_ahead()
        return self.is_over or self.done == self.length

    def _why_empty(self) -> UsageError:
        if self.epoch < 0 or not isinstance(self._data, Iterator):
            return UsageError(
                f"batches: expected at least one batch in epoch {self.epoch + 2}, got none."
                + " A generator is used up once it is read." * isinstance(self._data, Iterator)
            )
        return UsageError(
            f"batches: the generator is used up after {self.done:,} batches, and cannot be read "
            "again. Give a list, a loader or an object whose __iter__ starts "
            "over, or end the run with max_epochs=1."
        )

    @property
    def is_shuffled(self) -> bool:
        """Whether each pass is known to take all the data in a new random order."""
        sampler = getattr(self._data, "sampler", None)
        return "RandomSampler" in type(sampler).__name__ or getattr(sampler, "shuffle", 0) is True

    @property
    def may_hold_records(self) -> bool:
        """Whether the bookmark could hold some of the data, as that of a shuffle buffer does."""
        if torch_loaders.is_loader(self._data):
            return self.length is None or loaded.access(self._data.dataset) is not None  # type: ignore[attr-defined]
        return not type(self._data).__module__.startswith("grain.")

    def get_state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "done": self.done,
            "is_over": self.is_over,
            "next": None if self._next is END else tree.checksum(self._next),
            "generators": [self._at_the_start, self._before_next, self._generators.get()],
        }

    def go_to(self, state: Mapping[str, Any], bookmark: Any) -> Iterator[int]:
        """Goes back to what `get_state` gave. It yields how many batches are still to be read."""
        at_the_start, before_next, now = state["generators"]
        self.epoch, self.done, self.bookmark = state["epoch"], state["done"], bookmark
        is_over, access = state["is_over"], loaded.access(self._data)
        torch_loaders.end_the_workers(self._data)
        if bookmark is not None and access:
            access.set(bookmark)
        if torch_loaders.is_loader(self._data) and self.epoch + is_over > 0:
            # A first opening draws a seed for persistent workers, or uses up a stored end.
            is_persistent = self._data.persistent_workers and not access  # type: ignore[attr-defined]
            if is_persistent or (is_over and bookmark is not None):
                iter(self._data)
        if not is_over:
            self._generators.set(at_the_start)
            self._at_the_start, self._pass = at_the_start, self._open(self.epoch)
            if bookmark is None:
                yield from self._skip(self.done)
            elif not access and (of_the_pass := loaded.access(self._pass)):
                of_the_pass.set(bookmark)
            self._generators.set(before_next or now)
            self._before_next, self._expected = self._generators.get(), state["next"]
            self._next = next(self._pass, END)
            self._compare(self._next)
            has_drawn = tree.checksum(self._generators.get()) != tree.checksum(self._before_next)
            if has_drawn and not before_next:
                self.caveats.append(_AFTER_A_FAULT)
        if is_over or state["next"] is not None:
            self._generators.set(now)
        if is_over and self.done and not (access or isinstance(self._data, Iterator)):
            # Data with a state of its own does not begin the same way twice.
            with self._generators.kept():
                self._expected = tree.checksum(next(self._open(self.epoch + 1), END))

    def restart(self, state: Mapping[str, Any]) -> None:
        """Takes on the generators, and leaves the rest of the pass out."""
        self.epoch, self.done, self._next, self.bookmark = state["epoch"], 0, END, None
        self._generators.set(state["generators"][-1])

    def _open(self, epoch: int) -> Iterator[Any]:
        for part in _parts_of(self._data).values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        batches, self.length = iter(self._data), length_of(self._data)
        return batches

    def _skip(self, count: int) -> Iterator[int]:
        if indices := torch_loaders.indices_of(self._pass):
            collections.deque(itertools.islice(indices, count), maxlen=0)
            return
        report_at = self._clock.now()
        for left in range(count, 0, -1):
            if self._clock.now() >= report_at:
                yield left
                report_at = self._clock.now() + _REPORT_SECS
            next(self._pass, END)

    def _place(self) -> Any:
        access = loaded.access(self._data) or loaded.access(self._pass)
        with contextlib.suppress(UsageError):  # It cannot be stored, so the pass is read again.
            # A copy, since the data may go on to change what it gave.
            return access and tree.copied(access.get())
        return None

    def _compare(self, batch: Any) -> None:
        if self._expected is not None and self._expected != tree.checksum(batch):
            self.caveats.append(_DIFFERS)
        self._expected = None


def length_of(data: Any) -> int | None:
    """That of an iterable dataset's loader is a guess, which its workers may prove wrong."""
    if torch_loaders.is_over_a_stream(data):
        return None
    try:
        return len(data) or None
    except TypeError:
        return None


def generators_of(data: Any, name: str) -> dict[str, Any]:
    parts = _parts_of(data).items()
    return {f"{name} {at}": getattr(part, "generator", None) for at, part in parts}


def _parts_of(data: Any) -> dict[str, Any]:
    """A loader, its samplers and its dataset, each once."""
    batch_sampler = getattr(data, "batch_sampler", None)
    parts = {"loader": data, "batch sampler": batch_sampler}
    parts |= {name: getattr(data, name, None) for name in ("sampler", "dataset")}
    parts["inner sampler"] = getattr(batch_sampler, "sampler", None)
    return dict({id(part): (at, part) for at, part in parts.items()}.values())
