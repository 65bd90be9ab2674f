"""A Keras model's weights, as `tpu.load` fills them. It needs no data, and no compiled model."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from budget.errors import DamagedCheckpointError, UsageError, first_line
from budget.log import logger
from budget.overrides import overrides
from budget.store.kept import NothingToLoadError
from tpu.keras import export, internals
from tpu.keras.places import places_of
from tpu.keras.settings import share_of
from tpu.keras.state import given_names
from tpu.state.checkpoint import Stored
from tpu.state.matching import Entry, Side, Traits


class KerasWeights:
    exported = tuple(export.KINDS)

    def __init__(self, model: keras.Model) -> None:
        self._model, self._variables = model, model.weights
        # A model with a `train_step` and no `call` has weights, yet never counts as built.
        may_grow = not model.built and overrides(model, keras.Model, "call")
        if not model.weights or (may_grow and not all(one.built for one in model.layers)):
            raise UsageError(
                "The model is not built, so it has no weights to load into. Give it a keras.Input, "
                "or call it on a batch first."
            )
        paths = {id(place.value): place.path for place in places_of(model)}
        names = {id(variable): name for variable, name in given_names(model)}
        self.entries = [
            Entry("weights", index, paths.get(id(one), f"<{index}>"), tuple(one.shape), one.dtype)
            for index, one in enumerate(self._variables)
        ]
        pairs = zip(self.entries, self._variables, strict=True)
        self.traits = {entry.key: Traits(names.get(id(one))) for entry, one in pairs}

    def snapshot(self) -> Callable[[], None]:
        return functools.partial(self._model.set_weights, self._model.get_weights())

    def assign(self, values: Iterable[tuple[Entry, Entry, Any]]) -> None:
        for entry, _, value in values:
            self._variables[entry.index].assign(value)

    def load_export(self, path: str, load_newest: Callable[[], Stored]) -> None:
        """Keras's files go by the layers' places, so a checkpoint must vouch for those."""
        folder, name = os.path.split(path)
        kind = export.KINDS[name]
        try:
            stored = load_newest()
        except NothingToLoadError as error:
            if kind == "trainable":
                raise UsageError(f"{path!r} lacks the frozen weights. {error}") from None
        else:
            self._require_same_places(stored, path)
            if kind == "trainable":
                self._require_same_frozen(stored, path)
        try:
            export.Exporter(self._model, kind).load_weights(folder)
        except DamagedCheckpointError as error:
            raise UsageError(
                f"The model does not fit {path!r}, or that is damaged: {first_line(error)[:400]}"
            ) from None

    def _require_same_places(self, stored: Stored, path: str) -> None:
        pairs = stored.matched(self.entries, self.traits)
        ours, theirs = Side(pairs, None).places, Side(pairs.values(), None).places
        taken = set(theirs.values())
        for entry, source in pairs.items():
            place = ours.get(entry.key or "")
            is_swapped = place in taken and place != theirs.get(source.key or "")
            if is_swapped or entry.index != source.index:
                raise UsageError(
                    f"The model does not fit {path!r}: {source.key} has moved, and an export goes "
                    "by the order of the layers. Nothing was changed. Use the model that the run "
                    "began with, or give the step of a checkpoint."
                )

    def _require_same_frozen(self, stored: Stored, path: str) -> None:
        with np.load(path) as arrays:
            count = len(arrays)
        began = stored.notes.get("settings", {}).get("trainable weights") or ""
        now = share_of([one.trainable for one in self._variables])
        # A stage may have frozen others since the run began, and then the count differs.
        is_other = began.startswith(f"{count} of ") and began != now
        if is_other or count != len(self._model.trainable_weights):
            raise UsageError(
                f"{path!r} holds the {count} weights that were being trained, and the model trains "
                "others. Nothing was changed. Freeze the same layers as the run did."
            )
        layers = internals.layers_of(self._model)
        if any(one.trainable for one in layers if isinstance(one, keras.layers.BatchNormalization)):
            logger.warning(
                "With export=trainable, the averages of BatchNormalization are those of the newest "
                "checkpoint."
            )
