"""The training state as a flat list of arrays, on their devices and ours to donate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from budget.store.checkpoints import LEAST_PART_BYTES, frozen_name
from tpu.backends.jax import checkpoint
from tpu.backends.jax.devices import Devices, is_spread, on_the_host
from tpu.backends.jax.trainee import Trainee
from tpu.state.matching import Entry, Side, match


class State:
    """Between two calls the model holds the state, so hooks may read it and change it.

    Attributes:
        entries: What each leaf is.
    """

    def __init__(self, trainee: Trainee, entries: list[Entry], devices: Devices) -> None:
        self.entries = entries
        self._trainee, self._devices = trainee, devices
        self._shardings = [devices.sharding_for(leaf) for leaf in trainee.read()]
        self._ours: list[Any] = [None] * len(entries)
        self._part: tuple[str, dict[Entry, jax.Array]] | None = None

    def take(self) -> list[jax.Array]:
        """The leaves. One that another hand has put there is copied first, one at a time."""
        if any(
            leaf is not ours for leaf, ours in zip(self._trainee.read(), self._ours, strict=True)
        ):
            sources = zip(self._trainee.read(), self._ours, self._shardings, strict=True)
            self.put(
                leaf if leaf is ours else self._devices.copy(leaf, sharding)
                for leaf, ours, sharding in sources
            )
        return list(self._ours)

    def put(self, leaves: Any) -> None:
        self._trainee.write(leaves)
        self._ours = list(self._trainee.read())

    def fresh_metrics(self) -> dict[int, jax.Array]:
        """By index, the leaves that a reset of the metrics would give. It resets nothing."""
        before = self.take()
        self._trainee.reset_metrics()
        after = self.take()
        self.put(before)
        return changed(before, after)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        before = [self._devices.copy(leaf, leaf.sharding) for leaf in self.take()]
        yield
        self.put(before)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Lends the model the whole of each weight that is spread over processes."""
        leaves = [
            on_the_host(leaf) if entry.group == "weights" and is_spread(leaf) else leaf
            for entry, leaf in zip(self.entries, self.take(), strict=True)
        ]
        with self._trainee.holding(leaves):
            yield

    def survey(self) -> np.ndarray:
        """For each weight of floats: the sum of its squares, and whether all of it is finite."""
        weights = [
            leaf
            for entry, leaf in zip(self.entries, self.take(), strict=True)
            if entry.group == "weights" and jnp.issubdtype(leaf.dtype, jnp.floating)
        ]
        return np.array(self._survey(weights)).reshape(-1, 2)

    @functools.cached_property
    def _survey(self) -> Callable[[list[jax.Array]], jax.Array]:
        def of(weight: jax.Array) -> list[jax.Array]:
            return [jnp.square(weight.astype("float32")).sum(), jnp.isfinite(weight).all()]

        return jax.jit(
            lambda weights: jnp.array(list(map(of, weights)), "float32"),
            out_shardings=self._devices.replicated,
        )

    def parts(self, written: Collection[int]) -> dict[str, Callable[[str], None]]:
        """The weights that the step leaves alone, if they are worth a part."""
        frozen = {
            entry: leaf
            for index, (entry, leaf) in enumerate(zip(self.entries, self.take(), strict=True))
            if entry.group == "weights" and index not in written and not is_spread(leaf)
        }
        if sum(leaf.nbytes for leaf in frozen.values()) < LEAST_PART_BYTES:
            self._part = None
            return {}
        _, known = self._part or (None, {})
        if list(map(id, known.values())) != list(map(id, frozen.values())):  # Arrays never change.
            name = frozen_name((entry, checkpoint.raw(leaf)) for entry, leaf in frozen.items())
            self._part = name, frozen
        assert self._part
        return {self._part[0]: lambda folder: checkpoint.write_arrays(folder, frozen)}

    def to_save(self, notes: Mapping[str, Any]) -> checkpoint.Contents:
        part, frozen = self._part or (None, {})
        leaves = dict(zip(self.entries, self.take(), strict=True))
        rest = {entry: leaf for entry, leaf in leaves.items() if entry not in frozen}
        return checkpoint.Contents(notes, rest, part, list(frozen))

    def restore(self, stored: checkpoint.Stored, traits: Mapping[Any, Any]) -> None:
        """Checks every shape before it assigns anything, so that a misfit changes nothing."""
        sides = Side(self.entries, traits), Side(stored.entries, stored.notes.get("traits"))
        pairs = match(*sides, stored.folder)
        shardings = dict(zip(self.entries, self._shardings, strict=True))
        spread = stored.read_spread({pairs[entry]: shardings[entry] for entry in pairs})

        def restored(entry: Entry, leaf: Any) -> jax.Array:
            if source := pairs.get(entry):
                value = spread.pop(source) if source in spread else stored.take(source)
                leaf = value.astype(leaf.dtype)
            return self._devices.copy(leaf, shardings[entry])

        self.put(map(restored, self.entries, self._trainee.read()))


def changed(before: list[jax.Array], after: list[jax.Array]) -> dict[int, jax.Array]:
    return {index: leaf for index, leaf in enumerate(after) if leaf is not before[index]}
