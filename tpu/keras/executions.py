"""The steps at which `model.fit` calls batch methods.

It calls them around each *execution*: `steps_per_execution` steps, counted from the start of the
epoch, or as many as the epoch has left. Executions are numbered from 1, over the whole run.
"""

from __future__ import annotations

import dataclasses
import math

from budget import Trigger
from budget.progress import Progress


@dataclasses.dataclass(frozen=True)
class Executions:
    """Executions of `size` steps, as seen from `now`."""

    size: int
    now: Progress

    @property
    def done(self) -> int:
        return self.now.epoch * self._per_epoch + self._steps_in_epoch // self.size

    @property
    def is_between_two(self) -> bool:
        return self._steps_in_epoch % self.size == 0

    def first_batch(self, number: int) -> int:
        return self._place(number)[1]

    def last_batch(self, number: int) -> int:
        """As Keras counts it, even where the epoch ends before that batch."""
        return self.first_batch(number) + self.size - 1

    def steps_before(self, number: int) -> int:
        epoch, batch = self._place(number)
        return (self.now.step_at(epoch) or 0) + batch

    def number_after(self, steps: int) -> int:
        """The execution that takes the next step, once `steps` more are done."""
        later = dataclasses.replace(self.now, step=self.now.step + steps)
        return Executions(self.size, later).done + 1

    def _place(self, number: int) -> tuple[int, int]:
        if not self._per_epoch:
            return self.now.epoch, (number - 1) * self.size
        epoch, index = divmod(number - 1, self._per_epoch)
        return epoch, index * self.size

    @property
    def _per_epoch(self) -> int:
        """0 while no epoch has an end."""
        return math.ceil((self.now.steps_per_epoch or 0) / self.size)

    @property
    def _steps_in_epoch(self) -> int:
        return self.now.step - (self.now.step_at(self.now.epoch) or 0)


class Cadence:
    """The executions around which a callback does something. This one stands for all of them.

    Attributes:
        reads_logs: Whether what it does there depends on the logs.
    """

    reads_logs = True

    def wants(self, number: int) -> bool:
        """Whether to call it around this execution, if loops are cut there."""
        return True

    def next_after(self, number: int, executions: Executions) -> int | None:
        """The next execution around which loops must be cut."""
        return number + 1

    def catch_up(self, executions: Executions) -> None:
        """Makes up for the calls that were left out, just before the next one."""


@dataclasses.dataclass(frozen=True)
class Begins(Trigger):
    """Fires on the first step of each execution that `cadence` wants."""

    size: int
    cadence: Cadence

    def fires(self, before: Progress, after: Progress) -> bool:
        executions = Executions(self.size, before)
        return executions.is_between_two and self.cadence.wants(executions.done + 1)

    def next_step(self, now: Progress) -> int | None:
        executions = Executions(self.size, now)
        begun = executions.done + (not executions.is_between_two)
        number = self.cadence.next_after(begun, executions)
        return None if number is None else executions.steps_before(number) + 1


@dataclasses.dataclass(frozen=True)
class Ends(Trigger):
    """Fires on the last step of each execution that `cadence` wants."""

    size: int
    cadence: Cadence

    def fires(self, before: Progress, after: Progress) -> bool:
        executions = Executions(self.size, after)
        return executions.is_between_two and self.cadence.wants(executions.done)

    def next_step(self, now: Progress) -> int | None:
        executions = Executions(self.size, now)
        number = self.cadence.next_after(executions.done, executions)
        return None if number is None else executions.steps_before(number + 1)
