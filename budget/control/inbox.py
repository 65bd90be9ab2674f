"""The one way in for whatever asks something of a job."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

from budget.control.signals import Signals
from budget.log import logger
from budget.stops import Stop
from budget.store.mailbox import Action, Answer
from budget.text import printable
from budget.timing import slurm
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline


@dataclasses.dataclass(frozen=True)
class Order:
    """A request from another process, which waits for a `reply`."""

    action: Action
    secs: float
    reply: Callable[[Answer], None]


class Inbox:
    """Takes requests from signals, hooks, callbacks, the TPU monitor and other processes.

    Any thread may post, and any may look. The main loop looks before each loop, and
    acts on a request once all workers have agreed on it.

    Attributes:
        end: Why the run is to end, once that is asked for.
        waits_for_save: Whether a save is asked for that training must wait for.
        failure: The first error of a hook or of the input. It is raised once the job has saved.
    """

    def __init__(self, clock: Clock, signals: Signals, deadline: Deadline) -> None:
        self.end: Stop | None = None
        self.waits_for_save = self._saves_behind = self.device_is_lost = False
        self.failure: BaseException | None = None
        self._clock = clock
        self._signals = signals
        self._deadline = deadline
        self._orders: collections.deque[Order] = collections.deque()
        self._posted: set[Action] = set()

    def end_run(self, end: Stop = Stop.REQUESTED) -> None:
        self.end = end

    def save(self, *, behind: bool = False) -> None:
        """It stays asked for until a save begins."""
        if behind:
            self._saves_behind = True
        else:
            self.waits_for_save = True

    @property
    def wants_save(self) -> bool:
        return self.waits_for_save or self._saves_behind

    def take_save(self) -> None:
        self._saves_behind = self.waits_for_save = False

    def post(self, order: Order) -> None:
        if order.action is Action.STOP:
            self.end_run()
        elif order.action is not Action.PAUSE:
            self._orders.append(order)
        self._posted.add(order.action)

    @property
    def order(self) -> Order | None:
        """The next that is to be carried out."""
        return self._orders[0] if self._orders else None

    def take_order(self) -> Order | None:
        return self._orders.popleft() if self._orders else None

    @property
    def is_waiting(self) -> bool:
        """Whether something waits for the loop in hand to end."""
        return self.waits_for_save or bool(self._orders) or Action.STOP in self._posted

    def limit_time(self, secs: float) -> bool:
        """Adds a time limit, `secs` from now, and returns whether it is the earliest."""
        is_earliest = secs < self._deadline.time_left
        self._deadline.limit(self._clock.now() + secs)
        return is_earliest

    def follow_slurm(self) -> float:
        """Asks Slurm for its limit again. See `Deadline.follow_slurm`."""
        return self._deadline.follow_slurm(slurm.ask_for_the_end())

    def lose_device(self) -> None:
        self.device_is_lost = True

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        if error is not self.failure:
            logger.error("After the first error came another: %s", printable(repr(error)))

    @property
    def urgent_stop(self) -> Stop | None:
        """A stop that does not wait for an evaluation: a failure, a signal, a pause or a loss."""
        if self.failure:
            return Stop.ERROR
        paused = Stop.PAUSED if Action.PAUSE in self._posted else None
        return self._signals.poll() or (Stop.PREEMPTED if self.device_is_lost else paused)

    def stop(self, step_secs: float | None = None) -> Stop | None:
        """An urgent stop or, if no step of this length fits any more, the time limit."""
        time_is_up = not self._deadline.steps_that_fit(step_secs, self._deadline.cutoff())
        return self.urgent_stop or (self._deadline.stop if time_is_up else None)
