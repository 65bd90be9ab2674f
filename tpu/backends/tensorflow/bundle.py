"""The files in which a checkpoint keeps its variables, and the runner's notes beside them."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from budget.errors import DamagedCheckpointError, first_line
from budget.store.checkpoints import PARTS
from budget.store.formats import parse
from tpu.backends import choice
from tpu.backends.tensorflow import gfile, quiet
from tpu.state import headroom
from tpu.state.matching import Entry

Write = Callable[[str], None]
_Found = TypeVar("_Found")

_PREFIX = "variables"
SELF_CHECKED = f"{_PREFIX}.*"
_NOTES = "runner.json"
_KEYS = "variable_keys"
_PART = "frozen_part"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_CHUNK_BYTES = 1 << 24


def notes_text(notes: Mapping[str, Any], entries: Iterable[Entry], part: str | None) -> str:
    return json.dumps({**notes, _KEYS: {_slot(one): one.key for one in entries}, _PART: part})


def write(
    folder: str,
    variables: Mapping[Entry, tf.Variable],
    device: str | None,
    notes: str | None = None,
) -> None:
    groups: dict[str, dict[str, tf.Variable]] = collections.defaultdict(dict)
    for entry, variable in variables.items():
        groups[entry.group][str(entry.index)] = variable
    with gfile.as_os_errors(), quiet.saving():
        options = tf.train.CheckpointOptions(experimental_io_device=device)
        tf.train.Checkpoint(**groups).write(posixpath.join(folder, _PREFIX), options)
    if notes:
        _write_notes(folder, notes)


def write_values(
    folder: str, values: Mapping[Entry, tf.Tensor], device: str | None, notes: str
) -> None:
    """The same from tensors, under the same names. Any thread may call it."""
    with gfile.as_os_errors(), tf.device(f"{device or ''}/device:CPU:0"):
        tf.io.gfile.makedirs(folder)
        tf.raw_ops.SaveV2(
            prefix=posixpath.join(folder, _PREFIX),
            tensor_names=[_GRAPH, *(_slot(entry) + _VALUE for entry in values)],
            shape_and_slices=[""] * (1 + len(values)),
            tensors=[tf.constant(_object_graph(values)), *values.values()],
        )
    _write_notes(folder, notes)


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


@dataclasses.dataclass(frozen=True)
class Stored:
    """A checkpoint that has been read and found whole.

    Attributes:
        found: For each variable, its folder, and its value unless memory was short.
    """

    folder: str
    notes: dict[str, Any]
    found: dict[Entry, tuple[str, np.ndarray | None]]

    @property
    def entries(self) -> list[Entry]:
        return sorted(self.found, key=lambda entry: entry.index)

    @contextlib.contextmanager
    def values(self) -> Iterator[Callable[[Entry], np.ndarray]]:
        """Gives a function that takes each value out, once."""
        readers: dict[str, Any] = {}

        def take(entry: Entry) -> np.ndarray:
            folder, value = self.found.pop(entry)
            if value is not None:
                return value
            if folder not in readers:
                readers[folder] = stack.enter_context(_reader(folder))
            return readers[folder].get_tensor(_slot(entry) + _VALUE)

        with gfile.as_os_errors(), contextlib.ExitStack() as stack:
            yield take


def read(folder: str) -> Stored:
    """Raises `DamagedCheckpointError` only once each byte has been reached, and else `OSError`."""
    notes = _told_from_a_fault(folder, _read_notes)
    choice.require_own(folder, notes, "tensorflow")
    parts = [posixpath.join(posixpath.dirname(folder), PARTS, p) for p in [notes.get(_PART)] if p]
    stored = Stored(folder, notes, {})
    for one in (folder, *parts):
        try:
            values = _told_from_a_fault(one, lambda name: _read_tensors(name, notes))
        except FileNotFoundError:
            if one is folder:
                raise
            raise DamagedCheckpointError(f"its frozen weights, {one!r}, are gone") from None
        stored.found.update({entry: (one, value) for entry, value in values.items()})
    return stored


def _told_from_a_fault(folder: str, read_from: Callable[[str], _Found]) -> _Found:
    with contextlib.suppress(Exception):
        return read_from(folder)
    # TensorFlow's reader gives one and the same error for a bad file and a bad connection.
    with gfile.local(folder) as name:
        for path in itertools.filterfalse(Path.is_dir, Path(name).resolve().iterdir()):
            with path.open("rb") as file:
                while file.read(_CHUNK_BYTES):
                    pass
        try:
            return read_from(name)
        except (tf.errors.OpError, FileNotFoundError, IndexError, ValueError) as error:
            cause = first_line(error).replace(name, folder)
            raise DamagedCheckpointError(cause or type(error).__name__) from None


def _read_tensors(folder: str, notes: Mapping[str, Any]) -> dict[Entry, np.ndarray | None]:
    """Reads every tensor, since that is when TensorFlow checks its checksums."""
    keys, values = notes.get(_KEYS, {}), {}
    with _reader(folder) as reader:
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        size = sum(int(np.prod(shape)) * dtypes[name].size for name, shape in shapes.items())
        is_kept = headroom.has_room_for(size)
        for name, shape in shapes.items():
            value = reader.get_tensor(name)
            if name.endswith(_VALUE):
                group, index, *_ = name.split("/")
                key = keys.get(f"{group}/{index}")
                entry = Entry(group, int(index), key, tuple(shape), dtypes[name].name)
                values[entry] = value if is_kept else None
    return values


@contextlib.contextmanager
def _reader(folder: str) -> Iterator[Any]:
    with gfile.literal(folder) as name:
        # `tf.train.load_checkpoint` takes the prefix for a folder on stores that match by prefix.
        yield tf.compat.v1.train.NewCheckpointReader(posixpath.join(name, _PREFIX))


def _slot(entry: Entry) -> str:
    return f"{entry.group}/{entry.index}"


def _write_notes(folder: str, text: str) -> None:
    with gfile.as_os_errors(), tf.io.gfile.GFile(posixpath.join(folder, _NOTES), "w") as file:
        file.write(text)


def _read_notes(folder: str) -> dict[str, Any]:
    with gfile.as_os_errors(), tf.io.gfile.GFile(posixpath.join(folder, _NOTES)) as file:
        return parse(file.read())
