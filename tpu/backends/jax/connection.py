"""What `tpu.connect` and the device flags mean on JAX."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import importlib.util
import logging
import os
from collections.abc import Iterable
from typing import Any

import jax

from budget.errors import UsageError, first_line
from budget.log import flush_streams, logger
from tpu.backends import workers
from tpu.backends.jax import gpu
from tpu.backends.jax.devices import Devices
from tpu.keras import defaults
from tpu.options import SetupOptions

_connected: Devices | None = None


@dataclasses.dataclass(frozen=True)
class Connection:
    """Stands in for a strategy, so that one script serves both back ends."""

    num_replicas_in_sync: int

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """It does nothing: the state goes to the devices when training begins."""
        return contextlib.nullcontext()


def set_up(options: SetupOptions) -> Connection:
    connection = connect(options)
    defaults.apply(options.precision, options.seed)
    return connection


def connect(options: SetupOptions) -> Connection:
    global _connected
    kind, listed = options.strategy, workers.listed()
    for chatty in map(logging.getLogger, ("jax", "jaxlib")):
        chatty.setLevel(chatty.level or logging.WARNING)
    if (options.tpu or "local").lower() != "local" or options.tpu_zone:
        raise UsageError(
            "JAX reaches only the TPU that it runs on, so expected tpu=local, got "
            f"{options.tpu or options.tpu_zone}. Run the same command on each of the TPU's hosts."
        )
    if options.tpu and kind not in ("auto", "tpu"):
        raise UsageError(f"tpu={options.tpu} needs strategy=tpu or auto, got strategy={kind}.")
    if (options.cpu_devices or 1) > 1 and (options.tpu or kind in ("default", "gpu", "tpu")):
        raise UsageError(f"cpu_devices needs strategy=mirrored, and the strategy is {kind}.")
    wants_a_tpu = kind == "tpu" or bool(options.tpu)
    if wants_a_tpu and not importlib.util.find_spec("libtpu"):
        raise UsageError("No TPU was found: JAX lacks its library. Run pip install 'jax[tpu]'.")
    if options.deterministic:
        gpu.ask_for_deterministic_kernels()
    try:
        if options.cpu_devices:
            jax.config.update("jax_num_cpu_devices", options.cpu_devices)
        if (
            wants_a_tpu
            or kind == "multi_worker"
            or (kind in ("auto", "gpu") and listed.addresses[1:])
        ):
            _join(listed)
    except (RuntimeError, ValueError) as error:
        cause = first_line(error)
        raise UsageError(
            f"JAX cannot set its devices up: {cause} Make arrays and models only inside make_task, "
            "or after tpu.connect(). Name the workers in TF_CONFIG if JAX cannot find them."
        ) from None
    if wants_a_tpu and jax.default_backend() != "tpu":
        raise UsageError(f"No TPU was found: JAX sees only {jax.default_backend()} devices.")
    if kind == "gpu":
        gpu.require_one()
    _connected = Devices() if kind == "default" and jax.process_count() == 1 else Devices.all()
    logger.info(
        "JAX on %s: %d in sync, in %d of %d processes.",
        jax.devices()[0].device_kind,
        _connected.count,
        jax.process_index() + 1,
        jax.process_count(),
    )
    return Connection(_connected.count)


def devices_for(leaves: Iterable[Any]) -> Devices:
    """The user's own, or those that were connected, or else one, as `model.fit` would take."""
    if devices := Devices.of_the_user(leaves) or _connected:
        return devices
    return Devices.all() if jax.process_count() > 1 else Devices()


def is_about_a_peer(error: Exception) -> bool:
    return any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE", "Connection"))


def lost(error: Exception) -> UsageError:
    """At exit JAX would wait minutes for the worker that is gone, and then abort."""
    atexit.register(os._exit, 1)
    atexit.register(flush_streams)  # The last comes first.
    return workers.lost(error)


def _join(listed: workers.Workers) -> None:
    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM over.
    if not listed.addresses:
        return jax.distributed.initialize()  # JAX asks Slurm, Kubernetes or the TPU's metadata.
    chief = listed.addresses[0]
    jax.distributed.initialize(
        chief,
        len(listed.addresses),
        listed.own,
        cluster_detection_method="deactivate",
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", chief),
    )
