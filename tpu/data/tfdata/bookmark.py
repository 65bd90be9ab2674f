"""An iterator's state as a file of a checkpoint, so that a resume need not replay."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from budget.log import logger
from tpu.data.tfdata.cursor import Cursor, get_state, set_state
from tpu.data.tfdata.shuffles import Generator

MAX_BYTES = 64 << 20
# A state can be had only once the pipeline's threads have finished the element in hand.
WAIT_SECS = 2.0
_PREFIX = "iterator"
FILES = (f"{_PREFIX}.index", f"{_PREFIX}.data-00000-of-00001")
_TENSORS = {"tensor_names": ["iterator", "item"], "shape_and_slices": ["", ""]}


@dataclasses.dataclass(frozen=True)
class Spot:
    """Where in the stream a cursor stands, and what it reads.

    Attributes:
        batches: As in `Place`.
        in_first_pass: Which of the stream's two iterators it is.
        block_length: How many batches make an item, or None if they are not stacked.
    """

    batches: int
    in_first_pass: bool
    block_length: int | None


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """All that a cursor holds: its iterator with what that has read ahead, and the item in hand.

    Attributes:
        offset: The cursor's.
        draws: Those of the dataset's generators at the same moment.
        files: The contents of `FILES`.
    """

    spot: Spot
    offset: int
    draws: list[int]
    files: list[bytes]

    def put_into(self, cursor: Cursor, generators: Sequence[Generator]) -> None:
        """Moves a new cursor here. Its pipeline must not have started to read."""
        # TensorFlow would take a `[` in the checkpoint's own path for a pattern.
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in zip(FILES, self.files, strict=True):
                Path(scratch, name).write_bytes(content)
            state, item = tf.raw_ops.RestoreV2(
                prefix=os.path.join(scratch, _PREFIX), dtypes=[tf.variant] * 2, **_TENSORS
            )
        set_state(cursor.items, state)
        cursor.item = tf.nest.pack_sequence_as(cursor.item, [item], expand_composites=True)
        cursor.offset = tf.constant(self.offset)
        for generator, draws in zip(generators, self.draws, strict=True):
            generator.draws = draws

    @property
    def notes(self) -> dict[str, Any]:
        """What `read` needs beside the files."""
        where = {"spot": dataclasses.asdict(self.spot), "offset": self.offset, "draws": self.draws}
        return {**where, "checksum": self._checksum(), "tensorflow": tf.__version__}

    @classmethod
    def read(cls, notes: Mapping[str, Any], found: Mapping[str, bytes]) -> Bookmark | None:
        """None if it cannot be trusted. A replay then comes to the same place."""
        if notes["tensorflow"] != tf.__version__:
            return None
        files = [found.get(name, b"") for name in FILES]
        bookmark = cls(Spot(**notes["spot"]), notes["offset"], notes["draws"], files)
        if bookmark._checksum() == notes["checksum"]:
            return bookmark
        logger.warning("The iterator's state is damaged or out of reach, and is not used.")
        return None

    def _checksum(self) -> str:
        digest = hashlib.sha256(repr((self.spot, self.offset, self.draws)).encode())
        for content in self.files:
            digest.update(content)
        return digest.hexdigest()


class Bookmarks:
    """Takes bookmarks, and keeps the newest: if another cannot be had, a replay starts from it.

    Attributes:
        are_too_large: Whether one was over `MAX_BYTES`. No other is then tried in this run.
    """

    def __init__(self) -> None:
        self.newest: Bookmark | None = None
        self.are_too_large = False
        self._reader: threading.Thread | None = None

    def take(self, cursor: Cursor, spot: Spot, generators: Sequence[Generator]) -> None:
        is_blocked = self._reader and self._reader.is_alive()
        if self.are_too_large or is_blocked or (self.newest and self.newest.spot == spot):
            return
        answer: list[tuple[tf.Tensor, list[int]]] = []
        self._reader = threading.Thread(
            target=_read_state, args=(cursor.items, generators, answer), daemon=True
        )
        self._reader.start()
        self._reader.join(WAIT_SECS)
        if not answer:
            return
        [(state, draws)] = answer
        [item] = tf.nest.flatten(cursor.item, expand_composites=True)
        # With no room for the scratch files, the checkpoint does without a new bookmark.
        with contextlib.suppress(tf.errors.OpError), tempfile.TemporaryDirectory() as scratch:
            prefix = os.path.join(scratch, _PREFIX)
            tf.raw_ops.SaveV2(prefix=prefix, tensors=[state, item], **_TENSORS)
            paths = [Path(scratch, name) for name in FILES]
            self.are_too_large = sum(path.stat().st_size for path in paths) > MAX_BYTES
            if not self.are_too_large:
                files = [path.read_bytes() for path in paths]
                self.newest = Bookmark(spot, int(cursor.offset), draws, files)


def _read_state(
    iterator: tf.data.Iterator,
    generators: Sequence[Generator],
    answer: list[tuple[tf.Tensor, list[int]]],
) -> None:
    """Until its queues are full, the pipeline reads on, and may open a pass between two looks."""
    try:
        while not answer:
            draws = [generator.draws for generator in generators]
            state = get_state(iterator)
            if draws == [generator.draws for generator in generators]:
                answer.append((state, draws))
    except tf.errors.OpError as error:  # Some kinds of dataset cannot be saved.
        logger.debug("The iterator has no state to store: %s", error.message)
