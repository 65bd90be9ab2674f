"""What the runner asks of a back end. A method with a body is one that a back end may leave out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from budget import Engine, Hook, Stage
from budget.pace import Pace
from budget.store.files import Drivers
from tpu.data.inputs import Inputs
from tpu.data.source import Cursor, Source
from tpu.state.checkpoint import State, Values
from tpu.state.matching import Traits

# Takes the arrays of a validation batch.
Note = Callable[[Sequence[np.ndarray]], None]


class Ran(NamedTuple):
    """What some steps over a cursor came to. `budget.Loop` explains the fields.

    Attributes:
        ended: Whether the cursor ran out first.
    """

    steps: int = 0
    ended: bool = False
    compiled: bool = False
    error: Exception | None = None
    waited_secs: float | None = None

    def then(self, later: Ran) -> Ran:
        """This run of a loop and the next, as one."""
        waits = [secs for secs in (self.waited_secs, later.waited_secs) if secs is not None]
        return later._replace(
            steps=self.steps + later.steps,
            compiled=self.compiled or later.compiled,
            waited_secs=sum(waits) if waits else None,
        )


class Rival(NamedTuple):
    """A loop form that may be faster.

    Attributes:
        saved_secs: What it can be hoped to save of a step's time.
        draws_other_numbers: Whether it would change the model's random numbers.
    """

    form: str
    saved_secs: float
    draws_other_numbers: bool = False


class Trainee(Protocol):
    """A kind of model: what it is told during a run, and what is published of it."""

    @property
    def is_eager(self) -> bool: ...

    @property
    def follows_the_budget(self) -> bool: ...

    @property
    def settings(self) -> Mapping[str, Any]:
        """What the weights depend on, as `Runner.settings` has it."""

    @property
    def shaping(self) -> object:
        """The settings that show in its traced steps too."""

    @property
    def caveats(self) -> Sequence[str]: ...

    def enter(self, stage: Stage) -> None: ...

    @property
    def scales_rate(self) -> bool:
        """These three are as in `Runner`."""

    def why_not_anneal(self) -> str | None: ...

    def pace(self, pace: Pace) -> None: ...

    def own_rates(self) -> list[float]:
        """Those that the factor multiplies."""

    def override_restored(self, earlier: Mapping[str, Any] | None) -> None:
        """Lets a rate that was changed in the code win over the checkpoint's, which had these."""

    def finalize(self) -> bool: ...

    def export(self, folder: str) -> None: ...

    def load_export(self, folder: str) -> None: ...

    def close(self) -> None: ...


class Cluster(Protocol):
    """The devices, and the processes that train together."""

    @property
    def count(self) -> int:
        """The replicas."""

    @property
    def index(self) -> int:
        """Which worker this is. The chief is 0."""

    @property
    def many_workers(self) -> bool: ...

    @property
    def can_leave_a_loop(self) -> bool: ...

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        """The least of each value over all workers."""

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """For code that may make variables."""

    def naming_faults(self) -> contextlib.AbstractContextManager[None]:
        """Tells the errors that come of a lost device or worker from all others."""


class ValidationSet(Protocol):
    """Validation data, as a back end reads it.

    Attributes:
        length: The number of batches, if it is known.
    """

    length: int | None

    def open(self, note: Note | None) -> Cursor:
        """A pass. Each batch goes to `note` too, on any thread."""

    @property
    def fingerprint(self) -> str | None:
        """What stands for its batches, if they never come by this process."""
        return None


class Evaluation(Protocol):
    """The test step over one set. From `begin` to `undo`, it may have changed the state."""

    @property
    def loss(self) -> tuple[str | None, object]:
        """A checksum of how it computes the loss, and the shapes that this holds for."""

    def begin(self) -> None: ...

    def run(self, cursor: Any, count: int) -> Ran: ...

    def metrics(self) -> dict[str, Any]: ...

    def undo(self) -> None: ...


class Program(Protocol):
    """A model's state and its traced train step. It lasts for one stage.

    Attributes:
        compile_costs: What each form takes to compile, in units of `trace_secs`.
    """

    trace_secs: float
    compile_costs: Mapping[str, float]

    @property
    def state(self) -> State: ...

    @property
    def computation(self) -> tuple[str | None, object]:
        """A checksum of what the step computes, and the shapes that this holds for."""

    @property
    def traits(self) -> Mapping[str | None, Traits]:
        """Those of each variable, by its key."""

    @property
    def holds_data(self) -> bool:
        """As `Runner.compiles_in_data`."""

    @property
    def first_form(self) -> str:
        """The one that the model was compiled for."""

    def why_not(self, form: str) -> str | None:
        """The reason why a form cannot serve, if there is one."""
        return None

    def use(self, form: str) -> None:
        """Says which form will read the data, before any is read."""
        return

    def follow(self, source: Any) -> None:
        """Says that the data has gone back, and that this source has it now."""
        return

    def compile(self, form: str, engine: Engine | None) -> None: ...

    def run(self, form: str, cursor: Any, count: int) -> Ran:
        """Runs up to `count` steps, and waits for them."""

    def metrics(self) -> tuple[dict[str, Any], dict[str, float]]:
        """Those since the last reset, and the learning rates by their columns."""

    def reset_metrics(self) -> None: ...

    def evaluation(self, data: Any) -> Evaluation: ...

    def can_race(self) -> bool:
        """Whether forms can be tried, and the trials undone."""

    def rivals(self, step_secs: Mapping[str, float]) -> Iterator[Rival]:
        """The likeliest winner first. `step_secs` has each form as soon as it has been timed."""

    def trial_cursor(self, form: str) -> Cursor:
        """Real batches of one shape, without end. It takes none from training."""

    def is_exact(self, form: str) -> bool:
        """Whether the form gives the same bits for any split into loops."""
        return True

    def get_state(self) -> dict[str, Any]:
        """The notes with which a later job computes the very same bits."""

    def set_state(self, notes: Mapping[str, Any]) -> None: ...

    def caveats(self) -> list[str]: ...


class Backend(Protocol):
    """A framework, with a task's model and data. It lasts for one job.

    Attributes:
        forms: What each value of `loop_form` comes to here.
        profiler: How to start it, given a folder, and how to stop it.
        builds_by_tracing: Whether a stage's variables exist only once its step has been traced.
        settings: As `Runner.settings`, of the devices.
        drivers: For stores that it can reach and fsspec cannot.
        hooks: Its own, for the engine.
    """

    name: str
    forms: Mapping[str, str]
    inputs: Inputs
    profiler: tuple[Callable[[str], None], Callable[[], None]]
    self_checked_files: Sequence[str]
    compile_cache_folder: str | None
    accelerator_type: str | None
    builds_by_tracing: bool = False
    caches_on_one_worker: bool = False
    settings: Mapping[str, Any] = {}
    drivers: Drivers | None = None
    hooks: Sequence[Hook] = ()

    @property
    def trainee(self) -> Trainee: ...

    @property
    def cluster(self) -> Cluster: ...

    def source(self, first_step: int) -> Source:
        """The training data. Only a function makes use of `first_step`."""

    def validation_set(self, name: str, data: Any) -> ValidationSet: ...

    def program(self, source: Any) -> Program:
        """Builds the model as the stage has left it."""

    def read(self, folder: str, notes: Mapping[str, Any], is_a_part: bool) -> Values:
        """What `State.writer` wrote. Raises `DamagedCheckpointError` if that is not whole."""

    def set_stop(self, is_set: bool) -> None:
        """The flag that ends a `run` early. It is set from another thread."""

    def steps_while_waiting(self) -> int | None:
        """Those that a `run` has done, if it waits for input and will not see the flag."""
        return None

    def reaches(self, url: str) -> bool:
        return False

    def platform(self) -> list[object]:
        """The versions and devices that timings and compiled programs depend on."""

    def close(self) -> None: ...
