"""What a run's bits depend on beside its state and its data, as checkpoints keep it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np


class Record:
    """Says so where this job differs from the one that wrote the checkpoint.

    Attributes:
        form: The loop form, once it is asked for, restored or chosen.
        stages: How many stages this job has entered.
        compile_secs: The longest that one shape of batch has taken, in any job.
    """

    def __init__(self, form: str | None, devices: str) -> None:
        self.form = form
        self.stages = 0
        self.compile_secs = 0.0
        self.caveats: list[str] = []
        self._devices = devices
        self._finite = np.zeros(0, bool)

    def get_state(self) -> dict[str, Any]:
        return {
            "loop_form": self.form,
            "devices": self._devices,
            "compile_secs": self.compile_secs,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        form = state["loop_form"]
        self.form = self.form or form
        self.note_compile_secs(state["compile_secs"])
        if form not in (None, self.form):
            self._differs(f"began in the loop form {form} and goes on in {self.form}")
        if state["devices"] != self._devices:
            self._differs(f"was on {state['devices']} and goes on with {self._devices}")

    def note_compile_secs(self, secs: float) -> None:
        self.compile_secs = max(self.compile_secs, secs)

    def note_finite(self, flags: np.ndarray) -> None:
        """An infinity that a weight begins with may be a mask, put there on purpose."""
        self._finite = flags.astype(bool)

    def is_as_finite(self, flags: np.ndarray) -> bool:
        return bool(flags[self._finite].all())

    def _differs(self, how: str) -> None:
        self.caveats.append(f"The run {how}, so it will not match an unbroken run bit for bit.")
