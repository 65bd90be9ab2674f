"""Where the time went. Every second is in exactly one category."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping

from budget.timing.clock import Clock

CATEGORIES = (
    "startup",
    "restore",
    "compile",
    "tuning",
    "train",
    "eval",
    "checkpoint",
    "hooks",
    "lost",
    "other",
)


class Ledger:
    """Charges the passing time to the innermost open category, from the job's start on."""

    def __init__(self, clock: Clock, started_at: float) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # The totals are also read by the heartbeat's thread.
        self._secs = dict.fromkeys(CATEGORIES, 0.0)
        self._open = "startup"
        self._only: str | None = None
        self._since = started_at
        self._origin = started_at

    @property
    def elapsed_secs(self) -> float:
        """The wall-clock time of this job and all earlier ones."""
        return self._clock.now() - self._origin

    def carry_over(self, earlier: Mapping[str, float]) -> None:
        """Adds the totals of the run's earlier jobs."""
        for category in CATEGORIES:
            self._secs[category] += earlier.get(category, 0.0)
            self._origin -= earlier.get(category, 0.0)

    def switch(self, category: str) -> str:
        """Charges time to `category` from now on, and returns the category that was open."""
        with self._lock:
            now = self._clock.now()
            self._secs[self._open] += now - self._since
            previous, self._open, self._since = self._open, self._only or category, now
        return previous

    @contextlib.contextmanager
    def spending(self, category: str) -> Iterator[None]:
        previous = self.switch(category)
        try:
            yield
        finally:
            self.switch(previous)

    @contextlib.contextmanager
    def spending_only(self, category: str) -> Iterator[None]:
        """No other category opens inside it."""
        with self.spending(category):
            self._only = category
            try:
                yield
            finally:
                self._only = None

    def move(self, secs: float, source: str, target: str) -> None:
        with self._lock:
            self._secs[source] -= secs
            self._secs[target] += secs

    def totals(self) -> dict[str, float]:
        with self._lock:
            totals = dict(self._secs)
            totals[self._open] += self._clock.now() - self._since
        return {category: max(0.0, secs) for category, secs in totals.items()}


def after_rollback(
    latest: Mapping[str, float], restored: Mapping[str, float], elapsed_secs: float
) -> dict[str, float]:
    """The totals of a run that goes back to a checkpoint.

    Args:
        latest: The last totals that were written.
        restored: The totals in the checkpoint. Work done since then is lost.
        elapsed_secs: The run's last sign of life. Time between `latest` and that is lost too.
    """
    totals = {category: latest.get(category, 0.0) for category in CATEGORIES}
    totals["lost"] += max(0.0, elapsed_secs - sum(totals.values()))
    for category, secs in undone(totals, restored).items():
        totals[category] -= secs
        totals["lost"] += secs
    return totals


def undone(totals: Mapping[str, float], restored: Mapping[str, float]) -> dict[str, float]:
    """The work of each category that is lost by going back to a checkpoint with those totals."""
    # With no step past the checkpoint, a closing evaluation was no loss. The summary is rounded.
    is_past = totals["train"] > restored.get("train", 0.0) + 1e-5
    lost = ("train", "eval", "hooks") if is_past else ()
    return {name: max(0.0, totals[name] - restored.get(name, 0.0)) for name in lost}
