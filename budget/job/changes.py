"""Tells a resume from another run. This is the one place where the two are compared."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from budget.errors import UsageError
from budget.job.context import Context
from budget.log import logger
from budget.runner import Checksum
from budget.stages import Stage
from budget.text import printable

# These differ from job to job as a matter of course.
_OF_ONE_JOB = ("model_dir", "deadline", "anneal")  # The last is compared as a setting.
# Format 2 knew a function by a checksum of its bytecode, which nothing can be compared with now.
_OF_BYTECODE = re.compile(r"(?<![\w>])(?!items )[A-Za-z_<][\w>]* #[0-9a-f]{8}")
_OF_A_RATE = re.compile(r"(learning_rate|\blr)\W*$")
# Another machine or precision may move a score by this share.
_SCORE_TOLERANCE = 0.05

Evaluate = Callable[[], Mapping[str, float] | None]


class Changes:
    """Compares the runner's settings with the position's, which then takes them on.

    Attributes:
        found: A sentence for each setting that differs in this job, by its name.
    """

    def __init__(self, job: Context) -> None:
        self.found: dict[str, str] = {}
        self._job = job
        self._has_checksums = False

    def compare(self) -> None:
        """At the start of a job. It says nothing yet, since the job may be refused."""
        state, given = self._job.state, self._job.calls.settings()
        # The last stage's length is an end like any other.
        plain: dict[str, Any] = {
            f"the length of stage {n}": _length(s) for n, s in enumerate(state.stages[:-1], 1)
        }
        plain["anneal"] = bool(state.config.annealer)
        plain["the step at which the rate reaches 0"] = state.config.annealer and state.last_step()
        plain |= {name: one for name, one in given.items() if not isinstance(one, Checksum)}
        settings = json.loads(json.dumps(plain))
        stored = state.position.settings.items()
        before = {name: one for name, one in stored if not _OF_BYTECODE.search(str(one))}
        before = {"anneal": False} | before if state.is_resumed else before
        known = {name: value for name, value in settings.items() if value is not None}
        state.settings_read({**settings, **before, **known})
        self._has_checksums = any(isinstance(one, Checksum) for one in given.values())
        found = {
            name: f"At step {state.position.step:,}, {_changed(name, old, new)}"
            for name, old, new in _differences(before, known)
            if old is not None
        }
        if any(map(_OF_A_RATE.search, found)):
            state.rate_edited()
        self._take_on(given, found | self._differing(given))

    def take_stock(self, evaluate: Evaluate | None = None) -> None:
        """Warns of all that is new. Some checksums and caveats show only as the job goes on."""
        self._compare_again(evaluate)
        self.warn()
        for caveat in self._job.calls.caveats():
            self._job.state.deviated(caveat)

    def warn(self) -> None:
        for sentence in self.found.values():
            self._job.state.deviated(sentence)

    def _compare_again(self, evaluate: Evaluate | None) -> None:
        """Validation data that is drawn anew for each pass is no other data.

        A second pass shows that, so without `evaluate` such a difference is left for later.
        """
        if not self._has_checksums:
            return
        given = self._job.calls.settings()
        in_doubt = {name for name in self._differing(given) if name.startswith("validation")}
        if not evaluate:
            given = {name: one for name, one in given.items() if name not in in_doubt}
        elif self._job.workers.any("whether the validation data differs", in_doubt):
            evaluate()
            given = self._job.calls.settings()
        self._take_on(given, self._differing(given))

    def compare_scores(self, evaluate: Evaluate) -> None:
        """For a finished run. An evaluation shows what no setting does, such as another metric."""
        now, workers = self._job.state.position, self._job.workers
        if workers.any("whether a setting differs", self._of_another_run):
            return
        has_scores = self._job.runner.has_validation and now.val_metrics
        if not (self._has_checksums and has_scores and (scores := evaluate())):
            return
        self._compare_again(evaluate)
        name = next((n for n, x in scores.items() if _is_far(x, now.val_metrics.get(n, x))), None)
        differs = workers.any("whether a score differs", name and now.scored_as_saved)
        # An evaluation that is random says nothing.
        if differs and evaluate() == scores and name and not self._of_another_run:
            self.found["score"] = printable(
                f"Its weights scored {name}={now.val_metrics[name]:.4g}, and now score "
                f"{scores[name]:.4g}."
            )

    @property
    def _of_another_run(self) -> list[str]:
        """What was found, less what only tells of another machine."""
        of_the_machine = self._job.runner.machine_settings
        return [text for name, text in self.found.items() if name not in of_the_machine]

    def refuse_another_run(self) -> None:
        """For a run that has reached its end. Its result would pass for that of these settings."""
        job, found = self._job, self._of_another_run
        if job.workers.any("whether this is another run", found):
            step = f"At step {job.state.position.step:,}, "
            listed = "".join(f"\n  {text.removeprefix(step)}" for text in found)
            raise UsageError(
                f"The run in {job.folder.root.url!r} has reached its end, and this is another run:"
                f"{listed}\nNothing was changed. Choose a new model_dir, or raise the limit to "
                "train on."
            )
        self.found = {}

    def compare_options(self, before: Mapping[str, Any]) -> None:
        """The engine's options only say how far the run goes, and when it pauses."""
        for name, old, new in _differences(before, self._job.config.as_json()):
            if name not in _OF_ONE_JOB:
                logger.info("Since the last job, %s", _changed(name, old, new))

    def _differing(self, given: Mapping[str, Any]) -> dict[str, str]:
        """Other workers may read other files than the chief, whose checksums are stored."""
        stored = self._job.state.position.checksums if self._job.runner.is_chief else {}
        return {
            name: printable(one.change)
            for name, (was_given, value) in stored.items()
            if isinstance(one := given.get(name), Checksum)
            and one.given == was_given
            and one.value not in (None, value)
        }

    def _take_on(self, given: Mapping[str, Any], found: dict[str, str]) -> None:
        state, workers = self._job.state, self._job.workers
        self.found |= found
        known = {name: x for name, x in given.items() if isinstance(x, Checksum) and x.value}
        state.checksums_read({name: [one.given, one.value] for name, one in known.items()})
        of_validation = any(name.startswith("validation") for name in found)
        of_loss = any(name.endswith("loss") for name in found)
        state.scores_voided(
            by_validation=workers.any("whether the validation has changed", of_validation),
            by_loss=workers.any("whether the loss has changed", of_loss),
        )


def _is_far(new: float, old: float) -> bool:
    is_close = math.isclose(new, old, rel_tol=_SCORE_TOLERANCE, abs_tol=1e-4)
    return math.isfinite(new - old) and not is_close


def _length(stage: Stage) -> str:
    if stage.share:
        return f"{stage.share:.4g} of the budget"
    return f"{stage.steps} steps" if stage.steps else f"{stage.epochs} epochs"


def _differences(
    before: Mapping[str, Any], after: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    for name, new in after.items():
        if name in before and json.dumps(before[name]) != json.dumps(new):
            yield name, before[name], new


def _changed(name: str, old: object, new: object) -> str:
    return printable(f"{name} has changed: it was {old}, and is now {new}.")
