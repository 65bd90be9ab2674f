"""The training state as a flat list of arrays, on their devices and ours to donate."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from budget.frameworks.jax_host import alias, is_spread, on_the_host, shelved
from budget.store.shelf import Shelf
from tpu.backends.jax import archive
from tpu.backends.jax.devices import Devices
from tpu.backends.protocols import Trainee
from tpu.data.batches import Rules
from tpu.state.checkpoint import State, Write, size_of
from tpu.state.matching import Entry


class PureTrainee(Trainee, Protocol):
    """A model as leaves and pure steps. The leaves are in one order from a `build` to the next."""

    @property
    def rules(self) -> Rules: ...

    def given_names(self) -> Mapping[int, str]:
        """Those of the leaves that have one beside their key, by index."""

    def arrays(self) -> list[Any]:
        """Those that it has before it is built, for their shardings."""

    def build(self, batch: Any) -> list[Entry]:
        """Creates whatever state is missing, given the shapes of a batch, and lists all of it."""

    def read(self) -> Iterator[Any]:
        """The leaves. It does not hold one that it has given."""

    def write(self, leaves: Iterable[tuple[int, Any]]) -> None:
        """Takes each leaf that is to change, with its index, and lets the old one go at once."""

    def holding(self, leaves: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Lends the model these values."""

    def train_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]: ...

    def test_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]: ...

    def reset_metrics(self) -> None: ...

    def rates(self) -> dict[str, float]:
        """The learning rates, by their columns."""

    def note_written(self, indices: Collection[int]) -> None:
        """Says which leaves the train step changes."""


class Leaves(State):
    """Between two calls the model holds the state, so hooks may read it and change it.

    Only the model does: a leaf that is replaced must be free before the next one comes.

    Attributes:
        written: The indices of the leaves that training changes.
    """

    def __init__(self, trainee: PureTrainee, entries: list[Entry], devices: Devices) -> None:
        self._trainee, self._entries, self._devices = trainee, entries, devices
        self._shardings = [devices.sharding_for(leaf) for leaf in trainee.read()]
        self._ours: list[Callable[[], Any]] = [lambda: None] * len(entries)
        self._seen: list[Callable[[], Any]] = []
        self.written: Collection[int] = range(len(entries))
        # An infinity that a weight begins with may be a mask, put there on purpose.
        self._was_finite = self._survey()[:, 1].astype(bool)

    @property
    def entries(self) -> list[Entry]:
        return self._entries

    def take(self) -> list[jax.Array]:
        """The leaves. One that another hand has put there is copied first, one at a time."""
        if foreign := {
            at for at, leaf in enumerate(self._trainee.read()) if leaf is not self._ours[at]()
        }:
            leaves = enumerate(self._trainee.read())
            self._write((at, self._copy(at, leaf)) for at, leaf in leaves if at in foreign)
        return list(self._trainee.read())

    def put(self, leaves: Iterable[Any]) -> None:
        self._write(enumerate(leaves))

    def fresh_metrics(self) -> dict[int, jax.Array]:
        """By index, the leaves that a reset of the metrics would give. It resets nothing."""
        before = self.take()
        self._trainee.reset_metrics()
        after = self.take()
        self.put(before)
        return changed(before, after)

    def snapshot(self) -> Callable[[], None]:
        """Off the device. Going back copies only the leaves that have been replaced."""
        shelf = Shelf(size_of(self.entries))
        kept = [shelved(leaf, shelf) for leaf in self.take()]

        def replaced() -> Iterator[tuple[int, jax.Array]]:
            for index, take_down in enumerate(kept):
                if (leaf := take_down()) is not self._ours[index]():
                    yield index, self._copy(index, leaf)

        def go_back() -> None:
            self.take()
            self._write(replaced())

        return go_back

    def weights(self) -> list[np.ndarray]:
        return [on_the_host(leaf, copies=True) for leaf in self._floats()]

    def weights_are_finite(self) -> bool:
        return bool(self._survey()[self._was_finite, 1].all())

    def checksum(self) -> object:
        return self._survey().tobytes()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Lends the model the whole of each weight that is spread over processes.

        Of the others it gets aliases, so that an export leaves no copy on the host.
        """
        leaves = [
            on_the_host(leaf) if entry.group == "weights" and is_spread(leaf) else alias(leaf)
            for entry, leaf in zip(self.entries, self.take(), strict=True)
        ]
        with self._trainee.holding(leaves):
            yield

    def frozen(self) -> dict[Entry, Callable[[], Any]]:
        return {
            entry: functools.partial(_value_of, self._ours[index])
            for index, (entry, leaf) in enumerate(self._by_entry().items())
            if entry.group == "weights" and index not in self.written and not is_spread(leaf)
        }

    def has_changed(self, entries: Collection[Entry]) -> bool:
        """An array never changes, so only another one can be a change."""
        leaves = list(self._by_entry(entries).values())
        seen, self._seen = self._seen, list(map(weakref.ref, leaves))
        return [id(one()) for one in seen] != list(map(id, leaves))

    def bytes_for_a_copy(self, entries: Collection[Entry]) -> float:
        is_whole = not any(map(is_spread, self._by_entry(entries).values()))
        return size_of(entries) if is_whole else math.inf

    def writer(self, entries: Collection[Entry], *, copies: bool) -> Write:
        """If a leaf is spread, all processes must call it. The chief alone writes the others."""
        leaves, is_chief = self._by_entry(entries), self._devices.index == 0
        spread = {entry: leaf for entry, leaf in leaves.items() if is_spread(leaf)}
        own = {entry: leaf for entry, leaf in leaves.items() if is_chief and entry not in spread}
        if copies:  # On the host, since the next loop uses the device's arrays up.
            own = {entry: on_the_host(leaf, copies=True) for entry, leaf in own.items()}

        def write(folder: str) -> None:
            if spread:
                aliases = {entry: alias(leaf) for entry, leaf in spread.items()}
                archive.write_spread(folder, aliases, self._devices)
            archive.write(folder, ((entry, on_the_host(leaf)) for entry, leaf in own.items()))

        return write

    def index(self, frozen: Collection[Entry]) -> dict[str, Any]:
        spread = {entry: None for entry, leaf in self._by_entry().items() if is_spread(leaf)}
        own = [entry for entry in self.entries if entry not in spread and entry not in frozen]
        return archive.index(own=own, frozen=frozen, spread=spread)

    def assign(self, values: Iterable[tuple[Entry, Entry, Any]], folder: str) -> None:
        indices = {entry: index for index, entry in enumerate(self.entries)}
        self.take()

        def whole() -> Iterator[tuple[Entry, Any]]:
            spread = {}
            for entry, source, value in values:
                if value is None:
                    spread[source] = entry
                else:
                    yield entry, value
            if spread:
                shardings = {one: self._shardings[indices[spread[one]]] for one in spread}
                for entry in spread.values():  # Orbax reads all at once, so they must go first.
                    self._ours[indices[entry]]().delete()
                found = archive.read_spread(folder, shardings)
                yield from ((spread[source], found.pop(source)) for source in shardings)

        self._write(
            (indices[entry], self._copy(indices[entry], value.astype(entry.dtype, copy=False)))
            for entry, value in whole()
        )

    def _write(self, leaves: Iterable[tuple[int, Any]]) -> None:
        self._trainee.write(leaves)
        self._ours = list(map(weakref.ref, self._trainee.read()))

    def _copy(self, index: int, leaf: Any) -> jax.Array:
        return self._devices.copy(leaf, self._shardings[index])

    def _by_entry(self, entries: Collection[Entry] | None = None) -> dict[Entry, Any]:
        leaves = dict(zip(self.entries, self.take(), strict=True))
        return leaves if entries is None else {entry: leaves[entry] for entry in entries}

    def _floats(self) -> list[jax.Array]:
        return [
            leaf
            for entry, leaf in zip(self.entries, self.take(), strict=True)
            if entry.group == "weights" and jnp.issubdtype(leaf.dtype, jnp.floating)
        ]

    def _survey(self) -> np.ndarray:
        """For each weight of floats: the sum of its squares, and whether all of it is finite."""
        return np.array(self._surveyor(self._floats())).reshape(-1, 2)

    @functools.cached_property
    def _surveyor(self) -> Callable[[list[jax.Array]], jax.Array]:
        def of(weight: jax.Array) -> list[jax.Array]:
            return [jnp.square(weight.astype("float32")).sum(), jnp.isfinite(weight).all()]

        return jax.jit(
            lambda weights: jnp.array(list(map(of, weights)), "float32"),
            out_shardings=self._devices.replicated,
        )


def _value_of(leaf: Callable[[], Any]) -> np.ndarray:
    return on_the_host(leaf())


def changed(before: list[jax.Array], after: list[jax.Array]) -> dict[int, jax.Array]:
    return {index: leaf for index, leaf in enumerate(after) if leaf is not before[index]}
