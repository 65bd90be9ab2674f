"""Chooses and connects the strategy, and says why a GPU is not used."""

from __future__ import annotations

import importlib.util
import math
import os
import socket
import urllib.parse
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from budget.errors import UsageError, extra, first_line, shown
from budget.log import logger
from budget.timing.clock import Clock
from tpu import cloud
from tpu.backends import gpus, workers
from tpu.data.tfdata.repeatability import tensorflow_keeps_order
from tpu.options import SetupOptions

_REACH_SECS = 5.0


def set_up(
    options: SetupOptions,
    clock: Clock,
    until: float,
    cancelled: Callable[[], object],
    credentials: Any = "default",
) -> tf.distribute.Strategy | None:
    """Returns None if `cancelled` says so while it waits for a TPU."""
    if options.deterministic:
        tf.config.experimental.enable_op_determinism()
    kind, why = choose(options)
    if options.tpu and kind != "tpu":
        raise UsageError(f"tpu={options.tpu} needs strategy=tpu or auto, got strategy={kind}.")
    if (options.cpu_devices or 1) > 1 and (kind != "mirrored" or options.strategy == "gpu"):
        raise UsageError(
            f"cpu_devices needs strategy=mirrored, and the strategy is {kind} ({why})."
        )
    if kind == "tpu":
        until = clock.now() + cloud.WAIT_SECS if until == math.inf else until
        strategy = _tpu(options, clock, until, cancelled, credentials)
        if strategy is None:
            return None
    elif kind == "multi_worker":
        strategy = _multi_worker()
    elif kind == "mirrored":
        strategy = tf.distribute.MirroredStrategy(_split_cpu(options.cpu_devices))
    else:
        strategy = tf.distribute.get_strategy()
    logger.info("Strategy: %s (%s), %d in sync.", kind, why, strategy.num_replicas_in_sync)
    return strategy


def choose(options: SetupOptions) -> tuple[str, str]:
    """The kind of strategy, and the reason for it. It makes no network call."""
    if options.strategy == "gpu":
        if not _gpu_count():
            raise gpus.none_found("tensorflow", _why_no_gpu())
    elif options.strategy != "auto":
        return options.strategy, "as asked"
    elif options.tpu or options.tpu_zone:
        return "tpu", "a TPU flag is given"
    elif (options.cpu_devices or 1) > 1:
        return "mirrored", "cpu_devices is given"
    elif os.environ.get("TPU_NAME", "").strip():
        return "tpu", "TPU_NAME is set"
    if (count := len(workers.listed().addresses)) > 1:
        return "multi_worker", f"TF_CONFIG names {count} workers"
    if tf.config.list_physical_devices("TPU"):
        return "tpu", "a TPU is visible"
    if (count := _gpu_count()) > 1:
        return "mirrored", f"{count} GPUs are visible"
    return "default", "one GPU is visible" if count else "no accelerator is visible"


def _multi_worker() -> tf.distribute.Strategy:
    if not workers.listed().addresses:
        raise UsageError("strategy=multi_worker needs TF_CONFIG, which names the workers.")
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise _too_late("multi_worker") from error


def _split_cpu(count: int | None) -> list[str] | None:
    if count is None:
        return None
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError as error:
        raise _too_late("cpu_devices") from error
    return [f"CPU:{index}" for index in range(count)]


def _too_late(what: str) -> UsageError:
    return UsageError(
        f"{what} must be set up before TensorFlow runs anything. Make tensors, datasets and "
        "models inside make_task, or after tpu.connect()."
    )


def _tpu(
    options: SetupOptions,
    clock: Clock,
    until: float,
    cancelled: Callable[[], object],
    credentials: Any,
) -> tf.distribute.Strategy | None:
    # Always passed on by name: left to read TPU_NAME itself, the resolver asks the metadata host.
    name = options.tpu or os.environ.get("TPU_NAME", "").strip() or "local"
    arguments: dict[str, Any] = {"tpu": name}
    cloud_tpu = None
    if name.lower() == "local":
        arguments["tpu"] = name = "local"
    elif name.startswith("grpc://"):
        for address in name.split(","):
            _require_reachable(address)
    else:
        cloud_tpu = cloud.CloudTpu(name, options.tpu_zone, options.gcp_project, credentials, clock)
        if not all(map(importlib.util.find_spec, ("googleapiclient", "oauth2client"))):
            raise UsageError(
                f"Give --tpu=local or a grpc:// address. Or, to find TPU {name!r} by its name, "
                f"install {extra('cloud')}"
            )
        if not cloud_tpu.wait_until_ready(until, cancelled):
            return None
        arguments = cloud_tpu.arguments
        for address in cloud_tpu.addresses:
            _require_reachable(address)
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(**arguments)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        strategy = tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        fix = (
            "On a TPU VM, install tensorflow-tpu and check that no other process holds the TPU; "
            "on a pod, give --tpu=NAME; elsewhere, use --strategy=default."
            if name == "local"
            else "Check that its workers run this TensorFlow version, and set TPU_LOAD_LIBRARY=0."
        )
        cause = first_line(error)[:120]
        raise UsageError(f"No TPU was found at {name!r} ({cause}). {fix}") from None
    if cloud_tpu:
        cloud.attach(strategy, cloud_tpu)
    return strategy


def _require_reachable(address: str) -> None:
    """TensorFlow would retry a dead address for a long time, and in silence."""
    try:
        url = urllib.parse.urlsplit(address if "://" in address else f"grpc://{address}")
        if not url.hostname:
            raise ValueError("it names no host")
        socket.create_connection((url.hostname, url.port or 8470), _REACH_SECS).close()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No TPU answers at {shown(address)} ({error}). Expected a TensorFlow worker at "
            "grpc://HOST:8470 on each host of a TPU that is running, in this network."
        ) from None


def warn_of_an_idle_gpu() -> None:
    if gpus.are_offered() and not tf.config.list_physical_devices("GPU"):
        gpus.warn_of_an_idle_one("tensorflow", _why_no_gpu())


def gpu_caveats() -> list[str]:
    return [gpus.UNORDERED] if _gpu_count() and not tensorflow_keeps_order() else []


def _why_no_gpu() -> str:
    """TensorFlow gives its reason only in its log, which is left whole on a machine with a GPU."""
    if not gpus.are_offered():
        return "the machine has none, or CUDA_VISIBLE_DEVICES hides it"
    if not tf.test.is_built_with_gpu_support():
        return "this build has no GPU support"
    return "its own lines above say why, unless TF_CPP_MIN_LOG_LEVEL hides them"


def _gpu_count() -> int:
    return len(tf.config.get_visible_devices("GPU"))
