"""The files in which a checkpoint keeps its variables: those of a `tf.train.Checkpoint`."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from budget.errors import DamagedCheckpointError, first_line
from tpu.backends.tensorflow import gfile
from tpu.state.checkpoint import Values
from tpu.state.matching import Entry

_PREFIX = "variables"
SELF_CHECKED = f"{_PREFIX}.*"
_KEYS = "variable_keys"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_CHUNK_BYTES = 1 << 24
_READING_ERRORS = (tf.errors.OpError, IndexError, RuntimeError, ValueError)
_LARGE_BYTES = 1 << 22
_ALIGNMENT = 64  # TensorFlow takes on an array's memory only at such an address.


class Copier:
    """Each copy takes the place of the last one under the same key.

    On a CPU, a value shares its variable's memory, and the next step would copy it. To fill new
    memory takes several times as long as the copying itself, so large values get lasting room.
    """

    def __init__(self) -> None:
        self._rooms: dict[Hashable, np.ndarray] = {}

    @property
    def size(self) -> int:
        """The bytes that it holds between saves."""
        return sum(room.size for room in self._rooms.values())

    def copy(self, key: Hashable, value: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU:0"):
            held = tf.identity(value)
            is_large = held.shape.num_elements() * held.dtype.size >= _LARGE_BYTES
            is_shared = held.backing_device == value.backing_device and "localhost" in held.device
            if not (is_large and is_shared and held.dtype.is_floating):
                return held
            source = np.asarray(memoryview(tf.bitcast(held, tf.uint8)))
            room = self._room(key, source.size).reshape(source.shape)
            room[...] = source
            return tf.bitcast(tf.experimental.dlpack.from_dlpack(room.__dlpack__()), held.dtype)

    def _room(self, key: Hashable, size: int) -> np.ndarray:
        if key not in self._rooms or self._rooms[key].size != size:
            block = np.empty(size + _ALIGNMENT, np.uint8)
            self._rooms[key] = block[-block.ctypes.data % _ALIGNMENT :][:size]
        return self._rooms[key]


def index(entries: Iterable[Entry]) -> dict[str, Any]:
    return {_KEYS: {_slot(entry): entry.key for entry in entries}}


def write(folder: str, values: Mapping[Entry, tf.Tensor], device: str | None) -> None:
    """Any thread may call it."""
    with gfile.as_os_errors(), tf.device(f"{device or ''}/device:CPU:0"):
        tf.io.gfile.makedirs(folder)
        tf.raw_ops.SaveV2(
            prefix=posixpath.join(folder, _PREFIX),
            tensor_names=[_GRAPH, *(_slot(entry) + _VALUE for entry in values)],
            shape_and_slices=[""] * (1 + len(values)),
            tensors=[tf.constant(_object_graph(values)), *values.values()],
        )


def _object_graph(entries: Iterable[Entry]) -> bytes:
    """Without it, `tf.train.Checkpoint.read` would restore nothing, and raise nothing."""
    graph = TrackableObjectGraph()
    root, groups = graph.nodes.add(), {}
    for entry in entries:
        if entry.group not in groups:
            root.children.add(node_id=len(graph.nodes), local_name=entry.group)
            groups[entry.group] = graph.nodes.add()
        groups[entry.group].children.add(node_id=len(graph.nodes), local_name=str(entry.index))
        graph.nodes.add().attributes.add(
            name="VARIABLE_VALUE", checkpoint_key=_slot(entry) + _VALUE
        )
    return graph.SerializeToString()


def read(folder: str, notes: Mapping[str, Any]) -> Values:
    """Raises `DamagedCheckpointError` only once each byte has been reached, and else `OSError`."""
    try:
        yield from _tensors(folder, notes)
        return
    except _READING_ERRORS:
        pass  # TensorFlow's reader gives one and the same error for a bad file and connection.
    with gfile.local(folder) as name:
        for path in itertools.filterfalse(Path.is_dir, Path(name).resolve().iterdir()):
            with path.open("rb") as file:
                while file.read(_CHUNK_BYTES):
                    pass
        try:
            yield from _tensors(name, notes)
        except _READING_ERRORS as error:
            cause = first_line(error).replace(name, folder)
            raise DamagedCheckpointError(cause or type(error).__name__) from None


def _tensors(folder: str, notes: Mapping[str, Any]) -> Values:
    """Reads every tensor, since that is when TensorFlow checks its checksums."""
    with gfile.literal(folder) as literal:
        # `tf.train.load_checkpoint` takes the prefix for a folder on stores that match by prefix.
        reader = tf.compat.v1.train.NewCheckpointReader(posixpath.join(literal, _PREFIX))
        dtypes = reader.get_variable_to_dtype_map()
        for name, shape in reader.get_variable_to_shape_map().items():
            value = reader.get_tensor(name)
            if name.endswith(_VALUE):
                group, number, *_ = name.split("/")
                key = notes.get(_KEYS, {}).get(f"{group}/{number}")
                yield Entry(group, int(number), key, tuple(shape), dtypes[name].name), value


def _slot(entry: Entry) -> str:
    return f"{entry.group}/{entry.index}"
