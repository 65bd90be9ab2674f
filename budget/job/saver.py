"""Writes checkpoints, at once or behind training, and knows what that costs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from budget.control.inbox import Inbox
from budget.job.changes import Changes
from budget.job.course import Course
from budget.job.device import Device
from budget.job.flight import Flight
from budget.job.journal import Journal
from budget.job.position import Position
from budget.job.staging import Staging, Write
from budget.log import logger
from budget.overrides import overrides
from budget.runner import Runner
from budget.store import arrays
from budget.store.files import Location
from budget.store.folder import RunFolder
from budget.text import printable
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.durations import format_secs
from budget.timing.reserve import Work
from budget.timing.spacing import Spacing
from budget.triggers import Auto

_SAVING = "save a checkpoint in"
# The hooks' state is looked at this often, or less if that would take over this share of the time.
_WEIGH_SECS = 1.0
_WEIGH_SHARE = 0.002
_SMALL_BYTES = 1 << 20
# A background write is taken to hang after this many times its usual time, and a minute.
_OVERDUE = 10
_PATIENCE_SECS = 60.0


@dataclasses.dataclass(frozen=True)
class _Behind:
    """A save in the background, and how the run stood when it began."""

    flight: Flight
    position: Position
    blocked_secs: float
    train_secs: float


@dataclasses.dataclass(eq=False)
class Saver:
    """At most one save is under way. Whatever else would write a checkpoint's files waits for it.

    Attributes:
        saved: The position that the newest checkpoint holds, or will once it is written.
    """

    folder: RunFolder
    staging: Staging
    course: Course
    device: Device
    journal: Journal
    changes: Changes
    inbox: Inbox
    deadline: Deadline
    spacing: Spacing
    clock: Clock

    def __post_init__(self) -> None:
        self.saved: Position | None = None
        self._reserve = self.deadline.reserve
        self._behind: _Behind | None = None
        self._may_have_failed = self._has_failed = False
        self._weigh_at = -math.inf
        self._timed_hook_bytes = 0

    def save(self, *, behind: bool = False) -> bool:
        """Saves what is new. Returns False, and saves nothing, if the weights are not finite.

        Args:
            behind: Whether training may go on before the checkpoint is complete.
        """
        self._land()
        self.inbox.take_save()
        position, health = self.course.position, self.course.health
        if position == self.saved:
            return True
        began = self.clock.now()
        if not self.device.weights_are_finite():
            return False
        health.note_sound_weights(position.step)
        health.warn_of_a_jump(position.loss)
        self.changes.take_stock()
        with self.staging.writing(_SAVING):
            parts = self.store_parts()
            state = {**self.course.get_state(), "hooks": self.course.hooks.get_state()}
            encoded = arrays.encode({**state, **self.journal.get_state(), "parts": parts})
            if behind and (write := self._snapshot()):
                commit = functools.partial(self._commit, encoded.copy(), write, health.step_to_keep)
                self._take_off(commit, self.clock.now() - began)
            else:
                self._commit(encoded, self.device.save, health.step_to_keep)
                secs = self.clock.now() - began
                self._note(secs, lost_secs=secs)
                logger.info("Saved step %d in %s.", position.step, format_secs(secs))
        self.saved = position
        self.spacing.nothing_to_lose(self.course.ledger.elapsed_secs)
        return True

    def is_due(self, loop_secs: float) -> bool:
        """Whether `checkpoint_every=auto` wants a save after a loop of this length."""
        self.look_behind()
        is_auto = isinstance(self.course.config.checkpoint_every, Auto)
        if (self._behind and not self.is_stuck) or not (is_auto and self.device.runner.is_chief):
            return False
        now, rehearsed = self.course.ledger.elapsed_secs, self._reserve.expected(Work.SAVE)
        return self.spacing.is_due(now, loop_secs, rehearsed)

    @property
    def is_stuck(self) -> bool:
        """Whether a background write is long overdue. The next save then waits, watched."""
        patience = _PATIENCE_SECS + _OVERDUE * self._reserve.expected(Work.SAVE)
        return bool(self._behind and self.clock.now() - self._behind.flight.began > patience)

    def look_behind(self) -> None:
        """Takes note of a background save that has ended. One that failed is made up for."""
        if not ((behind := self._behind) and behind.flight.landed.is_set()):
            return
        self._behind, self._reserve.has_save_in_flight = None, False
        flight, step = behind.flight, behind.position.step
        if flight.error:
            self._has_failed = True
            self.inbox.save()
            logger.warning(
                "The background save of step %d has failed: %s. The next save holds training up.",
                step,
                printable(str(flight.error) or type(flight.error).__name__).rstrip("."),
            )
            return
        # The write shares the machine with training, so steps are lost after the snapshot too.
        steps = self.course.position.step - step
        trained_secs = self.course.ledger.totals()["train"] - behind.train_secs
        slowed_secs = trained_secs - steps * (behind.position.step_secs or 0.0)
        lost_secs = behind.blocked_secs + min(max(0.0, slowed_secs), flight.secs)
        self._note(behind.blocked_secs + flight.secs, lost_secs)
        logger.info(
            "Saved step %d in %s, of which training waited %s.",
            step,
            format_secs(behind.blocked_secs + flight.secs),
            format_secs(behind.blocked_secs),
        )

    @contextlib.contextmanager
    def seeing_saves_through(self) -> Iterator[None]:
        """A job that fails or diverges still completes the healthy save that it has begun."""
        try:
            yield
        finally:
            self.wait()

    def wait(self) -> None:
        if self._behind:
            with self.device.busy("checkpoint"):
                self._behind.flight.landed.wait()
            self.look_behind()

    def store_parts(self) -> list[str]:
        """Writes the runner's parts that are not stored yet, and returns the names of all."""
        self._land()
        parts, wanted = self.folder.checkpoints.parts, self.device.parts()
        for name, write in wanted.items():
            if name not in parts.sound:
                with self.staging.writing(_SAVING), self.staging.own(parts.root / name) as folder:
                    parts.clear(folder)
                    self.staging.fill_with_state(write, folder)
                    folder.sync()
        parts.sound = set(wanted)
        return list(wanted)

    def rehearse(self) -> None:
        """Times a save, which also shows that the folder takes one."""
        with self.staging.rehearsing(Work.SAVE) as scratch:
            self.device.parts()
            fill = functools.partial(self.staging.fill_with_state, self.device.save)
            self.folder.checkpoints.write(scratch, arrays.encode(self.course.get_state()), fill)

    def weigh_hooks(self) -> None:
        """Times the writing of the hooks' state, if it has grown much: by the best weights, say."""
        if (began := self.clock.now()) < self._weigh_at:
            return
        with self.device.busy("hooks", expected_secs=math.inf):
            encoded = arrays.encode(self.course.hooks.get_state())  # It refuses what it cannot.
        secs = self.clock.now() - began
        self._weigh_at = began + max(_WEIGH_SECS, secs / _WEIGH_SHARE)
        if encoded.size > 2 * self._timed_hook_bytes + _SMALL_BYTES:
            self._timed_hook_bytes = encoded.size
            with self.staging.rehearsing(Work.HOOK_STATE) as scratch:
                self.folder.checkpoints.write(scratch, encoded, lambda folder: None)

    def _snapshot(self) -> Write | None:
        """None on all workers, or on none. Near the end there is no time for two saves."""
        if not overrides(self.device.runner, Runner, "background_save"):
            return None
        spare_secs = self.deadline.training_secs - self._reserve.rescue_secs
        if self.device.agree(spare_secs=spare_secs).spare_secs < 0:
            return None
        write = self.device.background_save()
        return None if self.device.agree(in_doubt=write is None).in_doubt else write

    def _take_off(self, commit: Callable[[], None], blocked_secs: float) -> None:
        self._may_have_failed = True
        if self.device.runner.is_chief:
            self._reserve.has_save_in_flight = True
            flight, trained_secs = Flight(commit, self.clock), self.course.ledger.totals()["train"]
            self._behind = _Behind(flight, self.course.position, blocked_secs, trained_secs)

    def _land(self) -> None:
        """Only the chief knows how its write went, and all workers must go by that."""
        self.wait()
        if self._may_have_failed and self.device.agree(changed=self._has_failed).changed:
            self.saved = None
        self._may_have_failed = self._has_failed = False

    def _commit(self, state: arrays.Encoded, write: Write, step_to_keep: int | None) -> None:
        """It touches neither the runner nor the position, so any thread may run it."""
        checkpoints, is_chief = self.folder.checkpoints, self.device.runner.is_chief
        step = state.values["step"]
        if is_chief:
            checkpoints.set_aside_damaged()

        def fill(folder: Location) -> None:
            self.staging.fill_with_state(write, folder)
            self.folder.require_still_ours()  # That may have taken long.

        with self.staging.own(checkpoints.next_folder(step)) as folder:
            checkpoints.write(folder, state, fill)
        if is_chief:
            try:
                checkpoints.prune(state.values["parts"], step_to_keep)
            except OSError as error:
                logger.warning("Saved, but an old checkpoint cannot be removed: %s", error)
        self.journal.add_save(step)

    def _note(self, secs: float, lost_secs: float) -> None:
        self.spacing.note_cost(lost_secs)
        if self._reserve.expected(Work.HOOK_STATE):  # Earlier timings were of a smaller save.
            self._reserve.revise(Work.HOOK_STATE, 0.0)
            self._reserve.revise(Work.SAVE, secs)
        else:
            self._reserve.note(Work.SAVE, secs)
