"""What the losses so far say: whether training has jumped, or has diverged."""

from __future__ import annotations

import dataclasses
import math

from budget.log import logger
from budget.store.summary import Result

# A loss has jumped once it is both this many standard deviations and this share above a usual one.
_DEVIATIONS, _SHARE = 6.0, 0.5
# What is usual goes by at least the first of these numbers of loops, and by about the second.
_FEWEST_LOOPS, _MOST_LOOPS = 5, 32
_LOOPS_BEFORE_A_WARNING = 3
# A loss stays not finite if it is so in this many steps in a row, or in the run's last few.
_STEPS_THAT_STAY, _LAST_STEPS_THAT_STAY = 100, 5


class NotFiniteError(Exception):
    """Ends a job that has diverged, with nothing more saved. See `Health.verdict`."""


@dataclasses.dataclass
class Health:
    """A checkpoint stores these fields by name. All workers feed it the same losses.

    Attributes:
        loops, mean, variance: Of the usual losses in this stage.
        bar: The lowest that they have ever set. A loss above it has jumped.
        good_step: Where the last loop with a usual loss ended.
        bad_loops: How many loops have come since.
        finite_step: Where the last loop with a finite loss ended.
        bad_steps: None while the loss is finite. One bad step spoils the mean of a whole loop, so
            steps are then run singly, and this counts those in a row whose loss is not finite.
    """

    loops: int = 0
    mean: float = 0.0
    variance: float = 0.0
    bar: float = math.inf
    good_step: int | None = None
    bad_loops: int = 0
    finite_step: int | None = None
    bad_steps: int | None = None

    def __post_init__(self) -> None:
        self._said: set[str] = set()
        self._fault = "The weights stopped being finite"
        self._sound_step = 0

    @property
    def is_in_doubt(self) -> bool:
        return self.bad_steps is not None

    @property
    def step_to_keep(self) -> int | None:
        """The last checkpoint up to this step must stay, however many follow it."""
        return self.good_step if self.bad_loops else None

    def forget_the_usual(self) -> None:
        """A new stage may have another loss."""
        self.loops, self.bar, self.bad_loops = 0, math.inf, 0

    def note_finite(self, step: int, loss: float | None) -> None:
        self.finite_step, self.bad_steps = step, None
        if loss is not None and loss > self.bar:
            self.bad_loops += 1
            return
        self.good_step, self.bad_loops = step, 0
        self._said.discard("jump")
        if loss is None:
            return
        self.loops += 1
        weight, gap = 1 / min(self.loops, _MOST_LOOPS), loss - self.mean
        self.mean += weight * gap
        self.variance = (1 - weight) * (self.variance + weight * gap * gap)
        if self.loops >= _FEWEST_LOOPS:
            margin = max(_DEVIATIONS * math.sqrt(self.variance), _SHARE * abs(self.mean))
            self.bar = min(self.bar, self.mean + margin)

    def note_not_finite(self, first: int, last: int, *, is_harmless: bool) -> None:
        """For a loop from step `first` to `last`. It raises unless training may go on.

        Args:
            is_harmless: Whether the weights are known to be finite, and no hook minds.
        """
        self.bad_steps = 0 if self.bad_steps is None else self.bad_steps + 1
        self.bad_loops += 1
        if not is_harmless:
            self._fault, self._sound_step = "The loss stopped being finite", first
            raise NotFiniteError
        self._sound_step = last
        self._warn_once(
            "not finite",
            f"The loss was not finite between steps {first:,} and {last:,}. The weights are, so "
            "training goes on, unless the loss stays so.",
        )
        self.require_recovery(_STEPS_THAT_STAY)

    def note_sound_weights(self, step: int) -> None:
        self._sound_step = step

    def require_recovery(self, within_steps: int = _LAST_STEPS_THAT_STAY) -> None:
        if (self.bad_steps or 0) >= within_steps:
            self._fault = "The loss has stayed not finite"
            self._sound_step = self.finite_step or 0
            raise NotFiniteError

    def warn_of_a_jump(self, loss: float | None) -> None:
        """Call it at a save, which is when a jump could cost something."""
        if self.bad_loops >= _LOOPS_BEFORE_A_WARNING and not self.is_in_doubt:
            self._warn_once(
                "jump",
                f"The loss has jumped from about {self.mean:.4g} to {loss:.4g}, after step "
                f"{self.good_step:,}. The last checkpoint up to that step, if there is one, is "
                "kept for as long as the loss stays up.",
            )

    def verdict(self, result: Result) -> str:
        """What is known of a divergence, and what is left of the run."""
        saved = (
            "No checkpoint had been saved yet"
            if result.saved_step is None
            else f"The last checkpoint is of step {result.saved_step:,}, and nothing later is saved"
        )
        return (
            f"{self._fault} between steps {self._sound_step:,} and {result.step:,}. {saved}. "
            "Look for bad input or too high a learning rate."
        )

    def _warn_once(self, topic: str, warning: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", warning)
