"""Checksums of data, by which a later job knows whether it reads the same."""

from __future__ import annotations

import mmap
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from budget.runner import Checksum
from tpu.data.batches import SparseRows, holds_text

# A batch is known again by about this many values of each array.
CHECKED_VALUES = 1 << 16
_CHUNK_BYTES = 1 << 22
# Of an array that is mapped from a file, at most this many chunks are read, from all over it.
_MOST_MAPPED_CHUNKS = 128


def of_arrays(arrays: Iterable[Any], total: int = 0) -> int:
    for array in arrays:
        if isinstance(array, SparseRows):
            total = of_arrays([array.places, array.values], total)
            continue
        rows = max(1, _CHUNK_BYTES * len(array) // max(1, array.nbytes))
        starts = range(0, len(array), rows)
        for start in starts[:: 1 + len(starts) // _MOST_MAPPED_CHUNKS * _is_mapped(array)]:
            total = zlib.crc32(_content(array[start : start + rows]), total)
    return total


def of_a_batch(arrays: Iterable[np.ndarray], values: int = CHECKED_VALUES, total: int = 0) -> int:
    return of_arrays((one.flat[:: one.size // values | 1] for one in arrays), total)


def of_examples(arrays: Sequence[np.ndarray]) -> int:
    """A number for a batch. Their sum is the same for the same examples, however batched."""
    if len({array.shape[:1] or None for array in arrays} - {None}) != 1:
        return of_arrays(map(np.atleast_1d, arrays))
    by_rows = [array for array in arrays if array.ndim]
    sums = [0] * len(by_rows[0])
    for array in by_rows:
        sums = [zlib.crc32(_content(array[at : at + 1]), one) for at, one in enumerate(sums)]
    return sum(one * one for one in sums)


def of_validation(name: str, value: str | None, given: str = "") -> dict[str, Checksum]:
    change = f"The data of {name} has changed, so earlier scores are not compared with new ones."
    return {name: Checksum(value, change, given)}


def _content(array: np.ndarray) -> bytes:
    return repr(array.tolist()).encode() if holds_text(array) else array.tobytes()


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
