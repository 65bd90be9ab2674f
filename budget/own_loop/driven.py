"""What is the same for every runner whose steps are taken by someone else."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from budget.control.host import Host
from budget.control.signals import Signals
from budget.frameworks import loaded
from budget.own_loop.means import Means
from budget.pace import Pace
from budget.runner import Runner
from budget.timing import slurm

# Twice what Python needs to exit with a trainer loaded.
_EXIT_SECS = 2.5
# These steps need the interpreter, which the watch takes from them.
_POLL_SECS = 0.1


class DrivenRunner(Runner):
    """
    Attributes:
        means, present_pace: Of the loop in hand.
        is_interrupted: Whether that loop should end. Its driver clears this before the next.
        resume_call: How a trainer's user goes on from its last checkpoint.
    """

    resume_call = ""

    def __init__(self) -> None:
        self.cluster = loaded.cluster()
        self.is_chief, self.worker_index = self.cluster.index == 0, self.cluster.index
        self.means, self.present_pace = Means(), Pace()
        self.is_interrupted = False

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        return self.cluster.least(values)

    def pace(self, pace: Pace) -> None:
        self.present_pace = pace

    def interrupt(self) -> None:
        self.is_interrupted = self.can_interrupt

    @property
    def can_interrupt(self) -> bool:
        """Many workers end a loop as planned: to agree at each step would cost too much."""
        return self.cluster.size == 1

    @property
    def has_epochs(self) -> bool:
        return True

    def describe_platform(self) -> str:
        platforms = ", ".join(one.platform() for one in loaded.frameworks())
        return f"{platforms}, in {self.cluster.size} processes"

    def host(self, began: float, options: Mapping[str, Any], later_secs: float = 0.0) -> Host:
        """A duration is kept by the call. A date, or Slurm's limit, is for the whole process."""
        later_secs += _EXIT_SECS if options.get("deadline") or slurm.job_id() else 0.0
        return Host(
            signals=Signals(at_once=self.interrupt),
            started_at=began,
            exit_secs=later_secs,
            poll_secs=_POLL_SECS,
            trainers_resume=self.resume_call,
        )
