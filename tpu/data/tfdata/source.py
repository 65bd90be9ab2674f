"""A dataset as a source. It goes back to a place by a bookmark, or else past whole passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from budget.errors import UsageError, first_line
from budget.log import logger
from budget.runner import Checksum
from tpu.data import checksums
from tpu.data.inputs import empty_dataset
from tpu.data.source import ENDS_EARLY, Facts, Place, Source
from tpu.data.stream import other_batch
from tpu.data.tfdata import bookmark
from tpu.data.tfdata.bookmark import Bookmark, Bookmarks, Spot
from tpu.data.tfdata.cursor import Cursor
from tpu.data.tfdata.graph import runs_python, static_batch_size
from tpu.data.tfdata.pipeline import Pipeline
from tpu.data.tfdata.reading import Reading
from tpu.data.tfdata.repeatability import Shared


class DatasetSource(Source):
    """What the pipeline's operations show decides which ways back there are.

    Args:
        validation: The validation sets, of any kind.
        is_replayed: False for a dataset that a function has made to begin at the job's first step.
        is_one_early: Whether that dataset begins with the last batch that was trained on instead.
    """

    bookmark_files: Sequence[str] = bookmark.FILES
    can_go_back = True

    def __init__(
        self,
        reading: Reading,
        validation: Iterable[Any],
        *,
        is_replayed: bool,
        may_store_records: bool,
        is_one_early: bool = False,
    ) -> None:
        self.reading = reading
        self._shared = Shared(reading.dataset, validation)
        self.pipeline = pipeline = Pipeline.of(reading.dataset, is_replayed=is_replayed)
        length = reading.length if is_replayed and reading.length > 0 else None
        self.facts = Facts(
            epoch=length,
            length=length,
            repeats=reading.repeats,
            is_replayed=is_replayed,
            can_skip_passes=pipeline.is_skippable,
            is_fair=pipeline.is_fair,
            batch_size=pipeline.batch_size,
            fingerprint=pipeline.fingerprint,
            files=pipeline.files,
            draws=[generator.found_at for generator in pipeline.generators],
        )
        # A distributed iterator's state cannot be stored.
        self._is_storable = pipeline.is_storable and reading.is_local
        self._may_bookmark = may_store_records and pipeline.buffer_bytes <= bookmark.MAX_BYTES
        # Of data that Python or a function makes, only a look at a batch can show a change.
        can_look = reading.is_local and not pipeline.caveats
        self._hides_its_data = can_look and is_replayed and runs_python(reading.dataset)
        reading.keeps_the_last = can_look and not pipeline.is_storable
        self._first_batch, self._is_one_early = Checksum(None, ""), is_one_early
        self._bookmarks = Bookmarks()
        self._start = self._goal = 0
        self._restored: Cursor | None = None
        self._begin(list(self.facts.draws))

    def move_to(self, place: Place) -> None:
        start = place.within_its_pass() if self.facts.can_skip_passes else place
        self._goal, self.reading.is_at_the_start = place.batches, not place.batches
        self._start = place.batches - start.batches * self.facts.is_replayed
        draws = [count + start.origin for count in place.draws or ()]
        if draws != self._draws or self.reading.has_opened:
            self._begin(draws)

    def batches_behind(self) -> int:
        self._look_at_the_first_batch()
        mark = self._bookmarks.newest
        if mark and self._start <= mark.spot.batches <= self._goal and self._go_to(mark):
            return mark.spot.batches
        self._bookmarks.newest = None
        return self._start

    def open(self) -> Any:
        self._pass_the_early_batch()
        cursor, self._restored = self._restored, None
        return cursor or self.reading.open()

    def get_state(
        self, place: Place, cursor: Callable[[], Any] | None
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        bookmarks, reading = self._bookmarks, self.reading
        is_wanted = self._is_storable and self._may_bookmark
        if is_wanted and place.batches and cursor and (in_hand := cursor()):
            spot = Spot(place.batches, reading.is_in_first_pass, reading.block_length)
            bookmarks.take(in_hand, spot, self.pipeline.generators)
        mark = bookmarks.newest if is_wanted else None
        notes = {"bookmark": mark and mark.notes, "is_too_large": bookmarks.are_too_large}
        return notes, dict(zip(bookmark.FILES, mark.files, strict=True)) if mark else {}

    def set_state(self, notes: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        self._bookmarks.are_too_large = notes.get("is_too_large", False)
        if "is_too_large" in notes and notes["bookmark"]:
            self._bookmarks.newest = Bookmark.read(notes["bookmark"], files)

    def forget(self) -> None:
        self._bookmarks = Bookmarks()

    def settings(self, place: Place) -> dict[str, Any]:
        self._look_at_the_first_batch()
        size = static_batch_size(self.reading.dataset.element_spec) or self.pipeline.batch_size
        batches = {"a batch": self._first_batch, "the last batch": self._last_batch(place)}
        return {"batch_size": size, **self.pipeline.setting(), **batches}

    def caveats(self) -> list[str]:
        return [*self.pipeline.caveats, *self._shared.caveats()]

    def close(self) -> None:
        self.reading.close()

    def _begin(self, draws: list[int]) -> None:
        """Makes the first pass the one that follows so many draws of each generator."""
        self._draws, self._restored = draws, None
        self.reading.begin(self._rewind if self._is_storable else None)
        self._rewind()

    def _rewind(self) -> None:
        for generator, draws in zip(self.pipeline.generators, self._draws, strict=True):
            self.reading.wait_for_release()
            generator.draws = draws

    def _look_at_the_first_batch(self) -> None:
        if not self._hides_its_data or self._first_batch.value or self.reading.has_opened:
            return
        for batch in self.reading.sample(most=1).batches[:1]:
            mark = checksums.of_arrays(_arrays_of(batch))
            given = f"{self._draws} {self.pipeline.fingerprint}"
            self._first_batch = Checksum(f"{mark:x}", other_batch(0), given)

    def _pass_the_early_batch(self) -> None:
        if self._is_one_early:
            self._is_one_early, self._restored = False, self.reading.open()
            if not (self._restored and self._restored.skip(1)):
                raise UsageError(ENDS_EARLY)

    def _last_batch(self, place: Place) -> Checksum:
        self._pass_the_early_batch()
        batch = self.reading.last_batch if self.reading.keeps_the_last and place.batches else None
        mark = None if batch is None else f"{checksums.of_a_batch(_arrays_of(batch)):x}"
        given = f"{place.origin} {place.batches} {self.facts.batch_size} {self.facts.fingerprint}"
        return Checksum(mark, other_batch(place.batches - 1), given)

    def _go_to(self, mark: Bookmark) -> bool:
        """Tries a bookmark. If it does not serve, the data is left as it was."""
        if not (self._is_storable and self.reading.stack_as(mark.spot.block_length)):
            return False
        self._restored = cursor = self.reading.open(in_first_pass=mark.spot.in_first_pass)
        assert cursor
        try:
            mark.put_into(cursor, self.pipeline.generators)
            cursor.peek()  # It may hold a bad record that has been mended since.
        except tf.errors.OpError as error:
            cause = first_line(error.message)
            logger.warning("The iterator's stored state is not used: %s", cause[:200])
            self._begin(self._draws)
            return False
        return True


def _arrays_of(batch: Any) -> list[np.ndarray]:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return [np.atleast_1d(leaf.numpy()) for leaf in leaves if leaf is not None]


def require_dataset(name: str, dataset: object) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise UsageError(
            f"{name}: expected a batched tf.data.Dataset, got {type(dataset).__name__}."
        )
    if dataset.cardinality() == 0:
        raise empty_dataset(name)
    specs = [
        spec for spec in tf.nest.flatten(dataset.element_spec) if isinstance(spec, tf.TensorSpec)
    ]
    leading = {spec.shape[0] for spec in specs if spec.shape.rank}
    if any(spec.shape.rank == 0 for spec in specs) and None not in leading and len(specs) <= 2:
        raise UsageError(
            f"{name}: expected batches, got single examples with shapes "
            f"{[str(spec.shape) for spec in specs]}. Call .batch(32) on the dataset."
        )


def require_finite(name: str, dataset: tf.data.Dataset) -> None:
    require_dataset(name, dataset)
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UsageError(f"{name}: expected a finite dataset, got an endless one.")
