"""Tells a resume from another run. This is the one place where the two are compared."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from budget.errors import UsageError
from budget.job.course import Course
from budget.job.device import Device
from budget.job.evaluator import Evaluator
from budget.log import logger
from budget.overrides import overrides
from budget.runner import Checksum, Runner
from budget.stages import Stage
from budget.text import printable

# These differ from job to job as a matter of course.
_OF_ONE_JOB = ("model_dir", "deadline")
# Format 2 knew a function by a checksum of its bytecode, which nothing can be compared with now.
_OF_BYTECODE = re.compile(r"(?<![\w>])(?!items )[A-Za-z_<][\w>]* #[0-9a-f]{8}")
# Another machine or precision may move a score by this share.
_SCORE_TOLERANCE = 0.05
_NO_SEEK = (
    "The runner has no seek(), so after a resume its data may not be where it was. Give it one, "
    "which does nothing if restore() brings the data back."
)


@dataclasses.dataclass
class Changes:
    """Compares the runner's settings with the position's, which then takes them on.

    Attributes:
        found: A sentence for each setting that differs in this job, by its name.
    """

    course: Course
    device: Device
    evaluator: Evaluator

    def __post_init__(self) -> None:
        self.found: dict[str, str] = {}
        self._checksums: dict[str, Checksum] = {}

    def compare(self) -> None:
        """At the start of a job. It says nothing yet, since the job may be refused."""
        course, given = self.course, self.device.settings()
        # The last stage's length is an end like any other.
        plain: dict[str, Any] = {
            f"the length of stage {n}": _length(s) for n, s in enumerate(course.stages[:-1], 1)
        }
        plain |= {name: one for name, one in given.items() if not isinstance(one, Checksum)}
        settings = json.loads(json.dumps(plain))
        stored = course.position.settings.items()
        before = {name: one for name, one in stored if not _OF_BYTECODE.search(str(one))}
        self._note(
            {
                name: f"At step {course.position.step:,}, {_changed(name, old, new)}"
                for name, old, new in _differences(before, settings)
                if None not in (old, new)
            }
        )
        known = {name: value for name, value in settings.items() if value is not None}
        course.move(settings={**settings, **before, **known})
        self._compare_checksums(given)

    def take_stock(self) -> None:
        """Warns of all that is new. Some checksums and caveats show only as the job goes on."""
        self._compare_again()
        self.warn()
        for caveat in self.device.caveats():
            self.course.note_change(caveat)

    def warn(self) -> None:
        for sentence in self.found.values():
            self.course.note_change(sentence)

    def _compare_again(self) -> None:
        """Data that is drawn anew for each pass is no other data, and a second pass shows that."""
        if not self._checksums:
            return
        given = self.device.settings()
        if self.device.agree(changed=_is_of_validation(self._differing(given))).changed:
            self._evaluate()
            given = self.device.settings()
        self._compare_checksums(given)

    def compare_scores(self) -> None:
        """For a finished run. An evaluation shows what no setting does, such as another metric."""
        now = self.course.position
        has_scores = self.device.runner.has_validation and now.val_metrics
        if self.device.agree(changed=bool(self._of_another_run)).changed:
            return
        if not (self._checksums and has_scores and (scores := self._evaluate())):
            return
        self._compare_again()
        name = next((n for n, x in scores.items() if _is_far(x, now.val_metrics.get(n, x))), None)
        differs = self.device.agree(changed=bool(name) and now.scored_as_saved).changed
        # An evaluation that is random says nothing.
        if differs and self._evaluate() == scores and name and not self._of_another_run:
            self.found["score"] = printable(
                f"Its weights scored {name}={now.val_metrics[name]:.4g}, and now score "
                f"{scores[name]:.4g}."
            )

    @property
    def _of_another_run(self) -> list[str]:
        """What was found, less what only tells of another machine."""
        of_the_machine = self.device.runner.machine_settings
        return [text for name, text in self.found.items() if name not in of_the_machine]

    def _evaluate(self) -> dict[str, float] | None:
        fits = self.evaluator.fits(before_save=True)
        return self.evaluator.run(before_save=True) if fits else None

    def refuse_another_run(self, folder: str) -> None:
        """For a run that has reached its end. Its result would pass for that of these settings."""
        found, step = self._of_another_run, f"At step {self.course.position.step:,}, "
        if self.device.agree(changed=bool(found)).changed:
            listed = "".join(f"\n  {text.removeprefix(step)}" for text in found)
            raise UsageError(
                f"The run in {folder!r} has reached its end, and this is another run:{listed}\n"
                "Nothing was changed. Choose a new model_dir, or raise the limit to train on."
            )
        self.found = {}

    def compare_options(self, before: Mapping[str, Any]) -> None:
        """The engine's options only say how far the run goes, and when it pauses."""
        for name, old, new in _differences(before, self.course.config.as_json()):
            if name not in _OF_ONE_JOB:
                logger.info("Since the last job, %s", _changed(name, old, new))

    def check_the_way_back(self) -> None:
        if self.course.position.step and not overrides(self.device.runner, Runner, "seek"):
            self.course.note_change(_NO_SEEK)

    def restore_hooks(self, states: Mapping[str, Any]) -> None:
        course = self.course
        course.hooks.set_state(states)
        for name in states:
            if name not in course.hooks:
                course.note_change(
                    f"At step {course.position.step:,}, hook {name!r} is gone, with its state."
                )

    def _compare_checksums(self, given: Mapping[str, Any]) -> None:
        self._checksums = {name: one for name, one in given.items() if isinstance(one, Checksum)}
        self._note(self._differing(given))
        known = {name: [one.given, one.value] for name, one in self._checksums.items() if one.value}
        self.course.move(checksums={**self.course.position.checksums, **known})

    def _differing(self, given: Mapping[str, Any]) -> dict[str, str]:
        """Other workers may read other files than the chief, whose checksums are stored."""
        stored = self.course.position.checksums if self.device.runner.is_chief else {}
        return {
            name: printable(one.change)
            for name, (was_given, value) in stored.items()
            if isinstance(one := given.get(name), Checksum)
            and one.given == was_given
            and one.value not in (None, value)
        }

    def _note(self, found: dict[str, str]) -> None:
        self.found |= found
        now, of_loss = self.course.position, any(name.endswith("loss") for name in found)
        agreed = self.device.agree(changed=_is_of_validation(found), in_doubt=of_loss)
        self.course.move(
            validation_changes=now.validation_changes + agreed.changed,
            loss_changes=now.loss_changes + agreed.in_doubt,
        )


def _is_of_validation(names: Iterable[str]) -> bool:
    return any(name.startswith("validation") for name in names)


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
