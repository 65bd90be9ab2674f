"""What the losses so far say: whether training has jumped, or has diverged."""

from __future__ import annotations

import dataclasses
import math

from budget.log import logger
from budget.store.summary import Result

# A loss has jumped once the model has lost this share of what it had learned. If that is less than
# the second share of the loss, the loss must rise by the third times its size.
_LOST, _LEAST_LEARNED, _RISE = 0.3, 0.25, 4.0
# It must also be this many times as far above the usual as a loop's is on average: 5 deviations.
_NOISE = 12.0
# What is usual goes by about this many steps, and counts from the second number of loops on.
_USUAL_STEPS, _FEWEST_LOOPS = 100, 3
# At any time, a loss has jumped if it is this many times its scale, which is at least 1. A scale
# may double in so many steps, as a healthy loss does in reinforcement learning.
_EXPLOSION, _DOUBLING_STEPS = 100.0, 100
# A jump is a *blow-up* if the loss stays up for this many steps after the loop in which it came.
STEPS_THAT_STAY_UP = 50
_LOOPS_BEFORE_A_WARNING = 3
# A loss stays not finite if it is so in this many steps in a row, or in the run's last few.
_STEPS_THAT_STAY, LAST_STEPS = 100, 5


class NotFiniteError(Exception):
    """Ends a job that has diverged, with nothing more saved. See `Health.verdict`."""


@dataclasses.dataclass
class Health:
    """A checkpoint stores these fields by name. All workers feed it the same losses.

    Attributes:
        steps, loops: How many of this stage have had a usual loss.
        first, usual, noise: Of those: the first, their level, and how far they lie above that.
        scale: The size of the loss, whatever its sign. It is slow to rise.
        caution: What the margin above the usual is multiplied by. Each false alarm raises it.
        good_from, good_step: Where the last loop with a usual loss began and ended.
        bad_loops, jumped_by: How many loops have come since, and where the first of them ended.
        finite_step: Where the last loop with a finite loss ended.
        bad_steps: None while the loss is finite. One bad step spoils the mean of a whole loop, so
            steps are then run singly, and this counts those in a row whose loss is not finite.
    """

    steps: int = 0
    loops: int = 0
    first: float = 0.0
    usual: float = 0.0
    noise: float = 0.0
    scale: float = math.inf
    caution: float = 1.0
    good_from: int = 0
    good_step: int = 0
    bad_loops: int = 0
    jumped_by: int = 0
    finite_step: int | None = None
    bad_steps: int | None = None

    def __post_init__(self) -> None:
        self._said: set[str] = set()
        self._fault = "The weights stopped being finite"
        self._sound_step = 0
        self._has_given_up = self._has_exploded = False

    @property
    def is_in_doubt(self) -> bool:
        return self.bad_steps is not None

    @property
    def highest_bar(self) -> float:
        """No healthy loss lies above it. It hardly depends on where loops have ended."""
        return _EXPLOSION * self.scale

    @property
    def bar(self) -> float:
        """A loss above it has jumped."""
        if not self.steps:
            return math.inf
        if self.loops < _FEWEST_LOOPS:
            return self.usual + self.caution * _RISE * self.scale
        learned, size = self.first - self.usual, max(abs(self.first), abs(self.usual))
        margin = _LOST * learned if learned > _LEAST_LEARNED * size else _RISE * size
        return min(self.highest_bar, self.usual + self.caution * max(margin, _NOISE * self.noise))

    @property
    def has_blown_up(self) -> bool:
        return self.bad_loops > 1 and (self.finite_step or 0) >= self.jumped_by + STEPS_THAT_STAY_UP

    @property
    def is_up(self) -> bool:
        """Whether the loss has jumped, in more than a noisy step or two. No run should end so."""
        is_long = (self.finite_step or 0) - self.good_step >= LAST_STEPS
        return bool(self.bad_loops) and not self.is_in_doubt and (is_long or self._has_exploded)

    def forget_the_usual(self, step: int, *, is_healthy: bool = False) -> None:
        """A new stage may have another loss, and so may one whose jump has turned out healthy."""
        self.steps = self.loops = self.bad_loops = 0
        self.good_from = self.good_step = step
        self.caution, self.scale = 2 * self.caution if is_healthy else 1.0, math.inf

    def note_finite(self, first: int, last: int, loss: float | None) -> None:
        """For a loop from step `first` to `last`."""
        self.finite_step, self.bad_steps = last, None
        self._has_exploded = (loss or 0.0) > self.highest_bar
        if loss is not None and loss > self.bar:
            return self._note_a_bad_loop(last)
        self.good_from, self.good_step, self.bad_loops = first, last, 0
        self._said.discard("jump")
        if not self.steps:
            self.first, self.usual, self.noise, self.loops = loss or 0.0, loss or 0.0, 0.0, 0
        self.steps, self.loops = self.steps + last - first, self.loops + 1
        if loss is not None:
            weight = min(1.0, (last - first) / min(self.steps, _USUAL_STEPS))
            self.noise += min(weight, 0.25) * (max(0.0, loss - self.usual) - self.noise)
            self.usual += weight * (loss - self.usual)
            most = self.scale * 2 ** min((last - first) / _DOUBLING_STEPS, 100)
            self.scale = min(max(1.0, abs(self.usual), abs(self.first)), most)

    def note_not_finite(self, first: int, last: int, *, is_harmless: bool) -> None:
        """For a loop from step `first` to `last`. It raises unless training may go on.

        Args:
            is_harmless: Whether the weights are known to be finite, and no hook minds.
        """
        self.bad_steps = 0 if self.bad_steps is None else self.bad_steps + 1
        self._note_a_bad_loop(last)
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

    def _note_a_bad_loop(self, last: int) -> None:
        self.jumped_by = self.jumped_by if self.bad_loops else last
        self.bad_loops += 1

    def note_sound_weights(self, step: int) -> None:
        self._sound_step = step

    def require_recovery(self, within_steps: int = LAST_STEPS) -> None:
        if (self.bad_steps or 0) >= within_steps:
            self._fault = "The loss has stayed not finite"
            self._sound_step = self.finite_step or 0
            raise NotFiniteError

    def warn_of_a_jump(self, loss: float | None) -> None:
        """Call it at a save, which is when a jump could cost something."""
        if self.bad_loops >= _LOOPS_BEFORE_A_WARNING and not self.is_in_doubt:
            self._warn_once(
                "jump",
                f"The loss has jumped from about {self.usual:.4g} to {loss:.4g}, after step "
                f"{self.good_step:,}. The last checkpoint up to that step, if there is one, is "
                "kept for as long as the loss stays up. With --rewind, a run goes back by itself.",
            )

    def give_up(self, why: str) -> None:
        self._fault, self._has_given_up = why, True

    def verdict(self, result: Result) -> str:
        """What is known of a divergence, and what is left of the run."""
        if self._has_given_up:
            return (
                f"{self._fault}. The last good model, of step {result.step:,}, is saved and "
                "exported. Mend the input or lower the rate, or go on with more time or --rewind."
            )
        saved = (
            "No checkpoint had been saved yet"
            if result.saved_step is None
            else f"The last checkpoint is of step {result.saved_step:,}, and nothing later is saved"
        )
        return (
            f"{self._fault} between steps {self._sound_step:,} and {result.step:,}. {saved}. "
            "Look for bad input or too high a learning rate, or have the run go back and leave a "
            "bad batch out, with --rewind=3."
        )

    def _warn_once(self, topic: str, warning: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", warning)
