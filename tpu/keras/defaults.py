"""Keras's global settings, which must come before the model."""

from __future__ import annotations

import keras

from tpu.keras import internals


def apply(precision: str | None, seed: int | None) -> None:
    if precision:
        name = precision.removeprefix("mixed_")
        keras.mixed_precision.set_global_policy(name if name == "float32" else f"mixed_{name}")
    if seed is not None:
        internals.set_global_seed(seed)
