"""Learns what closing will take: by trying it, or from an earlier job that has."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable

from budget.job.agenda import Agenda
from budget.job.changes import Changes
from budget.job.course import Course
from budget.job.device import Device
from budget.job.evaluator import Evaluator
from budget.job.journal import Journal
from budget.job.pacer import Pacer
from budget.job.publisher import Publisher
from budget.job.saver import Saver
from budget.job.scores import Scores
from budget.job.staging import Staging
from budget.log import logger
from budget.store.summary import Rehearsed
from budget.timing import machine
from budget.timing.deadline import Deadline
from budget.timing.reserve import Work

_TIMED = (Work.EVAL, Work.SAVE, Work.EXPORT, Work.BEST)
# Timings that take more than this share of the time left are not believed without a rehearsal.
_MOST_ON_TRUST = 0.25


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    course: Course
    agenda: Agenda
    changes: Changes
    pacer: Pacer
    evaluator: Evaluator
    scores: Scores
    saver: Saver
    publisher: Publisher
    staging: Staging
    journal: Journal
    device: Device
    deadline: Deadline

    def parts(self) -> list[Callable[[], None]]:
        """What this job has to do, in order. It may stop between any two."""
        earlier = self.journal.rehearsed
        if self.device.agree(in_doubt=not (earlier and self._can_go_by(earlier))).in_doubt:
            logger.info("Rehearsing the closing work, to learn what it takes.")
            self.journal.rehearsed = None
            return [self._evaluate, self.saver.rehearse, self._export]
        assert earlier
        # The code may have other metrics by now, and only an evaluation shows their names.
        config = self.course.config
        needs_names = self.agenda.needs_a_score or config.keep_best or config.patience
        return [lambda: self._go_by(earlier), *([self._evaluate] if needs_names else [])]

    def _evaluate(self) -> None:
        names = []
        if self.device.runner.has_validation:
            names = self.evaluator.rehearse(count_batches=self.agenda.watches_val_batches)
            self.agenda.choose_score(names)
        self.scores.check(names)

    def _export(self) -> None:
        self.publisher.rehearse(with_best=bool(self.course.config.keep_best))
        costs = {work.value: self.deadline.reserve.expected(work) for work in _TIMED}
        costs[Work.EVAL_COMPILE.value] = self.evaluator.compile_secs
        self.journal.rehearsed = Rehearsed(self._conditions(), costs)

    def _can_go_by(self, earlier: Rehearsed) -> bool:
        runner = self.device.runner
        return (
            earlier.conditions == self._conditions()
            and not self.changes.found
            and earlier.step_secs > 0
            and sum(earlier.costs.values()) <= _MOST_ON_TRUST * self.deadline.time_left
            and not (runner.has_validation and runner.validation_steps is None)
        )

    def _go_by(self, earlier: Rehearsed) -> None:
        logger.info("An earlier job has timed the closing work on this kind of machine.")
        with self.staging.scratch() as scratch:
            (scratch / "probe").write(b"\n")
        self.deadline.reserve.borrow(earlier.costs)
        self.pacer.compare_with(earlier.step_secs)

    def _conditions(self) -> str:
        """A digest of all that the timings are known to depend on."""
        course, runner, config = self.course, self.device.runner, self.course.config
        facts = [
            [machine.processor(), machine.cores(), runner.describe_platform()],
            [self.staging.folder.root.url, config.keep_best],
            [course.position.stage, sorted(course.position.settings.items())],
            [runner.has_validation, runner.validation_steps],
        ]
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]
