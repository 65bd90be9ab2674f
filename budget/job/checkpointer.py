"""Reads checkpoints, writes them at once or behind training, and knows what that costs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import json
import math
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from budget.control.agreement import MOST_GATHERED_BYTES
from budget.errors import UsageError
from budget.health import NotFiniteError
from budget.job.changes import Changes
from budget.job.context import Context, Write, fill
from budget.job.position import Position
from budget.job.reporting import Reporter
from budget.log import logger
from budget.status import Phase
from budget.store import arrays, checksums
from budget.store.checkpoints import PARTS, Checkpoint
from budget.store.files import Location
from budget.text import printable
from budget.timing.durations import format_secs
from budget.timing.reserve import Work
from budget.triggers import Auto

_SAVING = "save a checkpoint in"
_ASIDE = ".aside-"
# The name of the runner's `worker_state` among the states of the hooks. No hook can have it.
RUNNER = ""
# The hooks' state is looked at this often, or less if that would take over this share of the time.
_WEIGH_SECS = 1.0
_WEIGH_SHARE = 0.002
_SMALL_BYTES = 1 << 20
# A background write is taken to hang after this many times its usual time, and a minute.
_OVERDUE = 10
_PATIENCE_SECS = 60.0


@dataclasses.dataclass(kw_only=True)
class _Behind:
    """A save in the background, and how the run stood when it began.

    Attributes:
        commit: It holds a copy of the state, and so is let go before `has_ended` is set.
    """

    commit: Callable[[], None] | None
    position: Position
    began: float
    blocked_secs: float
    train_secs: float
    secs: float = 0.0
    fault: str | None = None
    has_ended: threading.Event = dataclasses.field(default_factory=threading.Event)

    def write(self, now: Callable[[], float]) -> None:
        try:
            assert self.commit
            self.commit()
        except BaseException as error:
            self.fault = printable(str(error) or type(error).__name__).rstrip(".")
        self.commit, self.secs = None, now() - self.began
        self.has_ended.set()


class Checkpointer:
    """At most one save is under way. Whatever else would write a checkpoint's files waits for it.

    Attributes:
        saved: The position that the newest checkpoint holds, or will once it is written.
    """

    def __init__(self, job: Context, changes: Changes, reporter: Reporter) -> None:
        self.saved: Position | None = None
        self._job = job
        self._changes = changes
        self._reporter = reporter
        self._behind: _Behind | None = None
        self._may_have_failed = self._has_failed = False
        self._weigh_at = -math.inf
        self._timed_hook_bytes = 0
        self._download: tempfile.TemporaryDirectory[str] | None = None

    def verify(self, checkpoint: Checkpoint) -> None:
        """One that the runner cannot reach in its store is downloaded for it, once."""
        job, folder = self._job, checkpoint.folder
        if job.state.phase is Phase.STARTING:
            logger.info("Checking the checkpoint %r.", folder.url)
        is_in_reach = folder.is_local or job.runner.reaches(folder.url)
        self._download = None if is_in_reach else tempfile.TemporaryDirectory()
        for name in [folder.name, *(f"{PARTS}/{part}" for part in checkpoint.parts)]:
            source = folder.beside(name)
            if folder.is_local:
                checksums.check(source.url)
            elif self._download and source.exists():
                source.download(copy := os.path.join(self._download.name, name))
                checksums.check(copy)
        job.calls.call(None, job.runner.verify, self._readable(folder))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restores the checkpoint that was verified last."""
        job = self._job
        with self._download or contextlib.nullcontext():
            job.calls.call("restore", job.runner.restore, self._readable(checkpoint.folder))

    def _readable(self, folder: Location) -> str:
        return os.path.join(self._download.name, folder.name) if self._download else folder.url

    def save(self, *, behind: bool = False) -> None:
        """Saves what is new. If the weights are not finite, it raises `NotFiniteError` instead.

        Args:
            behind: Whether training may go on before the checkpoint is complete.
        """
        job = self._job
        self._land()
        job.inbox.take_save()
        position, health = job.state.position, job.state.health
        if position == self.saved:
            return
        began = job.clock.now()
        if not job.calls.weights_are_finite():
            raise NotFiniteError
        health.note_sound_weights(position.step)
        if not job.config.rewind:
            health.warn_of_a_jump(position.loss)
        self._changes.take_stock()
        # The newest checkpoint up to this step stays. A rewind wants one before the last good loop.
        keep = health.good_step if health.bad_loops else None
        keep = health.good_step - 1 if job.config.rewind else keep
        with job.calls.busy("checkpoint"):
            encoded = self._state(job.hooks.get_state(), self.store_parts())
            write = self._snapshot() if behind and job.calls.has("background_save") else None
        with job.writing(_SAVING):
            if write:
                commit = functools.partial(self._commit, encoded.copy(), write, keep)
                self._begin_behind(commit, began)
            else:
                self._commit(encoded, job.calls.save, keep)
                secs = job.clock.now() - began
                self._note(secs, lost_secs=secs)
                if not job.state.is_tuning:
                    logger.info("Saved step %d in %s.", position.step, format_secs(secs))
        self.saved = position
        job.spacing.nothing_to_lose(job.ledger.elapsed_secs)

    def newest_up_to(self, step: int) -> Checkpoint:
        """Of the stage that is open. If none is that early, its earliest."""
        job, first = self._job, self._job.state.position.stage_start_step
        self._land()
        job.workers.all("that the chief has saved", True)
        with job.calls.busy(), job.folder.explained("read"):
            kept = {at: one for at, one in job.folder.checkpoints.kept() if at >= first}
            found = max((at for at in kept if at <= step), default=min(kept, default=-1))
            topic = "the checkpoint to go back to"
            if not 0 <= job.workers.least(topic, found) == job.workers.most(topic, found):
                raise UsageError(
                    f"{job.config.rewinder}: the checkpoint to go back to is gone from "
                    f"{job.folder.root.url!r}, or some worker cannot see it."
                )
            return job.folder.checkpoints.read(kept[found])

    def save_aside(self, name: str, step: int) -> Checkpoint:
        """Saves a runner that is at `step`, for this job alone to go back to."""
        job, checkpoints = self._job, self._job.folder.checkpoints
        state = self._state(job.hooks.get_state(), self.store_parts())
        place = checkpoints.root / f"{_ASIDE}{name}"
        state = dataclasses.replace(state, values={**state.values, "step": step})
        with job.writing(_SAVING), job.own(place) as folder:
            folder.remove()
            checkpoints.write(folder, state, functools.partial(self._fill, job.calls.save))
        job.workers.all("that the chief has saved", True)
        with job.calls.busy(), job.folder.explained("read"):
            return checkpoints.read(place)

    def clear_asides(self) -> None:
        """With any that a kill has left."""
        job, root = self._job, self._job.folder.checkpoints.root
        job.workers.all("that all have read", True)
        if job.runner.is_chief:
            with job.writing("write to"):
                for name in root.names():
                    if name.startswith(_ASIDE):
                        (root / name).remove()

    def note_own_save(self, step: int, secs: float) -> None:
        """A trainer has saved by itself. The run's own state follows, so that a kill loses none."""
        self._note(secs, lost_secs=secs)
        state = self._state({}, [])
        with self._job.writing(_SAVING):
            at_step = dataclasses.replace(state, values={**state.values, "step": step})
            self._commit(at_step, lambda folder: None, None)

    def is_due(self, loop_secs: float) -> bool:
        """Whether `checkpoint_every=auto` wants a save after a loop of this length."""
        job = self._job
        self.look_behind()
        is_auto = isinstance(job.config.checkpoint_every, Auto)
        if (self._behind and not self.is_stuck) or not (is_auto and job.runner.is_chief):
            return False
        rehearsed_secs = job.reserve.expected(Work.SAVE)
        return job.spacing.is_due(job.ledger.elapsed_secs, loop_secs, rehearsed_secs)

    @property
    def is_stuck(self) -> bool:
        """Whether a background write is long overdue. The next save then waits, watched."""
        patience = _PATIENCE_SECS + _OVERDUE * self._job.reserve.expected(Work.SAVE)
        return bool(self._behind and self._job.clock.now() - self._behind.began > patience)

    def look_behind(self) -> None:
        """Takes note of a background save that has ended. One that failed is made up for."""
        if not ((behind := self._behind) and behind.has_ended.is_set()):
            return
        job, step = self._job, behind.position.step
        self._behind, job.reserve.has_save_in_flight = None, False
        if behind.fault:
            self._has_failed = True
            job.inbox.save()
            logger.warning(
                "The background save of step %d has failed: %s. The next save holds training up.",
                step,
                behind.fault,
            )
            return
        # The write shares the machine with training, so steps are lost after the snapshot too.
        usual_secs = (job.state.position.step - step) * (behind.position.step_secs or 0.0)
        slowed_secs = job.ledger.totals()["train"] - behind.train_secs - usual_secs
        self._note(behind.secs, min(behind.blocked_secs + max(0.0, slowed_secs), behind.secs))
        logger.info(
            "Saved step %d in %s, of which training waited %s.",
            step,
            format_secs(behind.secs),
            format_secs(behind.blocked_secs),
        )

    def wait(self) -> None:
        if self._behind:
            with self._job.calls.busy("checkpoint"):
                self._behind.has_ended.wait()
            self.look_behind()

    def store_parts(self) -> list[str]:
        """Writes the runner's parts that are not stored yet, and returns the names of all."""
        job, parts = self._job, self._job.folder.checkpoints.parts
        self._land()
        wanted = job.calls.call("checkpoint", job.runner.parts)
        for name, write in wanted.items():
            if name not in parts.sound:
                with job.writing(_SAVING), job.own(parts.root / name) as folder:
                    parts.clear(folder)
                    self._fill(write, folder)
                    folder.sync()
        parts.sound = set(wanted)
        return list(wanted)

    def rehearse(self) -> None:
        """Times a save, which also shows that the folder takes one."""
        job, began = self._job, self._job.clock.now()
        state = self._state({}, list(job.calls.call("checkpoint", job.runner.parts)))
        with job.scratch() as scratch:
            write = functools.partial(self._fill, job.calls.rehearse_save)
            job.folder.checkpoints.write(scratch, state, write)
            job.reserve.note(Work.SAVE, job.clock.now() - began, rehearsed=True)

    def weigh_hooks(self) -> None:
        """Times the writing of the hooks' state, if it has grown much: by the best weights, say."""
        job = self._job
        if (began := job.clock.now()) < self._weigh_at:
            return
        with job.calls.busy("hooks", expected_secs=math.inf):
            encoded = arrays.encode(job.hooks.get_state())  # It refuses what it cannot.
        self._weigh_at = began + max(_WEIGH_SECS, (job.clock.now() - began) / _WEIGH_SHARE)
        if encoded.size > 2 * self._timed_hook_bytes + _SMALL_BYTES:
            self._timed_hook_bytes = encoded.size
            with job.scratch(timed_as=Work.HOOK_STATE) as scratch:
                job.folder.checkpoints.write(scratch, encoded, lambda folder: None)

    def _state(self, hooks: Mapping[str, Any], parts: list[str]) -> arrays.Encoded:
        """All that a checkpoint holds beside the runner's files."""
        job = self._job
        own = job.calls.call("checkpoint", job.runner.worker_state)
        states = {**hooks, **({} if own is None else {RUNNER: own})}
        may_differ = job.workers.has_peers and job.workers.any("whether any has a state", states)
        others = self._gather(states) if may_differ else {}
        state = {**job.state.as_stored(), **self._reporter.as_stored(), "parts": parts}
        return arrays.encode({**state, "hooks": states, "workers": others})

    def _gather(self, states: Mapping[str, Any]) -> dict[int, Any]:
        """Each worker's states, less those that equal the chief's, which may be large."""
        job, sums = self._job, {name: _checksum(state) for name, state in states.items()}
        told = json.dumps(sums).encode() if job.runner.is_chief else b""
        of_the_chief = json.loads(job.workers.gather("the chief's state", told).get(0) or "{}")
        own = {name: one for name, one in states.items() if sums[name] != of_the_chief.get(name)}
        gathered = job.workers.gather("each worker's state", _packed(own) if own else b"")
        if None in gathered.values():
            job.state.deviated(
                "A worker's state differs from the chief's, and is not saved: the difference is "
                f"over {MOST_GATHERED_BYTES >> 20} MiB, or two workers have one worker_index."
            )
        return {index: _unpacked(content) for index, content in gathered.items() if content}

    def _snapshot(self) -> Write | None:
        """None on all workers, or on none. Near the end there is no time for two saves."""
        job = self._job
        has_time = job.deadline.training_secs >= job.reserve.rescue_secs
        if not job.workers.all("whether there is time to save behind", has_time):
            return None
        write = job.calls.call("checkpoint", job.runner.background_save)
        return write if job.workers.all("whether the state was copied", write) else None

    def _begin_behind(self, commit: Callable[[], None], began: float) -> None:
        job, self._may_have_failed = self._job, True
        if job.runner.is_chief:
            job.reserve.has_save_in_flight = True
            self._behind = _Behind(
                commit=commit,
                position=job.state.position,
                began=began,
                blocked_secs=job.clock.now() - began,
                train_secs=job.ledger.totals()["train"],
            )
            job.clock.aside(functools.partial(self._behind.write, job.clock.now))

    def _land(self) -> None:
        """Only the chief knows how its write went, and all workers must go by that."""
        self.wait()
        if self._may_have_failed and self._job.workers.any("how a save went", self._has_failed):
            self.saved = None
        self._may_have_failed = self._has_failed = False

    def _commit(self, state: arrays.Encoded, write: Write, step_to_keep: int | None) -> None:
        """It touches neither the runner nor the position, so any thread may run it."""
        job, checkpoints, step = self._job, self._job.folder.checkpoints, state.values["step"]
        if job.runner.is_chief:
            checkpoints.set_aside_damaged()

        def write_files(folder: Location) -> None:
            self._fill(write, folder)
            job.folder.require_still_ours()  # That may have taken long.

        with job.own(checkpoints.next_folder(step)) as folder:
            checkpoints.write(folder, state, write_files)
        if job.runner.is_chief:
            try:
                checkpoints.prune(state.values["parts"], step_to_keep)
            except OSError as error:
                logger.warning("Saved, but an old checkpoint cannot be removed: %s", error)
        self._reporter.add_save(step)

    def _fill(self, write: Write, folder: Location) -> None:
        """A store that the runner cannot reach gets a copy of what it has written locally."""
        runner = self._job.runner

        def write_with_checksums(local: str) -> None:
            write(local)
            checksums.add(local, unless=runner.self_checked_files)

        if not folder.is_local and runner.reaches(folder.url):
            write(folder.url)
        else:
            fill(write_with_checksums, folder)

    def _note(self, secs: float, lost_secs: float) -> None:
        reserve = self._job.reserve
        self._job.spacing.note_cost(lost_secs)
        if reserve.expected(Work.HOOK_STATE):  # Earlier timings were of a smaller save.
            reserve.revise(Work.HOOK_STATE, 0.0)
            reserve.revise(Work.SAVE, secs)
        else:
            reserve.note(Work.SAVE, secs)


def _checksum(state: object) -> int:
    text = json.dumps(state, default=lambda array: zlib.crc32(np.asarray(array).tobytes()))
    return zlib.crc32(text.encode())


def _packed(states: Mapping[str, Any]) -> bytes:
    encoded, archive = arrays.encode(states), io.BytesIO()
    encoded.write_arrays(archive)
    return json.dumps([encoded.values, encoded.dtypes]).encode() + b"\n" + archive.getvalue()


def _unpacked(content: bytes) -> Any:
    head, _, archive = content.partition(b"\n")
    values, dtypes = json.loads(head)
    return arrays.decode(values, np.load(io.BytesIO(archive)), dtypes)
