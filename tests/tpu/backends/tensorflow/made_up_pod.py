"""A real `TPUStrategy` whose two replicas are CPUs of a worker in another process.

No step can run on it, but its variables are real, and so are their saving and restoring.

python made_up_pod.py worker ADDRESS
python made_up_pod.py driver ADDRESS WORKERS_PID
"""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
import tpu
from budget.errors import DeviceLostError
from tests.tpu.helpers import runner_for

HOST = "/job:worker/replica:0/task:0/device:"


class MadeUpResolver:
    def get_tpu_system_metadata(self):
        names = ("CPU:0", "TPU:0", "TPU:1")
        devices = [tf.config.LogicalDevice(HOST + name, name[:3]) for name in names]
        return tf.tpu.experimental.TPUSystemMetadata(2, 1, 2, None, devices)


def connect(cluster):
    tf.config.experimental_connect_to_cluster(cluster)
    strategy, cpus = tf.distribute.TPUStrategy(MadeUpResolver()), [HOST + "CPU:0", HOST + "CPU:1"]
    vars(strategy.extended).update(
        _tpu_devices=np.array([[cpu] for cpu in cpus], dtype=object),
        _device_input_worker_devices={cpus[0]: cpus},
    )
    return strategy


def runner_of(strategy, seed, change=lambda data: data):
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        layers = [
            keras.layers.Dense(8),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.1),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(use_ema=True), "mse", metrics=["mae"])
    examples = tf.data.Dataset.from_tensor_slices((np.ones((64, 4), "f"), np.ones((64, 1), "f")))
    data = change(examples.shuffle(64).batch(8, drop_remainder=True))
    return runner_for(tpu.Task(model, data), "auto", budget.ManualClock())


def kernels(runner):
    return [part.numpy() for part in runner.model.layers[0].kernel.value.values]


def drive(strategy, workers_pid):
    first = runner_of(strategy, 0)
    list(first.seek(0))
    assert first.weights_are_finite()
    for folder, write in [("at once", first.save), ("behind", first.background_save())]:
        Path(folder).mkdir()
        write(folder)
        (second := runner_of(strategy, 1)).restore(folder)
        np.testing.assert_array_equal(kernels(second), kernels(first))
    first.export(".")
    exported = keras.saving.load_model("model.keras").layers[0].kernel
    np.testing.assert_array_equal(exported, kernels(first)[0])

    copies, part = [], type(first.model.layers[0].kernel.value.values[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(part, "numpy", lambda one, real=part.numpy: copies.append(one) or real(one))
        with first.unchanged():
            first.model.layers[0].kernel.assign(np.zeros((4, 8)))
    np.testing.assert_array_equal(kernels(first), kernels(second))
    kernel_and_slots = 4
    assert [one.shape for one in copies].count((4, 8)) == kernel_and_slots, copies

    def generated(data):
        return tf.data.Dataset.from_generator(lambda: [], output_signature=data.element_spec)

    with pytest.raises(budget.UsageError, match="cannot run this process's Python"):
        runner_of(strategy, 0, generated)

    mistake = pytest.raises(tf.errors.InvalidArgumentError)
    with mistake, first.backend.cluster.naming_faults(), tf.device(HOST + "CPU:0"):
        tf.debugging.check_numerics(np.nan, "Not a lost host.").numpy()

    os.kill(workers_pid, signal.SIGKILL)
    with pytest.raises(DeviceLostError):
        first.weights_are_finite()
    with pytest.raises(DeviceLostError), first.backend.cluster.naming_faults():
        raise tf.errors.InternalError(None, None, "What a host gives that dies within a call.")


if __name__ == "__main__":
    role, address, *pid = sys.argv[1:]
    cluster = tf.train.ClusterSpec({"worker": [address]})
    if role == "worker":
        config = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
        tf.distribute.Server(cluster, job_name="worker", task_index=0, config=config).join()
    # At its own exit, TensorFlow would wait for the worker that is gone.
    sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
    drive(connect(cluster), int(*pid))
    print("All is well.", flush=True)
    os._exit(0)
