"""What differs once a model runs under a distribution strategy.

A last batch that does not split evenly, and `global_clipnorm`, give slightly other weights than on
one device, as they do in Keras.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from budget.errors import DeviceLostError, UsageError
from tpu import cloud
from tpu.backends import workers
from tpu.data.tfdata.graph import runs_python, static_batch_size

_FEWEST_AGREED = 16  # Values are padded to a power of two from here on: few sizes, few traces.
_PEER_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
_Policy = tf.data.experimental.AutoShardPolicy


class Replicas:
    """A strategy, as a `Cluster`.

    Attributes:
        is_local: Whether there is no strategy, so that batches are plain tensors.
        is_remote: Whether other machines read the input, as the hosts of a TPU pod do.
        cloud_tpu: The named TPU behind it, if there is one.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy, self.scope = strategy, strategy.scope
        self.cloud_tpu = cloud.tpu_of(strategy)
        self.count = strategy.num_replicas_in_sync
        self.is_tpu = isinstance(
            strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy
        )
        if self.is_tpu:
            _let_numpy_read_tpu_variables()
        self.is_remote = self.is_tpu and any(
            tf.DeviceSpec.from_string(device).job not in (None, "localhost")
            for device in strategy.extended.worker_devices
        )
        with strategy.scope():
            self.is_local = not tf.distribute.has_strategy()
        self.many_workers, self.index = False, 0
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            resolver = strategy.cluster_resolver
            jobs = resolver.cluster_spec().as_dict()
            tasks = [
                (job, at) for job in ("chief", "worker") for at in range(len(jobs.get(job, [])))
            ]
            self.many_workers = len(tasks) > 1
            self.index = tasks.index((resolver.task_type, resolver.task_id)) if tasks[1:] else 0
        self._gather = tf.function(self._gather_rows, autograph=False)

    @property
    def can_leave_a_loop(self) -> bool:
        """A worker that left one early would hang the others, and a TPU may not see the flag."""
        return not (self.many_workers or self.is_tpu)

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        """The least of each value over all workers."""
        if not self.many_workers:
            return values
        padded = np.zeros(max(_FEWEST_AGREED, 1 << (len(values) - 1).bit_length()))
        padded[: len(values)] = values
        return self._gather(tf.constant(padded)).numpy().min(axis=0)[: len(values)].tolist()

    @contextlib.contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, OSError) as error:
            if self.cloud_tpu and (how := self.cloud_tpu.how_lost()):
                raise DeviceLostError(f"The TPU is {how}. Nothing more can be saved.") from error
            aborted = isinstance(error, _PEER_ERRORS) or "Collective ops is aborted" in str(error)
            # The API may not know yet, and a host that dies in a call gives errors of many kinds.
            if self.is_remote and (aborted or not self._hosts_answer()):
                raise DeviceLostError(
                    "A host of the TPU is gone. Nothing more can be saved."
                ) from error
            if self.many_workers and aborted:
                raise workers.lost(error) from error
            raise

    def _hosts_answer(self) -> bool:
        """Whether the host of each replica still takes work."""
        devices = map(tf.DeviceSpec.from_string, self.strategy.extended.worker_devices)
        hosts = {device.replace(device_type="CPU", device_index=0) for device in devices}
        # Twice, since the first call after an error may fail with that error again.
        return all(_answers(host) or _answers(host) for host in hosts)

    def length_of(self, dataset: tf.data.Dataset) -> int:
        """The dataset's cardinality, which is unknown unless all workers find the same."""
        length = int(dataset.cardinality())
        least, most = self.agree([length, -length])
        return length if least == -most else tf.data.UNKNOWN_CARDINALITY

    def _gather_rows(self, values: tf.Tensor) -> tf.Tensor:
        # A sum of rows that are zero but for each replica's own: far quicker than `gather`.
        def own_row() -> tf.Tensor:
            row = tf.distribute.get_replica_context().replica_id_in_sync_group
            return tf.scatter_nd([[row]], [values], [self.count, values.shape[0]])

        return self.strategy.reduce("SUM", self.strategy.run(own_row), axis=None)

    def splits_batches(self, dataset: tf.data.Dataset) -> bool:
        """Whether each of the dataset's batches makes one step, as it does on one device."""
        return not self.many_workers or _policy(dataset) in (_Policy.AUTO, _Policy.DATA)

    def shards_files(self, dataset: tf.data.Dataset) -> bool:
        """Whether each worker reads files of its own."""
        return self.many_workers and _policy(dataset) == _Policy.FILE

    def distribute(self, dataset: tf.data.Dataset) -> Any:
        """Splits each of the dataset's batches over the replicas."""
        if self.is_local:
            return dataset
        policy = _policy(dataset)
        if policy == _Policy.AUTO and not self.is_tpu:
            # Sharding by file would give other global batches than one device sees.
            options = tf.data.Options()
            options.experimental_distribute.auto_shard_policy = _Policy.DATA
            dataset = dataset.with_options(options)
        if static_batch_size(dataset.element_spec) is None and policy != _Policy.FILE:
            # Where TensorFlow can trace the batch size, it tops up an epoch's short batch from
            # the next epoch. It cannot see past this.
            dataset = dataset.take_while(lambda *_: True)
        return self.strategy.experimental_distribute_dataset(dataset)

    def io_device(self, folder: str) -> str | None:
        """Where to write variables from. Each host of a pod would write to its own disk."""
        return "/job:localhost" if self.is_remote and "://" not in folder else None

    def check_dataset(self, name: str, dataset: tf.data.Dataset) -> None:
        """Explains batches that the replicas cannot take, before anything is compiled."""
        if self.is_remote and runs_python(dataset):
            raise UsageError(
                f"{name}: the TPU's hosts cannot run this process's Python, as from_generator, "
                "py_function and numpy_function need. Expected a dataset of TensorFlow's own "
                "operations, such as TFRecords in a bucket."
            )
        spec = dataset.element_spec
        for leaf in tf.nest.flatten(spec) if self.is_tpu else ():
            if not isinstance(leaf, tf.TensorSpec) or leaf.dtype in (tf.string, tf.float64):
                raise UsageError(
                    f"{name}: a TPU takes dense tensors that are not strings or float64, got "
                    f"{leaf}. Convert them in the dataset."
                )
            if not leaf.shape.is_fully_defined():
                raise UsageError(
                    f"{name}: a TPU needs fixed shapes, got {leaf.shape}. Batch with "
                    "drop_remainder=True, and pad sequences to one length."
                )
        if (size := static_batch_size(spec)) is not None and size % self.count:
            raise self._cannot_share(name, str(size))

    def check_batch(self, batch: Any) -> None:
        """The same for the first batch, where the spec does not say its size."""
        parts = self.strategy.experimental_local_results(tf.nest.flatten(batch)[0])
        sizes = [part.shape[0] if part.shape.rank else 0 for part in parts]
        least, most = self.agree([min(sizes), -max(sizes)])
        if least != -most:
            size = "this size" if self.many_workers else str(sum(sizes))
            raise self._cannot_share("train", size)

    def _cannot_share(self, name: str, size: str) -> UsageError:
        return UsageError(
            f"{name}: {self.count} replicas cannot share a batch of {size} evenly. "
            f"Use a batch size that is a multiple of {self.count}."
        )


def _answers(host: tf.DeviceSpec) -> bool:
    try:
        with tf.device(host.to_string()):
            tf.add(1, 1).numpy()
    except tf.errors.OpError:
        return False
    return True


def _policy(dataset: tf.data.Dataset) -> Any:
    return dataset.options().experimental_distribute.auto_shard_policy


def _let_numpy_read_tpu_variables() -> None:
    """Keras reads a variable through `__array__`: to save the model, or to get a learning rate.

    A TPU's variable has no such method. The one that it borrows looks for the value on the host,
    and fails with "Device ... is not found".
    """
    from tensorflow.python.distribute.tpu_values import TPUVariableMixin

    def as_array(variable: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(variable.numpy(), dtype)

    TPUVariableMixin.__array__ = as_array
