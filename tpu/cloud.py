"""Asks the Cloud TPU API how a named TPU is doing, through TensorFlow's client."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from budget import Engine, Hook
from budget.errors import UsageError
from budget.log import logger
from budget.timing.clock import Clock
from budget.timing.durations import format_secs

# The client speaks the deprecated v1 unless it is given this. TPU_API_DISCOVERY_URL overrides it.
DISCOVERY_URL = "https://tpu.googleapis.com/$discovery/rest?version=v2"
POLL_SECS = 10.0
WAIT_SECS = 1200.0  # For a TPU to become ready, when the job has no time limit.
_GLANCE_SECS = 0.05  # How often a wait looks whether it has been cancelled.
_MAX_BACKOFF = 12  # In units of the time between polls.
_CONFIRM_SECS = 10.0
# A node in one of these states stays out of reach until somebody acts.
_GONE = (
    "PREEMPTED",
    "TERMINATED",
    "STOPPING",
    "STOPPED",
    "DELETING",
    "HIDING",
    "HIDDEN",
    "UNKNOWN",
)
# From these it comes back by itself, but without what a job had put on it.
_RETURNING = ("CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING")
_MAINTENANCE = "UNHEALTHY_MAINTENANCE"  # It is under way. A notice of it comes as a SIGTERM.
# Not every node reports its health, so to wait for HEALTHY could take for ever.
_UNHEALTHY = ("TIMEOUT", "UNHEALTHY_TENSORFLOW", _MAINTENANCE)

_T = TypeVar("_T")
_TPUS: weakref.WeakKeyDictionary[Any, CloudTpu] = weakref.WeakKeyDictionary()


class PassingError(Exception):
    """A rate limit, a server's error or a timeout. Asking again may work."""


class _NotFoundError(UsageError):
    pass


class CloudTpu:
    """One node or pod. Needs the `cloud` extra.

    Attributes:
        arguments: How to reach it, as `TPUClusterResolver` takes them too.
        accelerator_type: Such as `v4-8`, once it is ready.
        addresses: Those of its hosts, from then on too.
    """

    def __init__(
        self, name: str, zone: str | None, project: str | None, credentials: Any, clock: Clock
    ) -> None:
        self._clock = clock
        self.name = name
        self.accelerator_type: str | None = None
        self.addresses: list[str] = []
        self.arguments = {
            "tpu": name,
            "zone": zone,
            "project": project,
            "credentials": credentials,
            "discovery_url": DISCOVERY_URL,
        }
        self._client: Any = None

    def ask(self, getter: str) -> Any:
        """Calls one of the client's getters, and sorts its errors into passing and lasting."""
        # No public name has it. This is the one that TensorFlow's resolver will use too.
        from tensorflow.python.distribute.cluster_resolver.tpu.tpu_cluster_resolver import client

        if self._client is None:
            try:
                self._client = client.Client(**self.arguments)
            except OSError:
                raise UsageError(
                    f"Cannot find the zone and project of TPU {self.name!r} from this machine. "
                    "Give --tpu_zone and --gcp_project."
                ) from None
        try:
            return getattr(self._client, getter)()
        except Exception as error:
            # The client turns every failure of the node's request into a ValueError.
            cause = error.__context__ if type(error) is ValueError and error.__context__ else error
            raise self._sorted(cause) from None

    def _sorted(self, cause: BaseException) -> Exception:
        status = getattr(getattr(cause, "resp", None), "status", None)
        if status == 404:
            return _NotFoundError(
                f"TPU {self.name!r} was not found (404). Check --tpu, --tpu_zone and --gcp_project."
            )
        if status in (401, 403):
            return UsageError(
                f"Permission to read TPU {self.name!r} was denied ({status}). The account needs "
                "tpu.nodes.get, and the project needs the Cloud TPU API enabled."
            )
        if "Credentials" in type(cause).__name__:
            return UsageError(
                "No Google Cloud credentials were found. Run: gcloud auth application-default login"
            )
        return PassingError(f"HTTP {status}" if status else type(cause).__name__)

    def wait_until_ready(self, until: float, cancelled: Callable[[], object]) -> bool:
        """Returns False if it is cancelled. `until` is on the scale of the clock."""
        began, seen = self._clock.now(), "no answer yet"
        for pause in _pauses(POLL_SECS / 10):
            try:
                state, health = self._within(until, cancelled, self._facts)
            except PassingError as error:
                seen = f"the API gave {error}"
            except TimeoutError:
                pass
            else:
                if state in _GONE:
                    raise UsageError(f"TPU {self.name!r} is {state}. Start it, or create it again.")
                if state == "READY" and health not in _UNHEALTHY:
                    return True
                seen = f"state {state}, health {health}"
            if cancelled():
                break
            if self._clock.now() >= until:
                raise UsageError(
                    f"TPU {self.name!r} was not ready within the time limit: after "
                    f"{format_secs(self._clock.now() - began)}, {seen}."
                )
            logger.info("Waiting for TPU %r: %s.", self.name, seen)
            wakes_at = min(until, self._clock.now() + pause)
            while self._clock.now() < wakes_at and not cancelled():
                self._clock.sleep(_GLANCE_SECS)
        return False

    def _facts(self) -> tuple[str, str | None]:
        state, health = self.ask("state"), self.ask("health")
        if state == "READY" and health not in _UNHEALTHY:
            self.accelerator_type = self.ask("accelerator_type")
            hosts = self.ask("network_endpoints")
            self.addresses = [f"{one['ipAddress']}:{one.get('port') or 8470}" for one in hosts]
        return state, health

    def ask_if_lost(self) -> str | None:
        """What has become of a TPU that was ready, if no job can go on with it."""
        try:
            if (state := self.ask("state")) in (*_GONE, *_RETURNING):
                return state
            return "under maintenance" if self.ask("health") == _MAINTENANCE else None
        except _NotFoundError:
            return "deleted"

    def how_lost(self) -> str | None:
        """The same after a call to it has failed."""
        until = self._clock.now() + _CONFIRM_SECS
        # The API may learn of a preemption a little after the call that it broke.
        while self._clock.now() < until:
            with contextlib.suppress(PassingError, TimeoutError, UsageError):
                if how := self._within(until, bool, self.ask_if_lost):
                    return how
            self._clock.sleep(POLL_SECS / 10)
        return None

    def _within(self, until: float, cancelled: Callable[[], object], call: Callable[[], _T]) -> _T:
        """Waits for `call` only so long: the client's own timeout is a minute for each request."""
        future: concurrent.futures.Future[_T] = concurrent.futures.Future()

        def work() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not concurrent.futures.wait([future], timeout=_GLANCE_SECS).done:
            if cancelled() or self._clock.now() >= until:
                raise TimeoutError
        return future.result()


class Monitor(Hook):
    """Polls the TPU from a thread of its own, so that a slow API never holds up training."""

    def __init__(self, cloud_tpu: CloudTpu, clock: Clock) -> None:
        super().__init__("cloud_tpu")
        self._tpu = cloud_tpu
        self._clock = clock
        self._polling = contextlib.ExitStack()
        self._pauses = _pauses(POLL_SECS)
        self._paused_until = -math.inf
        self._fault = ""

    def before_launch(self, engine: Engine) -> None:
        polls = self._clock.every(POLL_SECS, lambda: self._poll(engine), wait=False)
        self._polling.enter_context(polls)

    def after_launch(self, engine: Engine) -> None:
        self._polling.close()

    def _poll(self, engine: Engine) -> None:
        if self._clock.now() < self._paused_until:
            return
        try:
            how = self._tpu.ask_if_lost()
        except (PassingError, UsageError) as error:
            if str(error) != self._fault:
                logger.warning("Cannot poll the TPU, and training goes on: %s", error)
            self._fault, self._paused_until = str(error), self._clock.now() + next(self._pauses)
            return
        self._fault, self._pauses = "", _pauses(POLL_SECS)
        if how:
            logger.error("TPU %r is %s.", self._tpu.name, how)
            self._paused_until = math.inf
            engine.report_device_lost()


def attach(strategy: Any, cloud_tpu: CloudTpu) -> None:
    """Remembers the TPU behind a strategy, so that any run under it is monitored."""
    _TPUS[strategy] = cloud_tpu


def tpu_of(strategy: Any) -> CloudTpu | None:
    return _TPUS.get(strategy)


def _pauses(first: float) -> Iterator[float]:
    factor = 1
    while True:
        yield first * factor
        factor = min(2 * factor, _MAX_BACKOFF)
