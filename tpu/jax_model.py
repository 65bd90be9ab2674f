"""A model in plain JAX, Flax or Optax: a state, and pure steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from budget.errors import UsageError, shown


@dataclasses.dataclass(eq=False, repr=False)
class JaxModel:
    """What `tpu.fit` and `tpu.Task` take in place of a Keras model. They compile the steps.

    >>> model = JaxModel((params, optimizer.init(params)), train_step, eval_step)
    >>> fit(model, (x, y), time_budget="10m", model_dir="runs/a")
    >>> params, _ = model.state

    A step must return the state in the same structure, shapes and types. A single number in the
    state that the step only reads, or that `optax.inject_hyperparams` put there, is a setting: if
    the code changes it, a resume takes the new value. The export widens `bfloat16` to `float32`.

    Attributes:
        state: A pytree of arrays with all that training changes, random keys too. Each loop
            replaces it, and uses up the arrays of the loop before. Those given here stay valid.
        train_step: `(state, batch) -> (state, metrics)`. The metrics are a dictionary of this
            batch's means, with `loss`. If it has an argument `budget_share`, that is the share of
            the run's time budget that is spent, from 0 to 1. An argument `rate_factor` is what its
            learning rate is to be multiplied by: see `anneal`.
        eval_step: `(state, batch) -> metrics`.
    """

    state: Any
    train_step: Callable[..., tuple[Any, Mapping[str, Any]]]
    eval_step: Callable[[Any, Any], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name, step in (("train_step", self.train_step), ("eval_step", self.eval_step or id)):
            if not callable(step):
                raise UsageError(f"JaxModel {name}: expected a function, got {shown(step)}.")
