"""What the files hold that an input pipeline names, as a checksum."""

from __future__ import annotations

import os

import numpy as np
import tensorflow as tf

from budget.store import checksums
from tpu.data.tfdata.graph import DatasetGraph
from tpu.state.computation import checksum

_READERS = ("ReadFile", "TextLineDataset", "TFRecordDataset", "FixedLengthRecord", "CSVDataset")
_BUCKETS = (b"gs://", b"s3://", b"ram://")
# The check stays quick: it looks at so many files at most, from all over the list, and reads so
# many bytes of them in all.
_MOST_LOCAL_FILES, _MOST_FILES_IN_A_BUCKET = 10_000, 16
_MOST_BYTES = 256 << 20
_LONGEST_PATH = 4096


def checksum_of(graph: DatasetGraph) -> str | None:
    """None if it reads no file. On a disk, no date counts: each machine may get a new copy."""
    nodes = [node for _, node in graph.operations]
    if not any(node.op.startswith(_READERS) for node in nodes):
        return None
    constants = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    serialized = (one.SerializeToString() for one in constants if one.dtype == tf.string)
    texts = (
        np.array(tf.io.parse_tensor(one, tf.string).numpy(), object).flat for one in serialized
    )
    names = sorted({name for text in texts for name in text if 0 < len(name) < _LONGEST_PATH})
    remote = _some([name for name in names if name.startswith(_BUCKETS)], _MOST_FILES_IN_A_BUCKET)
    local = list(filter(_is_a_file, _some(names, _MOST_LOCAL_FILES)))
    share = _MOST_BYTES / max(1, len(local))
    marks = [(os.path.getsize(name), checksums.of_file(name, share)) for name in local]
    return checksum(marks, list(map(_size_and_date, remote)))


def _some(names: list[bytes], most: int) -> list[bytes]:
    return names[:: 1 + len(names) // (most + 1)]


def _is_a_file(name: bytes) -> bool:
    """To read from a pipe would take its data away."""
    return os.path.isfile(name) and os.access(name, os.R_OK)


def _size_and_date(name: bytes) -> tuple[int, int] | None:
    try:
        found = tf.io.gfile.stat(name)
    except tf.errors.OpError:  # It may be only a part of a name.
        return None
    return found.length, found.mtime_nsec
