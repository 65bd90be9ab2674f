"""What the feed knows of any training data: a source of batches, and a place in them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

OTHER_PIPELINE = (
    "The input pipeline is not the one that the checkpoint was made with: its code, arrays, seeds "
    "or files differ."
)
ENDS_EARLY = (
    "train: the function gives no batch for the last step that was trained on. Expected the data "
    "that the run began with."
)


@dataclasses.dataclass(frozen=True)
class Place:
    """A stream is one first pass and all passes after it. A run begins one, and so does a restart.

    Attributes:
        batches: How many of the stream's batches have been trained on.
        origin: The pass whose shuffle order the stream began with.
        length: The batches in a pass, once that is known.
        fingerprint, files: Of the pipeline that gave the batches, and of what its files held.
        batch_size: Theirs, if it is known.
        draws: For each shuffle, how many orders it had given before the run began.
    """

    batches: int = 0
    origin: int = 0
    length: int | None = None
    fingerprint: str | None = None
    files: str | None = None
    batch_size: int | None = None
    draws: list[int] | None = None

    def within_its_pass(self) -> Place:
        """The same place, in a stream that begins with the pass that it lies in."""
        passes, batches = divmod(self.batches, self.length) if self.length else (0, self.batches)
        return dataclasses.replace(self, batches=batches, origin=self.origin + passes)

    def at_the_same_share(self, length: int) -> Place:
        """As far into the same pass, now that a pass has this length."""
        assert self.length
        place = self.within_its_pass()
        batches = place.batches * length // self.length
        return dataclasses.replace(place, batches=batches, length=length)

    def at_a_fresh_pass(self, steps_per_epoch: int | None) -> Place:
        """The start of a pass whose order no earlier one had."""
        passes = self.batches // (self.length or steps_per_epoch or self.batches + 1)
        return dataclasses.replace(self, batches=0, origin=self.origin + passes + 1)


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a source before it is read. The defaults are those of a function.

    Attributes:
        epoch: The steps in an epoch, unless the user says otherwise.
        length: The steps in a pass.
        repeats: Whether it is one pass, which others follow.
        is_replayed: Whether a way back to a place may have to read earlier batches again.
        can_skip_passes: Whether it can begin at any pass.
        is_fair: Whether each pass shuffles all the examples anew.
        batch_size, fingerprint, files, draws: As in `Place`, for a run that would begin now.
    """

    epoch: int | None = None
    length: int | None = None
    repeats: bool = False
    is_replayed: bool = False
    can_skip_passes: bool = False
    is_fair: bool = False
    batch_size: int | None = None
    fingerprint: str | None = None
    files: str | None = None
    draws: Sequence[int] = ()


class Cursor(Protocol):
    """A stretch of batches that is open. Only its back end can take them out of it.

    Attributes:
        ends_a_pass: Whether its end is that of a pass.
    """

    ends_a_pass: bool = True

    def skip(self, count: int) -> int:
        """Drops so many batches, and returns how many of them there were."""

    def is_at_its_end(self) -> bool:
        """It waits for the next batch, and keeps that."""

    def close(self) -> None: ...


class Source(Protocol):
    """The training batches. `Stream` has those that Python makes, `DatasetSource` a dataset's.

    A bookmark is an iterator's own state. It may hold records of the data.

    Attributes:
        can_go_back: Whether `move_to` may come after batches were read. Else a new one is made.
    """

    facts: Facts
    can_go_back: bool = False

    @property
    def bookmark_files(self) -> Sequence[str]:
        """The names of the files in which a checkpoint keeps one."""

    def move_to(self, place: Place) -> None:
        """Sets the data as near before `place` as it can be set at once."""

    def batches_behind(self) -> int:
        """How many then lie before its first cursor. It may go nearer, now that the form is set."""

    def open(self) -> Any:
        """The next `Cursor`, or None if the data has no more."""

    def get_state(
        self, place: Place, cursor: Callable[[], Any] | None
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The notes that a checkpoint keeps beside the place, and the files of a bookmark.

        Args:
            cursor: Gives the cursor that stands there. None if that must be left alone.
        """

    def set_state(self, notes: Mapping[str, Any], files: Mapping[str, bytes]) -> None: ...

    def forget(self) -> None:
        """Drops a bookmark that may hold what was read ahead of other data, or of a bad record."""
        return

    def settings(self, place: Place) -> dict[str, Any]:
        """What tells it from other data, even in a job that trains no further."""

    def caveats(self) -> list[str]: ...

    def close(self) -> None:
        return
