"""Hooks: users' code, called at named points of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from budget.errors import UsageError, shown, suggestion
from budget.overrides import overrides
from budget.triggers import Trigger, require_trigger

# `budget.Engine`, which is built on this module. A protocol in its place would make a type checker
# refuse a hook or a runner whose methods ask for the engine by its real name.
AnyEngine: TypeAlias = Any

_GENERAL = ("launch", "stage", "epoch", "loop", "iter")
_SPANS = (*_GENERAL, "train_epoch", "val_epoch", "train_iter", "val_iter")
POINTS = tuple(f"{side}_{span}" for span in _SPANS for side in ("before", "after"))


class Hook:
    """Override the points that you need; each takes the engine. The others cost nothing.

    The order is launch, stage, train epoch, loop, train iter, then a val epoch and its iters
    when one is due. A train or val point that is not overridden calls its general one.

    A resumed run calls a hook at the same points as an unbroken one, with three exceptions: each
    job has its own launch, an evaluation that was cut off begins again, and `after_stage` comes
    again if a finished run is trained further. No hook is called for a rehearsal or a trial. If one
    raises an error, the others are still called for that step, and the job saves before it raises
    the error. `after_launch` is called after an error too.

    Attributes:
        name: Identifies the hook, also in checkpoints. By default, the name of its class.
        trigger: Loops end on the steps at which it fires, and the hook's train iter points are
            called at those steps alone. Without one, an iter point forces one-step loops.
        joins_closing_evaluation: Whether its val epoch points are called for a job's closing
            evaluation too. Where that comes depends on the clock, so it must leave no trace.
        wants_running_metrics: Whether training metrics must never start afresh with a loop, even
            where the data has no epochs. They then cover the epoch, or else the whole run.
        wants_finite_loss: Whether a loss that is not finite must end the run as a divergence,
            even while the weights are finite.
        replaces_last_weights: Whether `Runner.finalize` may put other weights in place of those
            that `judge_last_step` saw. The job then keeps time for two closing evaluations.
    """

    trigger: Trigger | None = None
    joins_closing_evaluation: bool = False
    wants_running_metrics: bool = False
    wants_finite_loss: bool = False
    replaces_last_weights: bool = False
    _name: str | None = None

    def __init__(self, name: str | None = None, *, trigger: Trigger | None = None) -> None:
        self._name = name
        if trigger is not None:
            self.trigger = trigger

    @property
    def name(self) -> str:
        return self._name or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hook) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    def listens_to(self, point: str) -> bool:
        """Whether `point`, or the general point that it falls back to, is overridden."""
        general = point.replace("_train_", "_").replace("_val_", "_")
        return overrides(self, Hook, point, general)

    def get_state(self) -> Any:
        """What a checkpoint keeps for this hook: JSON values and NumPy arrays."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` gave. On a resume, it is called after `before_launch`."""

    def keeps_run_ended(self, state: Any) -> bool:
        """Whether the run is over, given this hook's stored state. Asked before a resume."""
        return False

    def judge_last_step(self, engine: AnyEngine) -> None:
        """Called as the run finishes: after its last step is evaluated, if there was time for that,
        and before the weights are turned into those to publish.
        """

    def before_launch(self, engine: AnyEngine) -> None: ...
    def after_launch(self, engine: AnyEngine) -> None: ...
    def before_stage(self, engine: AnyEngine) -> None: ...
    def after_stage(self, engine: AnyEngine) -> None: ...
    def before_epoch(self, engine: AnyEngine) -> None: ...
    def after_epoch(self, engine: AnyEngine) -> None: ...
    def before_loop(self, engine: AnyEngine) -> None: ...
    def after_loop(self, engine: AnyEngine) -> None: ...
    def before_iter(self, engine: AnyEngine) -> None: ...
    def after_iter(self, engine: AnyEngine) -> None: ...

    def before_train_epoch(self, engine: AnyEngine) -> None:
        self.before_epoch(engine)

    def after_train_epoch(self, engine: AnyEngine) -> None:
        self.after_epoch(engine)

    def before_val_epoch(self, engine: AnyEngine) -> None:
        self.before_epoch(engine)

    def after_val_epoch(self, engine: AnyEngine) -> None:
        self.after_epoch(engine)

    def before_train_iter(self, engine: AnyEngine) -> None:
        self.before_iter(engine)

    def after_train_iter(self, engine: AnyEngine) -> None:
        self.after_iter(engine)

    def before_val_iter(self, engine: AnyEngine) -> None:
        self.before_iter(engine)

    def after_val_iter(self, engine: AnyEngine) -> None:
        self.after_iter(engine)

    def every_n_stages(self, engine: AnyEngine, n: int) -> bool:
        return _completes(engine.stage, n)

    def every_n_epochs(self, engine: AnyEngine, n: int) -> bool:
        return _completes(engine.epoch, n)

    def every_n_iters(self, engine: AnyEngine, n: int) -> bool:
        return _completes(engine.iter, n)

    def every_n_epochs_in_stage(self, engine: AnyEngine, n: int) -> bool:
        return _completes(engine.epoch_in_stage, n)

    def every_n_iters_in_stage(self, engine: AnyEngine, n: int) -> bool:
        return _completes(engine.iter_in_stage, n)

    def every_n_iters_in_epoch(self, engine: AnyEngine, n: int) -> bool:
        return _completes(engine.iter_in_epoch, n)

    def first_epoch_in_stage(self, engine: AnyEngine) -> bool:
        return engine.epoch_in_stage == 0

    def first_iter_in_stage(self, engine: AnyEngine) -> bool:
        return engine.iter_in_stage == 0

    def first_iter_in_epoch(self, engine: AnyEngine) -> bool:
        return engine.iter_in_epoch == 0

    def last_epoch_in_stage(self, engine: AnyEngine) -> bool:
        return engine.epoch_in_stage + 1 == engine.epochs_in_stage

    def last_iter_in_stage(self, engine: AnyEngine) -> bool:
        return engine.iter_in_stage + 1 == engine.iters_in_stage

    def last_iter_in_epoch(self, engine: AnyEngine) -> bool:
        return engine.iter_in_epoch + 1 == engine.iters_in_epoch

    def last_stage(self, engine: AnyEngine) -> bool:
        return engine.stage + 1 == engine.max_stages

    def last_epoch(self, engine: AnyEngine) -> bool:
        return engine.epoch + 1 == engine.max_epochs

    def last_iter(self, engine: AnyEngine) -> bool:
        return engine.iter + 1 == engine.max_iters


def _completes(counter: int, n: int) -> bool:
    return n > 0 and (counter + 1) % n == 0


class HookList:
    """Hooks in the order in which they run. Index it by position or by name."""

    def __init__(self) -> None:
        self._hooks: list[Hook] = []
        self._listeners: dict[str, list[Hook]] = {}

    def __iter__(self) -> Iterator[Hook]:
        return iter(self._hooks)

    def __len__(self) -> int:
        return len(self._hooks)

    def __contains__(self, hook: object) -> bool:
        return any(hook in (known, known.name) for known in self._hooks)

    def __getitem__(self, key: int | str) -> Hook:
        if isinstance(key, str):
            return {hook.name: hook for hook in self._hooks}[key]
        return self._hooks[key]

    def add(self, hook: Hook, before: str | None = None) -> None:
        _check(hook)
        names = [known.name for known in self._hooks]
        if hook.name in names:
            raise UsageError(f"Two hooks are named {hook.name!r}. Give one of them another name=.")
        if before is not None and before not in names:
            raise UsageError(f"before: expected one of the hooks {names}, got {shown(before)}.")
        self._hooks.insert(len(names) if before is None else names.index(before), hook)
        self._listeners = {
            point: [known for known in self._hooks if known.listens_to(point)]
            for point in (*POINTS, "judge_last_step")
        }

    def at(self, *points: str) -> list[Hook]:
        """The hooks that listen to any of `points`."""
        found = (hook for point in points for hook in self._listeners.get(point, ()))
        return list({id(hook): hook for hook in found}.values())

    def get_state(self) -> dict[str, Any]:
        return {hook.name: state for hook in self if (state := hook.get_state()) is not None}

    def keep_run_ended(self, states: Mapping[str, Any]) -> bool:
        return any(hook.keeps_run_ended(states[hook.name]) for hook in self if hook.name in states)


def _check(hook: object) -> None:
    if not isinstance(hook, Hook):
        raise UsageError(
            f"hooks: expected an instance of budget.Hook, got {shown(hook)}. "
            "Keras callbacks go in callbacks=."
        )
    if hook.trigger is not None:
        require_trigger(f"The trigger of hook {hook.name!r}", hook.trigger)
    for name in dir(hook):
        # A misspelt point would never be called, and nothing else would say so.
        sided = name.lower().startswith(("bef", "aft", "atf", "on_")) and "_" in name
        if sided and name not in POINTS and callable(getattr(hook, name)):
            hint = suggestion(name, POINTS) or f" The points are {', '.join(POINTS)}."
            raise UsageError(f"Hook {hook.name!r} defines {name}, which is no hook point.{hint}")
