"""What a front door knows of the process that a job runs in."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from budget.control.signals import Signals
from budget.store.files import Drivers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Host:
    """What a front door hands to the engine.

    Attributes:
        drivers: For stores that the framework can reach and fsspec cannot.
        started_at: When the budget began, if that was before the engine was made.
        exit_secs: What the process needs after the engine is done.
        poll_secs: How often the watch looks at the clock. Each look holds Python up a little.
        command: How a binary was started, to tell its user how to go on.
        trainers_resume: The call that does so for another's trainer, which shows its own progress.
        hand_over: Called once the engine watches the process, which a binary has done until then.
    """

    signals: Signals = dataclasses.field(default_factory=Signals)
    drivers: Drivers | None = None
    started_at: float | None = None
    exit_secs: float = 0.0
    poll_secs: float = 0.02
    command: Sequence[str] = ()
    trainers_resume: str = ""
    hand_over: Callable[[], None] = lambda: None
