"""What there is to train."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from budget import Hook, Stage, Trigger
from budget.errors import UsageError, require_count
from tpu.jax_model import JaxModel
from tpu.options import BACKENDS

if TYPE_CHECKING:
    import keras

# What stands here for each keyword of `model.fit` that we do not have.
_IN_PLACE_OF = {
    "x": "give train=(x, y)",
    "y": "give train=(x, y)",
    "sample_weight": "give train=(x, y, weights)",
    "epochs": "give max_epochs",
    "initial_epoch": "run again with the same model_dir, which resumes",
    "validation_data": "give validation",
    "validation_freq": "give eval_every, such as '2epochs'",
    "validation_steps": "give fewer batches as validation, such as dataset.take(10)",
    "validation_batch_size": "give batch_size, or validation data that is in batches",
    **dict.fromkeys(
        ["workers", "use_multiprocessing", "max_queue_size"], "pass it to the PyDataset"
    ),
}


def require_backend(name: str) -> None:
    if name not in BACKENDS:
        raise UsageError(
            f"Expected Keras on TensorFlow or JAX, got {name}. "
            "Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax."
        )


def refuse_keras_keywords(names: Iterable[str]) -> None:
    if found := [f"for {name}, {_IN_PLACE_OF[name]}" for name in names if name in _IN_PLACE_OF]:
        raise UsageError(f"Got keywords of model.fit that differ here: {'; '.join(found)}.")


def _refusing_keras_keywords(cls: Any) -> Any:
    init = cls.__init__

    @functools.wraps(init)
    def checked(*arguments: Any, **keywords: Any) -> None:
        refuse_keras_keywords(keywords)
        init(*arguments, **keywords)

    cls.__init__ = checked
    return cls


@_refusing_keras_keywords
@dataclasses.dataclass(frozen=True)
class Task:
    """A model and its data.

    Attributes:
        model: A compiled Keras model, whose `train_step` and `test_step` are used, or a `JaxModel`.
        train: Arrays as a tuple `(x[, y[, weights]])`, a batched `tf.data.Dataset`, a
            `keras.utils.PyDataset` or an iterable of batches. Finite data is one epoch, and is
            repeated. Or a function from a step to the batches from there on.
        validation: Finite data of the same kinds, or a dictionary of such sets by name.
        steps_per_epoch: The length of an epoch, where the data does not say it.
        callbacks: Keras callbacks.
        hooks: Instances of `budget.Hook`.
        stages: The parts of the run, if it has several.
        stop_when: A trigger that ends the run.
        batch_size: For arrays. The default is 32.
        shuffle: Whether each epoch of arrays or a `PyDataset` has a new order. By default it has.
        class_weight: A weight in the training loss for each class index.
        validation_split: The share of the arrays, from their end, to validate on.
    """

    model: keras.Model
    train: Any
    validation: Any = None
    steps_per_epoch: int | None = None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    hooks: Sequence[Hook] = ()
    stages: Sequence[Stage] = ()
    stop_when: Trigger | None = None
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    shuffle: bool | None = None
    class_weight: Mapping[int, float] | None = None
    validation_split: float | None = None

    def __post_init__(self) -> None:
        kinds: dict[str, type] = {"hooks": Hook, "stages": Stage}
        if isinstance(self.model, JaxModel):
            self._refuse_what_needs_keras()
        else:
            kinds["callbacks"] = self._keras().callbacks.Callback
        if self.steps_per_epoch is not None:
            require_count("steps_per_epoch", self.steps_per_epoch)
        for name, kind in kinds.items():
            given = getattr(self, name) or ()
            items = tuple(given) if isinstance(given, Sequence) else (given,)
            for item in items:
                if not isinstance(item, kind):
                    raise UsageError(f"{name}: expected {kind.__name__} instances, got {item!r}.")
            object.__setattr__(self, name, items)

    @property
    def backend(self) -> str:
        return "jax" if isinstance(self.model, JaxModel) else self._keras().backend.backend()

    def _keras(self) -> Any:
        """Whoever has made a Keras model has imported it."""
        keras = sys.modules.get("keras")
        if not (keras and isinstance(self.model, keras.Model)):
            raise UsageError(
                f"model: expected a keras.Model or a tpu.JaxModel, got {type(self.model).__name__}."
            )
        require_backend(keras.backend.backend())
        if not self.model.compiled:
            raise UsageError("The model is not compiled: call model.compile(...) first.")
        return keras

    def _refuse_what_needs_keras(self) -> None:
        if self.callbacks:
            raise UsageError("callbacks are for Keras models. Give a JaxModel hooks instead.")
        if self.class_weight:
            raise UsageError("class_weight is for Keras models. Give train=(x, y, weights).")
