"""Cloud Storage takes about one write a second to an object. This keeps a job to that."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator

from budget.timing.clock import Clock

# It answers a quicker write with a 429, and gcsfs then sleeps for 1 to 2 s, and next for 2 to 3 s.
_REST_SECS = {"gs": 1.0, "gcs": 1.0}


class Turns:
    """When each object of one store may be written again. Any thread may call it.

    Attributes:
        rest_secs: The longest that a write may have to wait. It is 0 in most stores.
    """

    def __init__(self, scheme: str = "", clock: Clock | None = None) -> None:
        self.rest_secs = _REST_SECS.get(scheme, 0.0)
        self._clock = clock or Clock()
        self._lock = threading.Lock()
        self._free_at: dict[str, float] = {}

    def wait_secs(self, url: str) -> float:
        return max(0.0, self._free_at.get(url, -math.inf) - self._clock.now())

    def wait(self, url: str) -> None:
        if secs := self.wait_secs(url):
            self._clock.sleep(secs)

    @contextlib.contextmanager
    def taking(self, url: str) -> Iterator[None]:
        """For a write, which waits until the object has had its rest."""
        self.wait(url)
        yield
        with self._lock:
            now = self._clock.now()
            resting = {one: at for one, at in self._free_at.items() if at > now}
            self._free_at = {**resting, url: now + self.rest_secs}
