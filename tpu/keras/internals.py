"""All that we touch of Keras beyond its public interface. Check this file at each new Keras."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

# What the stock callbacks learn during a run. Their settings are left out: those given now win.
_LEARNED = (
    "best",
    "best_epoch",
    "best_weights",
    "cooldown_counter",
    "wait",
    "stopped_epoch",
    "epoch",
    "history",
    "global_batch",
    "_current_epoch",
    "_ema_weights_in_model",
)


def learned_by(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """The attributes that hold a stock callback's state."""
    bases = type(callback).__mro__[: type(callback).__mro__.index(keras.callbacks.Callback)]
    is_stock = any(base.__module__.startswith(("keras.", "wandb.")) for base in bases)
    return {name: vars(callback)[name] for name in _LEARNED if is_stock and name in vars(callback)}


def make_save_due(checkpoint: keras.callbacks.Callback, batch: int, seen: int) -> None:
    """Sets a checkpoint callback's counters as if it had seen `seen` batches, up to `batch`."""
    checkpoint._last_batch_seen = batch - 1
    checkpoint._batches_seen_since_last_saving = checkpoint.save_freq
    if hasattr(checkpoint, "_total_batches_seen"):  # Orbax names its checkpoints by it.
        checkpoint._total_batches_seen = seen - 1


def set_executions_seen(board: keras.callbacks.TensorBoard, count: int) -> None:
    board._global_train_batch = count


def profiled_by(board: keras.callbacks.TensorBoard) -> range:
    """The executions, from 1, that its `profile_batch` names."""
    return range(max(1, board._start_batch), board._stop_batch + 1)


def compilation_of(model: keras.Model) -> list[object]:
    """What a traced step is bound to, and what `compile` or an assignment would replace."""
    rate = getattr(innermost(model.optimizer), "_learning_rate", None)
    return [getattr(model, "_compile_config", None), model.optimizer, rate]


def is_about_setting_a_schedule(error: Exception) -> bool:
    """Whether Keras raised this because a scheduled rate was set, or was assigned to."""
    if isinstance(error, AttributeError):
        return str(error).endswith("has no attribute 'assign'")
    return isinstance(error, TypeError) and "learning rate is not settable" in str(error)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a `LossScaleOptimizer`, or `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def members_of(optimizer: Any) -> list[keras.Optimizer]:
    """The optimizers among which a `MultiOptimizer` shares out the weights."""
    return list(getattr(innermost(optimizer), "optimizers", ()))


def schedule_of(optimizer: Any) -> Any:
    """The optimizer's learning-rate schedule, or None if its rate is a plain number."""
    rate = getattr(innermost(optimizer), "_learning_rate", None)
    return rate if callable(rate) else None


def update_count(optimizer: Any) -> Any:
    """The variable that each update writes. `iterations` divides it by the accumulation."""
    return innermost(optimizer)._iterations


def own_rate(optimizer: keras.Optimizer) -> Any:
    """Its rate, whatever `rate_times` makes of it."""
    return type(optimizer)._get_current_learning_rate(optimizer)


@contextlib.contextmanager
def rate_times(optimizer: keras.Optimizer, factor: Callable[[], Any]) -> Iterator[None]:
    """It leaves the optimizer's variables and config as they are, and so every saved file too."""
    attributes, name = vars(optimizer), "_get_current_learning_rate"

    def scaled() -> Any:
        own = keras.ops.convert_to_tensor(own_rate(optimizer))
        return own * keras.ops.cast(factor(), own.dtype)

    is_outermost = attributes.setdefault(name, scaled) is scaled
    try:
        yield
    finally:
        if is_outermost:
            del attributes[name]


def copy_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """What `exclude_from_weight_decay` was told is no part of an optimizer's config."""
    vars(target).update((k, v) for k, v in vars(source).items() if k.startswith("_exclude_from"))


def exclusions_of(optimizer: keras.Optimizer) -> dict[str, Any]:
    """The same in a form that is equal in every process: the names, and a count of variables."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    count = len(getattr(optimizer, "_exclude_from_weight_decay", ()))
    found = [*(sorted(pattern.pattern.split("|")) if pattern else ()), *([count] if count else ())]
    return {"exclude_from_weight_decay": found} if found else {}


def is_lent(value: Any, name: str) -> bool:
    """Whether this attribute only lists variables that have their home elsewhere."""
    return isinstance(value, keras.Optimizer) and name == "_trainable_variables"


def attributes_of(value: Any) -> list[tuple[str, Any]]:
    """An object's attributes by name, without the lists that TensorFlow tracks them in."""
    attributes = getattr(value, "__dict__", {}).items()
    return sorted(item for item in attributes if not item[0].startswith("_self_"))


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """The model and the layers in it at any depth, without the inputs that building it adds."""
    return [one for one in model._flatten_layers() if not isinstance(one, keras.layers.InputLayer)]


def own_weights_of(layer: keras.Layer) -> list[keras.Variable]:
    """Without those of the layers in it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def loss_weights_of(model: keras.Model) -> Any:
    return getattr(model._compile_loss, "_user_loss_weights", None)


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` was last given, if this Keras remembers that."""
    module = inspect.getmodule(keras.utils.set_random_seed)
    return getattr(module, "get_random_seed", lambda: None)()


def set_global_seed(seed: int) -> None:
    """Keras would import TensorFlow just to seed it, which takes seconds."""
    module = vars(inspect.getmodule(keras.utils.set_random_seed))
    usual = module["tf"]
    if "tensorflow" not in sys.modules:
        module["tf"] = types.SimpleNamespace(available=False)
    try:
        keras.utils.set_random_seed(seed)
    finally:
        module["tf"] = usual


def build_as_fit_does(model: keras.Model, batch: Any) -> None:
    """Creates the variables of the model, its loss, its metrics and its optimizer."""
    model._symbolic_build(data_batch=batch)


@contextlib.contextmanager
def holding(variables: Sequence[keras.Variable], values: Sequence[Any]) -> Iterator[None]:
    """Lends variables other values, on JAX. A `StatelessScope` would not reach into Keras's own."""
    kept = [variable._value for variable in variables]
    for variable, value in zip(variables, values, strict=True):
        variable._value = value
    try:
        yield
    finally:
        for variable, value in zip(variables, kept, strict=True):
            variable._value = value


@contextlib.contextmanager
def uncompiled(model: keras.Model) -> Iterator[None]:
    """Hides the optimizer and the loss, which may refer to classes that a reader lacks."""
    attributes = vars(model)  # Not `setattr`, which Keras tracks.
    kept = {name: attributes.get(name) for name in ("compiled", "optimizer", "built")}
    # A model with a `train_step` and no `call` has weights, yet never counts as built.
    attributes.update(compiled=False, optimizer=None, built=True)
    try:
        yield
    finally:
        attributes.update(kept)
