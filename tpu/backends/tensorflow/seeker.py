"""Stores the place in the training data, and finds the cheapest exact way back to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from budget.errors import first_line
from budget.log import logger
from budget.runner import Checksum
from budget.timing.clock import Clock
from tpu.backends.tensorflow import bookmark
from tpu.backends.tensorflow.bookmark import Bookmark, Bookmarks
from tpu.backends.tensorflow.feed import Feed
from tpu.backends.tensorflow.program import Program
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.source import Source
from tpu.data.place import OTHER_PIPELINE, Place, ends_too_soon
from tpu.data.stream import other_batch

# A replay reports, and can be stopped, about this often.
_REPLAY_SECS = 0.25


class Seeker:
    """Goes back by a bookmark, or else past whole passes, and replays whatever is left.

    Args:
        may_bookmark: Whether a checkpoint may hold an iterator, with the records in its buffers.

    Attributes:
        caveats: Says so if the data is not what the checkpoint was made on.
    """

    def __init__(
        self,
        source: Source,
        feed: Feed,
        program: Program,
        replicas: Replicas,
        clock: Clock,
        *,
        may_bookmark: bool,
    ) -> None:
        self.caveats: list[str] = []
        self._source = source
        self._feed = feed
        self._program = program
        self._replicas = replicas
        self._clock = clock
        self._place = Place()
        self._bookmarks = Bookmarks()
        self._has_arrived = False
        self._may_bookmark = may_bookmark

    def mark(self, batches_at_hang: int | None = None) -> tuple[dict[str, Any], Bookmark | None]:
        """The notes that `restore` needs, and a bookmark to write beside them if there is one.

        Args:
            batches_at_hang: The place, if a call is waiting on the iterator, which is left alone.
        """
        feed, bookmarks, place = self._feed, self._bookmarks, self._place
        may_read = self._has_arrived and feed.batches and batches_at_hang is None
        if self._has_arrived:
            batches = feed.batches if batches_at_hang is None else batches_at_hang
            place = dataclasses.replace(place, batches=batches, length=feed.length)
        if feed.error or not self._may_bookmark:
            bookmarks.newest = None  # It may hold the bad record, which is about to be mended.
        elif may_read and self._wants_bookmarks and (cursor := feed.open()):
            bookmarks.take(cursor, feed.spot, self._source.pipeline.generators)
        notes = {
            "place": dataclasses.asdict(place),
            "bookmark": bookmarks.newest.notes if bookmarks.newest else None,
            "is_too_large": bookmarks.are_too_large,
            "stream": self._source.data.get_state(self._first(place, place.batches)),
        }
        return notes, bookmarks.newest

    def settings(self) -> dict[str, Checksum]:
        """What tells the data from other data. A run that is over has not opened it."""
        source, place = self._source, self._place
        done = self._first(place, self._feed.batches if self._has_arrived else place.batches)
        if not source.data.is_native:
            return source.data.setting(done, is_open=self._has_arrived)
        if source.hides_its_data and not (self._has_arrived or source.first_mark):
            source.sample(most=1)
        first = Checksum(
            source.first_mark, other_batch(0), f"{place.origin} {source.pipeline.fingerprint}"
        )
        return {**source.pipeline.setting(), "a batch": first}

    def restore(self, folder: str, notes: Mapping[str, Any] | None, step: int) -> None:
        """Takes on what `mark` gave. Format 1 has no notes, and one stream."""
        self._place = Place(**notes["place"]) if notes else Place(batches=step)
        if notes:
            self._source.data.set_state(notes.get("stream"))
            self._bookmarks.are_too_large = notes["is_too_large"]
            self._bookmarks.newest = notes["bookmark"] and Bookmark.read(folder, notes["bookmark"])

    def seek(self, step: int) -> Iterator[int]:
        """Opens the data at its place. While it replays, it yields how far of `step` it is."""
        self._fit_the_data()
        place, mark = self._place, self._bookmarks.newest
        start = place.within_its_pass() if self._source.can_skip_passes else place
        if not self._source.is_replayed:
            start = dataclasses.replace(place, batches=0)
        self._open(start.origin, place.batches - start.batches)
        if mark and not (place.batches - mark.spot.batches <= start.batches and self._go_to(mark)):
            self._bookmarks.newest = None
        yield from self._replay(place.batches - self._feed.batches, step)
        self._has_arrived = True

    def restart(self) -> bool:
        """Opens a fresh pass, and returns whether the data had a place to lose."""
        self._fit_the_data()
        if self._place.batches and self._source.is_replayed:
            self._place = self._place.at_a_fresh_pass(self._source.steps_per_epoch)
        self._bookmarks.newest = None
        self._open(self._place.origin, self._place.batches)
        self._has_arrived = True
        return self._source.is_replayed

    @property
    def _wants_bookmarks(self) -> bool:
        source = self._source
        return source.takes_bookmarks and source.pipeline.buffer_bytes <= bookmark.MAX_BYTES

    def _fit_the_data(self) -> None:
        """Turns the stored place into one in the data as it is now."""
        source, old, new = self._source, self._place, self._source.pipeline
        resized = _differ(old.batch_size, new.batch_size)
        # Other workers may read other files than the chief, whose fingerprint this is.
        changed = self._replicas.is_chief and old.is_of_other_data(new.fingerprint, new.files)
        resized, changed = (value < 0 for value in self._replicas.agree([-resized, -changed]))
        if changed and not resized and source.first_step:
            self.caveats.append(OTHER_PIPELINE)
        if new.files and not old.files:  # An iterator holds places in files, which may be others.
            self._bookmarks.newest = None
        if changed or resized:
            self._bookmarks = Bookmarks()
            self._program.batch_size = None
        found = [generator.found_at for generator in new.generators]
        is_same = not (changed or resized) and len(old.draws or ()) == len(found)
        self._place = dataclasses.replace(
            self._moved(old, changed, resized),
            fingerprint=new.fingerprint,
            files=new.files,
            batch_size=new.batch_size,
            draws=old.draws if is_same else found,
        )

    def _moved(self, old: Place, changed: bool, resized: bool) -> Place:
        source = self._source
        if not (source.is_replayed or source.pass_length):
            return Place() if source.data.is_a_function else Place(batches=old.batches)
        if source.pass_length:
            if _differ(old.length, source.pass_length):
                return old.at_the_same_share(source.pass_length)
            return dataclasses.replace(old, length=source.pass_length)
        if resized and source.repeats:
            source.forget_the_epoch()
            return dataclasses.replace(old.at_a_fresh_pass(None), length=None)
        if resized:
            assert old.batch_size and source.pipeline.batch_size
            examples = old.batches * old.batch_size
            return dataclasses.replace(old, batches=examples // source.pipeline.batch_size)
        if changed:
            kept = old.within_its_pass() if source.can_skip_passes else old
            return dataclasses.replace(kept, length=None)
        if old.draws is None:  # Format 1 has the length only as that of an epoch.
            return dataclasses.replace(old, length=source.learned_epoch)
        return old

    def _open(self, origin: int, batches: int) -> None:
        """Opens the pass `origin`, as the place of so many batches."""
        self._close()
        first = 0 if self._source.is_replayed else self._first(self._place, batches)
        self._source.begin([draws + origin for draws in self._place.draws or ()], first)
        self._program.inspect_data()
        self._feed.length = self._place.length
        self._feed.begin(batches)

    def _first(self, place: Place, batches: int) -> int:
        """The number that the data itself has for the batch after so many of the stream's."""
        return place.origin * (self._source.data.length or 0) + batches

    def _close(self) -> None:
        for cursor in self._feed.close():
            if self._source.pipeline.generators:  # Until it is freed, it may draw from them.
                cursor.wait_for_release(None)

    def _go_to(self, mark: Bookmark) -> bool:
        """Tries a bookmark. If it does not serve, the feed is left as it was."""
        source, feed, start = self._source, self._feed, self._feed.batches
        if not (source.takes_bookmarks and self._program.take_on(mark.spot.block_length)):
            return False
        feed.begin(mark.spot.batches, in_first_pass=mark.spot.in_first_pass)
        cursor = feed.open()
        assert cursor
        try:
            mark.put_into(cursor, source.pipeline.generators)
            cursor.peek()  # It may hold a bad record that has been mended since.
        except tf.errors.OpError as error:
            cause = first_line(error.message)
            logger.warning("The iterator's stored state is not used: %s", cause[:200])
            self._close()
            source.rewind()
            feed.begin(start)
            return False
        return True

    def _replay(self, batches: int, step: int) -> Iterator[int]:
        left, count, reported = batches, 1.0, self._clock.now()
        if left:
            yield 0
        while left:
            wanted, began = min(int(count), left), self._clock.now()
            if self._feed.skip(wanted) < wanted:
                raise ends_too_soon(self._feed.batches, step)
            left, now = left - wanted, self._clock.now()
            fits = _REPLAY_SECS * wanted / max(now - began, 1e-6)
            count, early = self._replicas.agree(
                [max(1, int(min(fits, 4 * count))), now - reported < _REPLAY_SECS]
            )
            if not (early and left):
                reported = now
                # What was skipped counts as passed. Smaller batches can outnumber the steps.
                yield max(1, step - left * min(step, batches) // batches)


def _differ(old: object, new: object) -> bool:
    return old is not None and new is not None and old != new
