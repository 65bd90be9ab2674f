"""Where a run is in its training data, as a checkpoint's notes have it."""

from __future__ import annotations

import dataclasses

from budget.errors import UsageError

OTHER_PIPELINE = (
    "The input pipeline is not the one that the checkpoint was made with: its code, arrays, seeds "
    "or files differ."
)


def ends_too_soon(batches: int, step: int) -> UsageError:
    return UsageError(
        f"train: the data ends after {batches:,} batches, before the checkpoint's step {step:,}. "
        "Expected the data that the run began with."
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

    def is_of_other_data(self, fingerprint: str | None, files: str | None) -> bool:
        pairs = (self.fingerprint, fingerprint), (self.files, files)
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)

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
