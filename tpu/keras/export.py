"""What a run publishes of its model. It loads with plain Keras and NumPy, and nothing of ours."""

from __future__ import annotations

import errno
import os
import zipfile
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from budget.errors import DamagedCheckpointError, UsageError
from budget.log import logger
from budget.store.files import Location
from budget.store.folder import RECORDS
from tpu.keras import internals, monitors
from tpu.options import FitOptions

_MODEL = "model.keras"
_WEIGHTS = "model.weights.h5"
_TRAINABLE = "trainable.npz"
_NAMES = {"model": _MODEL, "weights": _WEIGHTS, "trainable": _TRAINABLE}
KINDS = {name: kind for kind, name in _NAMES.items()}
# h5py reports a cut file by an OSError with no number, and zipfile may seek before its start.
_OF_DAMAGE = (None, errno.EINVAL)


def require_other_files(callbacks: Sequence[keras.callbacks.Callback], options: FitOptions) -> None:
    """Refuses a callback that says it will write where the run does."""
    exported = [_NAMES[options.export]] if options.export in _NAMES else []
    names = [*RECORDS, *exported, *(f"best/{one}" for one in exported if options.keep_best)]
    ours = {os.path.realpath(f"{options.model_dir}/{name}") for name in names}
    for callback in callbacks:
        path = str(getattr(callback, "filepath", getattr(callback, "filename", "")))
        if os.path.realpath(path) in ours:
            raise UsageError(
                f"{type(callback).__name__} writes {path!r}, and so does the run itself. Give the "
                "callback another file name."
            )


def may_finalize(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    restores = any(getattr(one, "restore_best_weights", False) for one in callbacks)
    return restores or getattr(internals.innermost(model.optimizer), "use_ema", False)


def finalize(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    """Turns the weights into those to publish, and says whether they changed."""
    is_averaged = _take_averages(model, callbacks)
    return monitors.restore_best_weights(model, callbacks) or is_averaged


def _take_averages(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    """Puts the optimizer's averages in place of the weights, and says whether it keeps any."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.SwapEMAWeights):
            callback.on_test_end()  # Swaps back, if the job stopped with the averages in.
    # Before the first update, the averages are zeros.
    averaged = getattr(internals.innermost(model.optimizer), "use_ema", False)
    if not (averaged and ops.convert_to_numpy(model.optimizer.iterations)):
        return False
    model.optimizer.finalize_variable_values(model.trainable_weights)
    return True


def checksum(model: keras.Model) -> bytes:
    """Sums that change with any real change of the weights, worked out on their device."""
    floats = [weight for weight in model.weights if keras.backend.is_float_dtype(weight.dtype)]
    return np.array([float(ops.sum(ops.square(weight))) for weight in floats]).tobytes()


class Exporter:
    """Writes what `export` asks for into a local folder, and reads it back.

    A model that Keras cannot serialize leaves its weights instead.
    """

    def __init__(self, model: keras.Model, kind: str = "model") -> None:
        self._model = model
        self._name = _NAMES.get(kind)

    def write(self, folder: str) -> None:
        if self._name is None:
            return
        file = Location.at(folder) / self._name
        try:
            self._save(file.url)
        except (NotImplementedError, TypeError, ValueError) as error:
            if self._name != _MODEL:
                raise
            file.remove()
            self._name = _WEIGHTS if self._model.weights else None
            logger.warning(
                "Keras cannot save this model, so the run will leave %s instead. %s",
                _WEIGHTS,
                " ".join(str(error).split()),
            )
            self.write(folder)

    def load_weights(self, folder: str) -> None:
        """Takes on the exported weights: all of them or, if the export is damaged, none."""
        if self._name is None:
            return
        names = (_MODEL, _WEIGHTS) if self._name == _MODEL else (self._name,)
        path = next(filter(os.path.exists, (os.path.join(folder, one) for one in names)), None)
        if path is None:
            raise DamagedCheckpointError(f"{self._name} is gone")
        before = self._model.get_weights()
        try:
            _check_archive(path)
            if before:
                self._load(path)
        except Exception as error:
            self._model.set_weights(before)
            if isinstance(error, MemoryError) or getattr(error, "errno", None) not in _OF_DAMAGE:
                raise
            cause = " ".join(str(error).split())
            raise DamagedCheckpointError(f"{os.path.basename(path)}: {cause}") from None

    def _save(self, path: str) -> None:
        if path.endswith(_TRAINABLE):
            # NumPy's format lacks bfloat16, and float32 holds it exactly.
            arrays = {
                f"{index} {weight.path}": ops.convert_to_numpy(
                    ops.cast(weight, "float32") if weight.dtype == "bfloat16" else weight
                )
                for index, weight in enumerate(self._model.trainable_weights)
            }
            return np.savez(path, **arrays)
        with internals.uncompiled(self._model):
            (self._model.save if path.endswith(_MODEL) else self._model.save_weights)(path)

    def _load(self, path: str) -> None:
        if path.endswith(_TRAINABLE):
            with np.load(path) as arrays:
                for weight, value in zip(
                    self._model.trainable_weights, arrays.values(), strict=True
                ):
                    weight.assign(value)
        else:
            with internals.uncompiled(self._model):
                self._model.load_weights(path)


def _check_archive(path: str) -> None:
    """Keras reads the weights in place, so it never looks at their checksum."""
    if path.endswith(_MODEL):
        with zipfile.ZipFile(path) as archive:
            if name := archive.testzip():
                raise zipfile.BadZipFile(f"{name} does not match its checksum")
