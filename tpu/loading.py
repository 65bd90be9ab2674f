"""Gives a model the weights of a step that a run has kept. It imports no framework until called."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from budget.errors import UsageError, extra
from budget.store.kept import Kept, KeptSteps, NothingToLoadError
from tpu.backends import choice
from tpu.backends.jax import archive
from tpu.jax_model import JaxModel
from tpu.state.checkpoint import Stored, Values, writer_of
from tpu.state.matching import Entry

if TYPE_CHECKING:
    import keras


class Weights(Protocol):
    """Those of one kind of model."""

    entries: list[Entry]
    traits: dict[Any, Any]

    @property
    def exported(self) -> Sequence[str]:
        """The names that its export may have."""

    def snapshot(self) -> Callable[[], None]: ...

    def assign(self, values: Iterable[tuple[Entry, Entry, Any]]) -> None: ...

    def load_export(self, path: str, load_newest: Callable[[], Stored]) -> None:
        """`load_newest` loads the newest checkpoint, for what the export does not say."""


def load(
    model: keras.Model | JaxModel, model_dir: str | os.PathLike[str], step: int | str = "last"
) -> int:
    """Loads a step of a run into `model`, and returns that step. The folder is only read.

    >>> load(model, "runs/mine", step="best")

    Args:
        model: A built Keras model, which gets its weights, or a `JaxModel`, which gets its state.
        model_dir: A folder or a bucket's URL. A job may be live in it.
        step: `last`, `best` or a number. For a finished run, `last` is the model that its metrics
            describe, such as the averaged weights. A number gives the weights as they were saved.

    Raises:
        budget.UsageError: If that step is not kept, or does not fit. `model` is then as it was.
    """
    weights, drivers = _weights_of(model), None
    if sys.modules.get("tensorflow"):
        from tpu.backends.tensorflow import gfile

        drivers = gfile.drivers()

    def take(kept: Kept, folder: str) -> None:
        undo = weights.snapshot()
        try:
            if kept.files is None:
                _load_checkpoint(weights, folder)
            elif name := next((one for one in weights.exported if one in kept.files), None):
                weights.load_export(os.path.join(folder, name), load_newest)
            else:
                raise UsageError(
                    f"model: expected one of {', '.join(weights.exported)} in {folder!r}, where "
                    f"the run has exported {', '.join(kept.files) or 'nothing'}."
                )
        except BaseException:
            undo()
            raise

    def load_newest() -> Stored:
        found = []
        steps = KeptSteps(model_dir, drivers)
        steps.load("last", lambda _, folder: found.append(_load_checkpoint(weights, folder)))
        return found[-1]

    return KeptSteps(model_dir, drivers, weights.exported).load(step, take)


def _weights_of(model: Any) -> Weights:
    if isinstance(model, JaxModel):
        from tpu.backends.jax.weights import PlainWeights

        return PlainWeights(model)
    if not ((module := sys.modules.get("keras")) and isinstance(model, module.Model)):
        raise UsageError(
            f"model: expected a keras.Model or a tpu.JaxModel, got {type(model).__name__}. For the "
            "state of a budget.Run, use budget.load."
        )
    from tpu.keras.weights import KerasWeights

    return KerasWeights(model)


def _load_checkpoint(weights: Weights, folder: str) -> Stored:
    if not Stored.is_in(folder):
        raise UsageError(
            f"The checkpoint {folder!r} was not made by tpu.fit. For a budget.Run, use budget.load."
        )
    stored = Stored(folder, None, None, _read_weights)
    weights.assign(stored.values_for(stored.matched(weights.entries, weights.traits)))
    return stored


def _read_weights(folder: str, notes: Mapping[str, Any], is_a_part: bool) -> Values:
    """Of either back end."""
    writer, spread = writer_of(notes), []
    if writer == "jax":
        values = archive.read(folder, notes, is_a_part)
    elif choice.is_installed(writer):
        from tpu.backends.tensorflow import bundle

        values = bundle.read(folder, notes)
    else:
        raise NothingToLoadError(f"To read the checkpoint {folder!r}, install {writer}.")
    for entry, value in values:
        if value is None:
            spread.append(entry)
        elif entry.group == "weights":
            yield entry, value
    if spread and not choice.is_installed("jax"):
        raise NothingToLoadError(f"To read the checkpoint {folder!r}, install {extra('jax')}")
    yield from (
        (x, value) for x, value in archive.read_whole(folder, spread) if x.group == "weights"
    )
