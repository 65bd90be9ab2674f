"""The training batches, pass after pass, and the way back to a place in them."""

from __future__ import annotations

import dataclasses
import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from budget.timing.clock import Clock
from tpu.backends.jax import batches, readers
from tpu.backends.jax.batches import Ahead, Rows
from tpu.backends.jax.devices import Devices
from tpu.data.arrays import Arrays
from tpu.data.inputs import Inputs, empty_dataset
from tpu.data.iterables import Iterated
from tpu.data.order import Order
from tpu.data.place import OTHER_PIPELINE, Place, ends_too_soon
from tpu.data.stream import Stream
from tpu.keras import internals

# A replay reports, and can be stopped, about this often.
_REPLAY_SECS = 0.25
_RELEASE_SECS = 60.0


class Feed:
    """A `Source` for the executor. It pauses where a first pass shows how long an epoch is.

    Attributes:
        arrays: The examples on the device, if they fit. The batches are then row numbers.
        has_ended: Whether the data has run out for good.
    """

    def __init__(self, inputs: Inputs, steps_per_epoch: int | None, devices: Devices) -> None:
        self._inputs, self._devices, self._given_epoch = inputs, devices, steps_per_epoch
        self._reader, self._passes = reader, passes = readers.reader_of(
            "train", inputs.train, inputs.rules
        )
        self._stacks = None if inputs.preprocess else passes
        seed = internals.global_seed()
        order = Order.shuffled(seed, devices.agree) if inputs.shuffle else Order()
        self._stream = Stream(reader, order)
        self._is_replayed = isinstance(reader, Iterated)
        self._length = passes.length if passes else reader.length
        self._repeats = bool(self._length) or (
            self._is_replayed and not (passes and passes.is_endless)
        )
        self.arrays: Any = None
        if isinstance(reader, Arrays) and reader.fit_a_device and not inputs.preprocess:
            held = batches.for_the_device("train", reader.take(slice(None)))
            self.arrays = jax.tree.map(lambda one: devices.copy(one, devices.replicated), held)
        self.has_ended = False
        self._pass: Ahead | Rows | None = None
        self._caveats = list(passes.pipeline.caveats) if passes else []
        self._shared = passes.shared(inputs.validation.values()) if passes else None
        self._stored_epoch: int | None = None
        self._bookmark: Any = None
        self._place = self._fitted(Place())
        self._begin()

    @property
    def has_epochs(self) -> bool:
        return bool(self._given_epoch) or self._repeats

    @property
    def steps_per_epoch(self) -> int | None:
        return self._given_epoch or self._place.length or self._stored_epoch

    @steps_per_epoch.setter
    def steps_per_epoch(self, steps: int | None) -> None:
        """It holds until a pass has shown its length."""
        self._stored_epoch = steps

    @property
    def has_fair_passes(self) -> bool:
        return bool(self._passes and self._passes.pipeline.is_fair)

    def settings(self) -> dict[str, Any]:
        if isinstance(self._reader, Arrays):
            return {"batch_size": self._reader.batch_size}
        read = self._stream.setting(self._done)
        if not self._passes:
            return {"batch_size": None, **read}
        pipeline = self._passes.pipeline
        read = {} if pipeline.is_skippable or pipeline.caveats else read
        return {"batch_size": pipeline.batch_size, **pipeline.setting(), **read}

    @property
    def _done(self) -> int:
        return max(self._reached, self._place.batches)

    @property
    def caveats(self) -> list[str]:
        shared = self._shared.caveats() if self._shared else []
        return [*self._caveats, *shared, *self._stream.caveats]

    @property
    def is_ready(self) -> bool:
        return bool(self._pass and self._pass.is_ready)

    def head(self, stop: threading.Event) -> Any:
        while not self.has_ended:
            self._pass = self._pass or self._open()
            if (batch := self._pass.head(stop)) is not None or not self._pass.is_over:
                return batch
            epoch, self._pass = self.steps_per_epoch, None
            self.has_ended = self._reached == self._opened_at or not self._repeats
            if self._repeats and self._reached and not self._place.length:
                self._place = dataclasses.replace(self._place, length=self._reached)
            if self.steps_per_epoch != epoch:
                break
        return None

    def any_batch(self) -> Any:
        """For its shapes. It takes none away."""
        while (batch := self.head(threading.Event())) is None and not self.has_ended:
            pass
        if batch is None and self._reached:
            batch = next(readers.prepared("train", self._inputs, self._reader.peek()), None)
        if batch is None:
            raise empty_dataset("train")
        if self._stacks and not (self._reached or self._place.origin):
            self._stream.note(0, batch)
        return batch

    def take(self, most: int) -> Any:
        assert self._pass
        block = self._pass.take(most)
        self._reached += batches.length_of(block)
        if self._stacks:  # These pass the stream by.
            self._stream.note(self._reached - 1, batches.part_of(block, -1))
        self._bookmark = self._pass.bookmark
        return block

    def get_state(self) -> dict[str, Any]:
        place = dataclasses.replace(self._place, batches=self._done)
        return {"place": dataclasses.asdict(place), "stream": self._stream.get_state(self._done)}

    def bookmark(self, *, may_hold_records: bool) -> bytes | None:
        """The iterator's own state, if it has one that may be stored."""
        mark, is_bytes = self._bookmark, isinstance(self._bookmark, bytes)
        if mark is None or (
            getattr(self._reader, "may_hold_records", False) and not may_hold_records
        ):
            return None
        return json.dumps(
            {"bookmark": mark.hex() if is_bytes else mark, "bookmark_is_bytes": is_bytes}
        ).encode()

    def set_state(self, state: Mapping[str, Any], bookmark: bytes | None) -> None:
        """Call it before any batch is read. `seek` then does whatever is slow."""
        self._stream.set_state(state["stream"])
        found = json.loads(bookmark) if bookmark else state  # Format 2 has it among the rest.
        self._place, mark = self._fitted(Place(**state["place"])), found.get("bookmark")
        self._begin(bytes.fromhex(mark) if mark and found["bookmark_is_bytes"] else mark)

    def seek(self, step: int, clock: Clock) -> Iterator[int]:
        """Replays up to the place, and yields how far of `step` that is."""
        never, goal = threading.Event(), self._place.batches
        if self._bookmark is not None and self._reached < goal and self.head(never) is not None:
            self.take(1)
        first, reported = self._reached, clock.now()
        if first < goal:
            yield 0
        while self._reached < goal:
            if self.head(never) is not None:
                self.take(min(goal - self._reached, batches.MAX_BLOCK_LENGTH))
            elif self.has_ended:
                raise ends_too_soon(self._reached, step)
            [is_early] = self._devices.agree([clock.now() - reported < _REPLAY_SECS])
            if not is_early or self._reached == goal:
                reported = clock.now()
                left, whole = goal - self._reached, goal - first
                yield max(1, step - left * min(step, whole) // whole)

    def restart(self) -> bool:
        """Opens a fresh pass, and returns whether the data had a place to lose."""
        if self._is_replayed and not self._passes and self._bookmark is None:
            # The open pass will do, and a generator has no other.
            self._place = dataclasses.replace(self._place, batches=self._reached)
        elif self._is_replayed:
            self.close(_RELEASE_SECS)  # Until it has ended, a pass may draw from the shuffles.
            self._place = self._place.at_a_fresh_pass(self.steps_per_epoch)
            self._stream = Stream(self._reader, self._stream.order)
            self._begin()
        return self._is_replayed

    def close(self, wait_secs: float = 0.0) -> None:
        if self._pass:
            self._pass.close(wait_secs)
        self._pass = None

    def _fitted(self, place: Place) -> Place:
        """A stored place, in the data as it is now."""
        if self._length and place.length not in (None, self._length):
            place = place.at_the_same_share(self._length)
            if not self._is_replayed:
                done = place.origin * self._length + place.batches
                place = dataclasses.replace(place, origin=0, batches=done)
        place = dataclasses.replace(place, length=self._length or place.length)
        if not self._passes:
            return place
        pipeline, draws = self._passes.pipeline, place.draws
        if place.is_of_other_data(pipeline.fingerprint, pipeline.files):
            self._caveats.append(OTHER_PIPELINE)
            if not self._length:
                place = place.within_its_pass() if pipeline.is_skippable else place
                place = dataclasses.replace(place, length=None)
        if draws is None or len(draws) != len(pipeline.generators):
            draws = [generator.found_at for generator in pipeline.generators]
        return dataclasses.replace(
            place, fingerprint=pipeline.fingerprint, files=pipeline.files, draws=draws
        )

    def _begin(self, bookmark: Any = None) -> None:
        """Sets the data as near before the place as it can be set at once."""
        place, reader, self._bookmark = self._place, self._reader, None
        start, origin = (0 if self._is_replayed else place.batches), place.origin
        if bookmark is not None and isinstance(reader, Iterated) and reader.go_to(bookmark):
            start, self._bookmark = place.batches - 1, bookmark
        elif self._passes:
            if self._passes.pipeline.is_skippable:
                within = place.within_its_pass()
                start, origin = place.batches - within.batches, within.origin
            self._passes.begin_after([draws + origin for draws in place.draws or ()])
        self._reached = self._opened_at = start
        self._stream.move_to(start, can_look_back=not self._is_replayed)

    def _open(self) -> Ahead | Rows:
        reader, self._opened_at = self._reader, self._reached
        if self.arrays is not None and isinstance(reader, Arrays):
            return Rows(reader, self._stream.order, self._reached)
        return Ahead(
            self._blocks,
            lambda: reader.bookmark if isinstance(reader, Iterated) else None,
            fills_blocks=self._devices.many_processes,
        )

    def _blocks(self) -> Iterator[Any]:
        if self._stacks:
            return readers.blocks_of("train", self._stacks, self._inputs.rules)
        return readers.as_blocks(readers.prepared("train", self._inputs, self._stream.next_pass()))
