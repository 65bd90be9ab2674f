"""What `tpu.connect` and the device flags mean on JAX, and why a GPU is not used."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import logging
import os
from collections.abc import Iterable
from typing import Any

import jax

from budget.errors import UsageError, first_line
from budget.log import logger
from tpu.backends import choice, gpus, launchers, workers
from tpu.backends.jax.devices import Devices
from tpu.options import SetupOptions

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"

_connected: Devices | None = None


@dataclasses.dataclass(frozen=True)
class Connection:
    """Stands in for a strategy, so that one script serves both back ends."""

    num_replicas_in_sync: int

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """It does nothing: the state goes to the devices when training begins."""
        return contextlib.nullcontext()


def set_up(options: SetupOptions, *_: object) -> Connection:
    """It waits for no TPU, and so needs no clock."""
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
        _ask_for_deterministic_kernels()
    try:
        if options.cpu_devices:
            jax.config.update("jax_num_cpu_devices", options.cpu_devices)
        if (
            (wants_a_tpu and not launchers.is_a_tpu_of_one_host())
            or kind == "multi_worker"
            or (kind in ("auto", "gpu", "tpu") and listed.addresses[1:])
        ):
            _join(listed)
        is_missing = wants_a_tpu and jax.default_backend() != "tpu"
    except (OSError, RuntimeError, ValueError) as error:
        raise _cannot_set_up(error) from None
    if is_missing:
        raise UsageError(f"No TPU was found: JAX sees only {jax.default_backend()} devices.")
    if kind == "gpu" and (reason := _why_no_gpu()):
        raise gpus.none_found("jax", reason)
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


def _join(listed: workers.Workers) -> None:
    if jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM over.
    if not listed.addresses:  # JAX asks Slurm, Kubernetes or the TPU's metadata.
        # Left to itself, it gives each task one GPU. An empty list sets no bound.
        own = None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else list(launchers.own_gpus() or ())
        return jax.distributed.initialize(local_device_ids=own)
    chief = listed.addresses[0]
    jax.distributed.initialize(
        chief,
        len(listed.addresses),
        listed.own,
        cluster_detection_method="deactivate",
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", chief),
    )


def _cannot_set_up(error: Exception) -> UsageError:
    lacks_client = "KUBERNETES_SERVICE_HOST" in os.environ and not choice.is_installed("kubernetes")
    return UsageError(
        f"JAX cannot set its devices up: {first_line(error)} Make arrays and models only inside "
        "make_task, or after tpu.connect(). Name the workers in TF_CONFIG if JAX cannot find them."
        + " On Kubernetes, it finds them only after pip install 'jax[k8s]'."
        * lacks_client
    )


def _ask_for_deterministic_kernels() -> None:
    if _is_deterministic():
        return
    # Nothing public says whether XLA has read its flags, but this setting then refuses a change.
    usual = jax.config.jax_num_cpu_devices
    try:
        jax.config.update("jax_num_cpu_devices", usual + 2)
    except RuntimeError:
        raise UsageError(
            "deterministic must be set up before JAX runs anything. Make arrays and models only "
            f"inside make_task or after tpu.connect(), or set XLA_FLAGS={_DETERMINISTIC}."
        ) from None
    jax.config.update("jax_num_cpu_devices", usual)
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()


def warn_of_an_idle_gpu() -> None:
    is_cpu_asked_for = jax.config.jax_platforms == "cpu"
    if gpus.are_offered() and not is_cpu_asked_for and (reason := _why_no_gpu()):
        gpus.warn_of_an_idle_one("jax", reason)


def gpu_caveats() -> list[str]:
    return [gpus.UNORDERED] if jax.default_backend() == "gpu" and not _is_deterministic() else []


def _is_deterministic() -> bool:
    flags = os.environ.get("XLA_FLAGS", "").lower().split()
    return any(_DETERMINISTIC.replace("=true", value) in flags for value in ("", "=true", "=1"))


def _why_no_gpu() -> str | None:
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        return None if jax.default_backend() == "gpu" else " ".join(str(error).split())
    return None
