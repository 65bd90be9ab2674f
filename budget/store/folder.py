"""A run's `model_dir`: who holds it, and what earlier jobs left in it."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Callable, Iterator

from budget.errors import UsageError
from budget.log import logger
from budget.store import logs
from budget.store.checkpoints import Checkpoint, Checkpoints
from budget.store.compile_cache import COMPILE_CACHE
from budget.store.exports import BEST, Best, BestFolder, Exports
from budget.store.files import Location
from budget.store.lock import LEASE, LOCK, Hold
from budget.store.logs import TENSORBOARD
from budget.store.summary import SUMMARY, Result
from budget.timing import ledger, slurm
from budget.timing.clock import Clock

_CHECKPOINTS = "checkpoints"
# The part of a checkpoint's state that holds the rows which the logs did not have yet.
UNWRITTEN = "unwritten_rows"
RECORDS = (SUMMARY, logs.LOOPS, logs.EVALS)
_OURS = (*RECORDS, TENSORBOARD, _CHECKPOINTS, BEST, COMPILE_CACHE)


@dataclasses.dataclass(frozen=True)
class History:
    """What earlier jobs left: their last summary, newest good checkpoint and time account."""

    summary: Result | None
    checkpoint: Checkpoint | None
    time_secs: dict[str, float]
    best: Best | None

    @property
    def closed(self) -> bool:
        """Whether the last job finished, with nothing left undone, at the checkpoint's step."""
        if self.summary is None or self.checkpoint is None:
            return False
        state = self.checkpoint.state
        return (
            self.summary.finished
            and self.summary.step == state["step"]
            and not state["evaluation_due"]
        )


class RunFolder:
    """Every worker reads it, and only the chief claims and writes it."""

    def __init__(self, root: Location, keep_checkpoints: int, clock: Clock) -> None:
        self.root = root
        self.checkpoints = Checkpoints(root / _CHECKPOINTS, keep_checkpoints)
        self.best = BestFolder(root)
        self.exports = Exports(root)
        self._clock = clock
        self._hold: Hold | None = None
        self._has_damaged_summary = False

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this job. A new one that stays empty is removed again."""
        with self.explained("use"):
            is_new = self.root.is_local and not self.root.exists()
            self.root.make_folder()
            self._hold = Hold(self.root, self._clock)
        with self._hold.kept():
            try:
                yield
            finally:
                with contextlib.suppress(OSError, UsageError):
                    if is_new and set(self.root.names()) <= {LOCK, LEASE}:
                        self._hold.check()
                        self.root.remove()

    def require_still_ours(self) -> None:
        """Call it before each write. It raises an `OSError` if it cannot tell."""
        if self._hold:
            self._hold.check()

    def read_history(self, verify: Callable[[Checkpoint], None]) -> History:
        """Reads the folder and changes nothing in it."""
        with self.explained("read"):
            file = self.root / SUMMARY
            exists = file.exists()
            summary = Result.from_json(file.read(), file.url) if exists else None
            checkpoint = self.checkpoints.newest(verify)
            best = self.best.read()
            self.exports.read(is_resumed=checkpoint is not None)
            if checkpoint is None:
                self._require_nothing_to_lose(summary)
        if exists and summary is None:
            self._has_damaged_summary = True
            logger.warning("%r is damaged. The time account goes on from the checkpoint.", file.url)
        state = checkpoint.state if checkpoint else {}
        last_row_secs = logs.survey(self.root, state.get("step", 0), state.get(UNWRITTEN, {}))
        restored = state.get("time_secs", {})
        latest = max(restored, summary.time_secs if summary else {}, key=lambda s: sum(s.values()))
        time_secs = ledger.after_rollback(latest, restored, last_row_secs)
        return History(summary, checkpoint, time_secs, best)

    def write_summary(self, result: Result) -> None:
        """What is there and is no summary may be a user's. Only on a disk is it cheap to look."""
        file = self.root / SUMMARY
        may_be_foreign = self._has_damaged_summary or file.is_local
        if may_be_foreign and file.exists() and Result.from_json(file.read(), file.url) is None:
            kept = file.set_aside("unreadable")
            logger.warning("%r is not this run's summary. It is kept as %r.", file.url, kept.url)
        self._has_damaged_summary = False
        file.write(result.to_json())

    def exported_names(self) -> list[str]:
        """Or, where no record says, all that the engine did not write itself."""
        if self.exports.marks is not None:
            return sorted(
                {name.partition("/")[0] for name in self.exports.marks} & {*self.root.names()}
            )
        return [name for name in self.root.names() if name not in _OURS and name[0] != "."]

    @contextlib.contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        """Turns a fault of the store into one message."""
        try:
            yield
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(
                f"Cannot {doing} model_dir {self.root.url!r}: {cause or error}."
            ) from None

    def _require_nothing_to_lose(self, summary: Result | None) -> None:
        if summary is None:
            found = ", ".join(name for name in RECORDS if (self.root / name).exists())
        else:
            saved = summary.saved_step is not None
            found = f"a run that was saved at step {summary.saved_step}" if saved else ""
        if found:
            raise UsageError(
                f"{self.root.url!r} holds {found}, but no checkpoint to resume from. Nothing was "
                "changed. To start over, choose another model_dir."
            )


def new_folder(clock: Clock) -> str:
    """The place of a run that was given none."""
    if slurm.job_id():
        raise UsageError("model_dir is required under Slurm: a requeued job must find its run.")
    stamp = datetime.datetime.fromtimestamp(clock.wall()).strftime("%Y%m%d-%H%M%S")
    return f"runs/{stamp}-{os.urandom(2).hex()}"
