"""The engine's `Runner` for a `Task`, on any back end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from budget import Engine, Loop, Runner, Stage
from budget.errors import UsageError
from budget.log import logger
from budget.pace import SET_BY_ANOTHER, Pace
from budget.runner import Checksum
from budget.timing.clock import Clock
from tpu import race
from tpu.backends.protocols import Backend, Program, Ran
from tpu.feed import Feed
from tpu.metrics import Logs
from tpu.options import FitOptions
from tpu.state.checkpoint import Saves, Stored, Write
from tpu.state.computation import checksum
from tpu.task import Task
from tpu.validation import Validation


class TaskRunner(Runner):
    """Joins a feed, the validation sets and each stage's program.

    Attributes:
        logs: What the steps last reported, for callbacks.
        callback_caveats: Those that come of the callbacks.
    """

    machine_settings = (
        "jit_compile",
        "replicas",
        "jax version",
        "keras version",
        "tensorflow version",
    )

    def __init__(self, task: Task, backend: Backend, options: FitOptions, clock: Clock) -> None:
        self._model, self.backend = weakref.ref(task.model), backend
        self._trainee, self._cluster = backend.trainee, backend.cluster
        self._options, self._clock = options, clock
        self._why_not_go_back = backend.inputs.get_ready_to_go_back() if options.rewinder else None
        self.feed = Feed(backend, task.steps_per_epoch, clock)
        self.validation = Validation(backend, lambda: self.program)
        self.validation_steps = self.validation.length
        self.worker_index, self.is_chief = backend.cluster.index, backend.cluster.index == 0
        self.self_checked_files = (*backend.self_checked_files, "iterator.*")
        self.compile_cache_folder = backend.compile_cache_folder
        self.caches_on_one_worker = backend.caches_on_one_worker
        self.logs = Logs()
        self.callback_caveats: Sequence[str] = ()
        self._engine: Engine | None = None
        self._stored: Stored | None = None
        self._pace = Pace()
        self._peaks: list[float] | None = None  # The rates that this stage is annealed from.
        self._counted: Sequence[float] | None = 0, 0.0  # The steps in the metrics, and their loss.
        self._stages_entered = 0
        self._form: str | None = None
        self._stored_form: str | None = None
        self._is_compiled = self._has_trained = self._is_stopped = False
        self._call: tuple[int, bool] | None = None  # Where it began, and whether it trains.
        self._hang: dict[threading.Thread, int] = {}  # The thread that stands in, and the place.

    @property
    def model(self) -> Any:
        """For hooks and stages. A job that is over may linger, and must not hold it."""
        return self._model()

    @functools.cached_property
    def program(self) -> Program:
        return self.backend.program(self.feed.source)

    @functools.cached_property
    def _saves(self) -> Saves:
        return Saves(self.program.state, self.backend.name, self.backend.drivers)

    @property
    def steps_per_epoch(self) -> int | None:
        return self.feed.steps_per_epoch

    @steps_per_epoch.setter
    def steps_per_epoch(self, steps: int | None) -> None:
        self.feed.steps_per_epoch = steps

    @property
    def has_epochs(self) -> bool:
        return self.feed.has_epochs

    @property
    def has_validation(self) -> bool:
        return bool(self.validation.sets)

    @property
    def uses_budget_share(self) -> bool:
        return self._trainee.follows_the_budget

    @property
    def scales_rate(self) -> bool:  # type: ignore[override]
        return self._trainee.scales_rate

    def why_not_anneal(self) -> str | None:
        return self._trainee.why_not_anneal()

    def why_not_go_back(self) -> str | None:
        return self._why_not_go_back

    @property
    def can_interrupt(self) -> bool:
        return self._cluster.can_leave_a_loop

    @property
    def has_fair_passes(self) -> bool:
        return self.feed.source.facts.is_fair

    @property
    def compiles_in_data(self) -> bool:
        return self.program.holds_data

    # The start of a job.

    def verify(self, folder: str) -> None:
        self._stored = Stored(folder, self.backend.name, self.backend.drivers, self.backend.read)

    def enter_stage(self, stage: Stage) -> None:
        with self._training_call(), self._cluster.scope():
            self._trainee.enter(stage)
        self._stages_entered += 1
        is_over = self._stored and self._stages_entered < self._stored.notes.get(
            "stages_entered", 0
        )
        if self._stored and is_over and self.backend.builds_by_tracing:
            self.feed.restore(self._stored)
            self.backend.program(self.feed.source)  # It may build what later stages leave idle.
        for name in ("program", "_saves"):
            vars(self).pop(name, None)
        self._is_compiled = self._has_trained = False
        self._peaks = None
        self.validation.forget_traces()

    def restore(self, folder: str) -> None:
        if not self._stored:
            self.verify(folder)
        stored, self._stored = self._stored, None
        assert stored
        self._counted = stored.notes.get("counted")
        with self._training_call():
            if self._engine:  # The job goes back, and keeps its compiled loop.
                self.feed.forget_the_place()
            else:
                self._form = self._stored_form = stored.notes["loop_form"]
            self.feed.restore(stored)
            self.program.set_state(stored.notes)
            stored.restore(self.program.state, self.program.traits)
            with self._cluster.scope():
                self._trainee.override_restored(stored.notes.get("settings"))

    def seek(self, step: int) -> Iterator[int]:
        with self._host_call():
            self.feed.move_to_its_place()
            if self._engine:
                self.program.follow(self.feed.source)
            else:
                self._settle_the_form()
            yield from self.feed.replay(step)
            if self._form and not self.feed.has_begun:
                self.feed.open()  # Data that cannot serve is refused before anything is written.

    def restart_data(self) -> bool:
        with self._host_call():
            had_a_place = self.feed.restart()
            self._settle_the_form()
        return had_a_place

    def _settle_the_form(self) -> None:
        """It stays None if forms are to race. A run keeps its form, unless that cannot serve."""
        program, asked = self.program, self._options.loop_form
        form = self.backend.forms.get(asked, self._stored_form)
        if form and (reason := program.why_not(form)):
            if asked != "auto":
                raise UsageError(f"loop_form={asked} cannot serve: {reason}. Use auto or graph.")
            form = None
        if form or self.feed.has_begun or not program.can_race():
            self._form = form or program.first_form
            program.use(self._form)

    def prepare(self, engine: Engine) -> None:
        self._engine = engine
        with self._training_call():
            if self._form is None:
                self._form = race.fastest_form(self.program, engine, self._cluster, self._clock)
                self.program.use(self._form)
            logger.info("Loop form: %s.", self.describe()["loop_form"])
            self._run(0)
            self._peaks = self._trainee.own_rates() if engine.config.annealer else None
            self.program.metrics()

    # Training and evaluating.

    def train(self, steps: int) -> Loop:
        # XLA may compile only once a step runs, and the input's queues are still filling.
        is_first, self._has_trained = not self._has_trained, True
        with self._training_call():
            if self._pace.anneals and self._trainee.own_rates() != self._peaks:
                return Loop(
                    0, error=UsageError(SET_BY_ANOTHER.format("a callback, a hook or the step"))
                )
            with self._may_hang(trains=True):
                ran = self._run(steps)
            metrics, rates = self.program.metrics()
        if ran.error and self._cluster.many_workers:
            raise ran.error  # The others are in another call by now, so a save would hang.
        if ran.steps:
            self.logs.training = metrics
        metrics = metrics | rates
        rate, compiled = metrics.pop("learning_rate", None), is_first or ran.compiled
        loop = Loop(ran.steps, metrics, compiled, ran.ended, rate, ran.error, ran.waited_secs)
        return dataclasses.replace(loop, own_loss=self._own_loss(ran.steps, metrics.get("loss")))

    def _own_loss(self, steps: int, mean: Any) -> float | None:
        """The metrics may run on over a whole epoch, which would hide a jump."""
        if not (steps and self._counted and mean is not None):
            return None
        count, before = self._counted
        self._counted = count + steps, float(np.mean(mean))
        return self._counted[1] + (self._counted[1] - before) * count / steps

    def pace(self, pace: Pace) -> None:
        self._pace = pace
        if pace.anneals and self._peaks is None:
            self._peaks = self._trainee.own_rates()

    def skip(self, steps: int) -> Loop:
        with self._training_call():
            self.feed.skip(steps)
        return Loop(steps)

    def _run(self, steps: int) -> Ran:
        program, form = self.program, self._form
        assert form
        if not self._is_compiled:
            program.compile(form, self._engine)
            self._is_compiled = True
        self._trainee.pace(self._pace)
        return self.feed.run(functools.partial(program.run, form), steps)

    def reset_metrics(self) -> None:
        with self._training_call():
            self.program.reset_metrics()
        self._counted = 0, 0.0

    def look_ahead(self) -> None:
        with self._host_call():
            self.feed.look_ahead()

    def evaluate(self, first: int, count: int) -> Loop:
        with self._host_call(), self._may_hang(trains=False):
            loop = self.validation.run(first, count)
        if loop.steps:
            self.logs.testing = loop.metrics
        return loop

    def interrupt(self) -> None:
        if not self._cluster.many_workers:
            self.backend.set_stop(True)
            self._is_stopped = True

    def steps_before_hang(self) -> int | None:
        call, batches = self._call, self.feed.batches
        if not (call and self._is_stopped):
            return None
        in_hand = self.backend.steps_while_waiting()
        if in_hand is None or self.feed.batches != batches:
            return None
        began, trains = call
        self._hang = {threading.current_thread(): batches + in_hand * trains}
        return batches + in_hand * trains - began

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        with self._host_call():
            return self._cluster.agree(values)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undoes what its block does to the training state."""
        roll_back = self.program.state.snapshot()
        yield
        roll_back()

    # Saving and publishing.

    def weights_are_finite(self) -> bool:
        with self._host_call():
            return self.program.state.weights_are_finite()

    def parts(self) -> Mapping[str, Write]:
        with self._training_call():
            return self._saves.parts()

    def save(self, folder: str) -> None:
        with self._training_call():
            self._writer(copies=False)(folder)

    def background_save(self) -> Write | None:
        with self._training_call():
            [fits] = self._cluster.agree([self._saves.has_room_for_a_copy()])
            return self._writer(copies=True) if fits else None

    def _writer(self, *, copies: bool) -> Write:
        at_a_hang = self._hang.get(threading.current_thread())
        data, bookmark = self.feed.get_state(at_a_hang)
        notes = {
            **data,
            "traits": self.program.traits,
            **self.program.get_state(),
            "counted": self._counted,
            "stages_entered": self._stages_entered,
            "loop_form": self._form if at_a_hang or self.feed.has_begun else None,
            "settings": self._trainee.settings,
        }
        return self._saves.writer(notes, bookmark, copies=copies)

    def reaches(self, url: str) -> bool:
        return self.backend.reaches(url)

    def finalize(self) -> bool:
        with self._host_call(), self._cluster.scope():
            return self._trainee.finalize()

    def checksum(self) -> object:
        with self._host_call():
            return self.program.state.checksum()

    def export(self, folder: str) -> None:
        with self._training_call(), self.program.state.gathered():
            self._trainee.export(folder)

    def load_export(self, folder: str) -> None:
        self._trainee.load_export(folder)

    # What the run is.

    def settings(self) -> Mapping[str, Any]:
        given: tuple[object, ...] = self._trainee.shaping, self._stages_entered, self._cluster.count
        given += ("its rate has a factor",) if self._options.has_a_rate_factor else ()
        with self._host_call():
            return {
                **self._trainee.settings,
                **self.backend.settings,
                **self.backend.inputs.settings(),
                **self.feed.settings(),
                **self.validation.settings(),
                **_of_the_steps(self.program.computation, self.validation.loss, *given),
            }

    def caveats(self) -> Sequence[str]:
        found = [*self.program.caveats(), *self._trainee.caveats, *self.feed.caveats()]
        if self._stored_form not in (None, self._form):
            found.append(
                f"The run began in the loop form {self._stored_form} and goes on in {self._form}, "
                "so it will not match an unbroken run bit for bit."
            )
        return [*found, *self.callback_caveats]

    def describe(self) -> Mapping[str, Any]:
        form = "eager" if self._trainee.is_eager else self._form
        return {"loop_form": form, "accelerator_type": self.backend.accelerator_type}

    def describe_platform(self) -> str:
        return repr([*self.backend.platform(), os.environ.get("XLA_FLAGS"), self._options.export])

    def close(self) -> None:
        """Stops the input, which would else wait for the garbage collector."""
        self.feed.close()
        self.validation.close()

    @contextlib.contextmanager
    def _may_hang(self, *, trains: bool) -> Iterator[None]:
        self._call = self.feed.batches, trains
        try:
            yield
        finally:
            self._call = None

    @contextlib.contextmanager
    def _training_call(self) -> Iterator[None]:
        """A host call that needs the training state, which an unfinished evaluation has changed."""
        with self._host_call():
            self.validation.leave()
            yield

    @contextlib.contextmanager
    def _host_call(self) -> Iterator[None]:
        """Lowers the stop flag, unless a call hangs, and names the errors of a lost device."""
        with self._cluster.naming_faults():
            if self._is_stopped and threading.current_thread() not in self._hang:
                self._is_stopped = False
                self.backend.set_stop(False)
            yield


def _of_the_steps(
    training: tuple[str | None, object], loss: tuple[str | None, object], *given: object
) -> dict[str, Checksum]:
    """The checksums of the train step and of the validation loss, each with its batch's shapes.

    They are compared only if all that is `given` is the same: a change there has its own name.
    """
    changes = {
        "the train step": (training, "its operations or constants differ from the last job's"),
        "the validation loss": (
            loss,
            "it is computed otherwise, and not compared with earlier ones",
        ),
    }
    return {
        name: Checksum(value, f"{name.capitalize()} has changed: {how}.", checksum(shapes, given))
        for name, ((value, shapes), how) in changes.items()
    }
