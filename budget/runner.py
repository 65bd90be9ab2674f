"""The seam between the engine, which decides, and a framework, which does."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from budget.errors import UsageError
from budget.hooks import AnyEngine
from budget.overrides import overrides
from budget.pace import Pace
from budget.stages import Stage


@dataclasses.dataclass(frozen=True)
class Loop:
    """What one host call did.

    Attributes:
        steps: How many steps really ran.
        metrics: Their mean metrics, `loss` among them. The engine keeps the mean of an array.
        compiled: Whether the call compiled, so that its time says nothing of the step time.
        exhausted: Whether the data has run out: for good in training, for this pass in an
            evaluation.
        learning_rate: The rate of the next step, for the logs.
        error: What the input raised after `steps` whole steps. The engine saves, then raises it.
            If `train` raises it instead, nothing is saved, since a step may be half done.
        input_wait_secs: How long the steps waited for their batches, if that is measured.
        pause_secs: How long a step may be held up now and then, as by opening the next pass.
        state_grew: Whether there is more to save from now on, so that a save is timed again.
        own_loss: The mean loss of these steps alone, where `metrics` cover earlier ones too.
    """

    steps: int
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    compiled: bool = False
    exhausted: bool = False
    learning_rate: float | None = None
    error: Exception | None = None
    input_wait_secs: float | None = None
    pause_secs: float = 0.0
    state_grew: bool = False
    own_loss: float | None = None

    @property
    def is_finite(self) -> bool:
        """Whether its `loss` is or, with none, each metric whose name ends so."""
        names = (
            ["loss"] if "loss" in self.metrics else [x for x in self.metrics if x.endswith("loss")]
        )
        return not self.steps or all(math.isfinite(self.metrics[name]) for name in names)


@dataclasses.dataclass(frozen=True)
class Checksum:
    """A setting that is too large to show, such as data or a traced step.

    Attributes:
        value: None until it is known, as for data that no pass has read yet.
        change: The sentence that says that it has changed.
        given: All else that the value follows from. Two are compared only if this is the same.
    """

    value: str | None
    change: str
    given: str = ""


class Runner:
    """Runs steps on a device. Only `train` is required; each other method adds one ability.

    Attributes:
        steps_per_epoch: The length of an epoch. A runner that learns it during the first pass
            returns from `train` early at that point, and sets it.
        epoch_origin: For a runner that counts epochs itself, since their lengths may differ: the
            step at which the present one began, and the epochs done by then.
        pending_steps: The steps since the weights were last updated, if gradients accumulate.
            Saves, stops and evaluations by the clock wait for the update.
        steps_per_update: How many steps such an update takes, as far as is known.
        own_step: For a trainer that has restored itself: the step from which it goes on.
        own_last_step: For a trainer that decides where it ends: that step, if it is known.
        scales_rate: Whether the steps follow the factor that `pace` gives.
        validation_steps: The number of validation batches, if it is known.
        is_chief: Whether this worker writes the run's files.
        self_checked_files: Patterns for the files of a checkpoint whose checksums `verify` checks
            itself. The engine keeps checksums of all others.
        compile_cache_folder: A local folder in which the framework keeps what it compiles, a file
            for each program. The engine carries those files from job to job.
        caches_on_one_worker: Whether the framework fills that folder on one worker alone, which
            need not be the chief. Otherwise only the chief's files are stored.
        machine_settings: Those of `settings` that come with the machine, such as a version. A
            finished run is still the same run when they differ.
    """

    steps_per_epoch: int | None = None
    epoch_origin: tuple[int, int] | None = None
    pending_steps: int = 0
    steps_per_update: int = 1
    own_step: int | None = None
    own_last_step: int | None = None
    scales_rate: bool = False
    validation_steps: int | None = None
    is_chief: bool = True
    self_checked_files: Sequence[str] = ()
    compile_cache_folder: str | None = None
    caches_on_one_worker: bool = False
    machine_settings: Sequence[str] = ()

    def train(self, steps: int) -> Loop:
        """Runs up to `steps` steps, and returns only once the device has finished them.

        Only a driver that runs the steps itself can do without it: see `Engine.job`.
        """
        raise NotImplementedError

    def evaluate(self, first: int, count: int) -> Loop:
        """Evaluates up to `count` batches from batch `first` on, where 0 begins a new pass.

        The metrics cover the pass so far. Training state must be left as it was. A runner may
        ignore both arguments and do the whole pass at once, with `exhausted=True`.
        """
        raise NotImplementedError

    def time_evaluation(self, secs: float) -> tuple[Loop, float]:
        """For a runner whose `evaluate` does a whole pass at once: tries batches for `secs`.

        Returns what came of them, and how long a whole pass is likely to take.
        """
        raise NotImplementedError

    def save(self, folder: str) -> None:
        """Writes all training state into `folder`, which exists."""

    def rehearse_save(self, folder: str) -> None:
        """For a runner whose `save` also writes elsewhere: writes as much, into `folder` alone."""
        self.save(folder)

    def background_save(self) -> Callable[[str], None] | None:
        """Copies the training state, and returns a function that writes the copy as `save` would.

        That function runs on another thread while training goes on, and on the chief alone. With
        None, as for a state that is too large to copy, `save` is called instead.
        """
        return None

    def parts(self) -> Mapping[str, Callable[[str], None]]:
        """State that seldom changes, such as frozen weights, for `save` to leave out.

        It is asked before each save. Each part has a name that follows from its content, and a
        function that writes it into a folder. One that is stored already is not written again.
        `verify` and `restore` find it in `parts/NAME`, beside the folder that they are given.
        """
        return {}

    def verify(self, folder: str) -> None:
        """Raises `DamagedCheckpointError` if `restore` could not read `folder`."""

    def restore(self, folder: str) -> None:
        """Reads what `save` wrote. With `rewind` or `tune_rate`, it also comes in mid-job."""
        raise UsageError(
            f"{type(self).__name__} has no restore(), so the run in this model_dir cannot be "
            "resumed. Give it save() and restore(), or choose a new model_dir."
        )

    def worker_state(self) -> Any:
        """What differs between workers, such as random generators: JSON values and NumPy arrays.

        A checkpoint has only the chief's files, but this of every worker, up to 1 MiB of each.
        """
        return None

    def restore_worker_state(self, state: Any) -> None:
        """Takes back what `worker_state` gave on this worker, after `restore` and before `seek`."""

    def reaches(self, url: str) -> bool:
        """Whether `save`, `verify` and `restore` can take this URL. Else they get a local copy."""
        return False

    def seek(self, step: int) -> Iterator[int]:
        """Moves the data to `step`. If that is slow, yields the batches skipped now and then.

        After `restart_data`, in this job or an earlier one, `step` counts from that fresh pass.
        """
        return iter(())

    def restart_data(self) -> bool:
        """Begins a fresh pass in place of a `seek`, or after one that was given up midway.

        Returns False if that comes to the same, because the data has no place to lose.
        """
        for _ in self.seek(0):
            pass
        return overrides(self, Runner, "seek")

    def enter_stage(self, stage: Stage) -> None:
        """Takes on a stage's optimizer and learning rate, after its `setup` has run."""

    def prepare(self, engine: AnyEngine) -> None:
        """Does the one-off work before this job's first step, such as compiling."""

    def pace(self, pace: Pace) -> None:
        """Says, before each loop, what share is spent and what the rates are multiplied by."""

    def skip(self, steps: int) -> Loop:
        """Passes over the batches of so many steps, which then count as done. `rewind` needs it."""
        raise NotImplementedError

    def why_not_anneal(self) -> str | None:
        """Why the rate cannot follow the factor alone, if there is a reason."""
        return None if self.scales_rate else "the runner has no pace(), or scales_rate is not set"

    def why_not_go_back(self) -> str | None:
        """Why `restore` and `seek` cannot take it back in mid-job, if there is a reason."""
        lacks = [x for x in ("save", "restore", "seek") if not overrides(self, Runner, x)]
        return f"the runner has no {lacks[0]}()" if lacks else None

    def reset_metrics(self) -> None:
        """Starts the training metrics afresh: before each loop, or each epoch if they count."""

    def look_ahead(self) -> None:
        """Sets `steps_per_epoch` if the last step was the last of a pass of unknown length."""

    def interrupt(self) -> None:
        """Asks the call in progress to return soon. Comes from another thread."""

    def steps_before_hang(self) -> int | None:
        """Comes from another thread, when an interrupted `train` or `evaluate` does not return.

        If that call is only waiting for input, and will change nothing more, this gives the train
        steps that it has done, and `save` follows on the same thread. Otherwise it gives None.
        """
        return None

    def weights_are_finite(self) -> bool:
        """Asked before each save, and after a loss that is not finite.

        Without this method, such a loss ends the run at once.
        """
        return True

    def finalize(self) -> bool:
        """Turns the weights into those to publish, and says whether they changed."""
        return False

    def checksum(self) -> object:
        """Any value that changes with the weights. It shows whether the last hooks changed them."""
        return None

    def export(self, folder: str) -> None:
        """Writes the model as it is now into a local `folder`: the final one, or the best."""

    def load_export(self, folder: str) -> None:
        """Takes on the final model's weights, when a run turns out to be over already.

        Raises `DamagedCheckpointError` if the export is cut or gone. It is then made again.
        """

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        """The least of each value over all workers, which all call this at the same points.

        All give equally many values, but how many differs from call to call.
        """
        return values

    @functools.cached_property
    def worker_index(self) -> int:
        """0 for the chief. Set it if there are over two workers, to the same in each job."""
        return 0 if self.is_chief else 1

    def settings(self) -> Mapping[str, Any]:
        """What the weights depend on, such as the seed, as JSON values.

        A resume names each that differs from the last job's, and a finished run is refused. None
        stands for one not known. Scores are never compared across a change of a setting whose name
        begins with `validation`, nor losses across one that ends with `loss`. It is asked after
        `restore` and `seek`. With any `Checksum`, it is asked again after `prepare`, at each save,
        and after the job's first evaluation in each stage.
        """
        return {}

    def caveats(self) -> Sequence[str]:
        """A sentence for each reason why a resume would not be exact, or this one was not.

        Asked after `prepare` and before each save. Each new one becomes a warning.
        """
        return ()

    def describe(self) -> Mapping[str, Any]:
        """Facts for `summary.json`: `loop_form` and `accelerator_type`."""
        return {}

    def describe_platform(self) -> str:
        """The framework's version, the devices, and whatever else timings and programs depend on.

        A job goes by an earlier one's only if this is the same. The engine knows the host's CPU.
        """
        return ""

    @property
    def has_epochs(self) -> bool:
        """Whether epochs exist, even if their length is not known yet."""
        return self.steps_per_epoch is not None

    @property
    def has_validation(self) -> bool:
        return overrides(self, Runner, "evaluate")

    @property
    def can_interrupt(self) -> bool:
        """Whether `interrupt` can be relied on, so that a loop of unknown length is safe."""
        return overrides(self, Runner, "interrupt")

    @property
    def has_fair_passes(self) -> bool:
        """Whether the first batches after `restart_data` are a random sample of all the data.

        Only then does a fresh pass take the place of a slow `seek` by default.
        """
        return False

    @property
    def compiles_in_data(self) -> bool:
        """Whether its programs hold large constants, which may be records of the user's data."""
        return False

    @property
    def uses_budget_share(self) -> bool:
        """Whether training depends on `Engine.budget_share`."""
        return False
