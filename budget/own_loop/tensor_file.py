"""Files in the safetensors format: a JSON header, and then each array's bytes. None holds code."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

_DTYPES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}


class Tensor(NamedTuple):
    """Its bytes are asked for when they are written, so that only one array's are held."""

    dtype: str
    shape: list[int]
    size: int
    raw: Callable[[], np.ndarray]

    @property
    def form(self) -> tuple[str, list[int]]:
        """Its type and shape in a file. One of a type that the format lacks is only bytes."""
        return (_DTYPES[self.dtype], self.shape) if self.dtype in _DTYPES else ("U8", [self.size])


def write(file: IO[bytes], tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> None:
    header: dict[str, Any] = {"__metadata__": notes}
    end = 0
    for name, tensor in tensors.items():
        dtype, shape = tensor.form
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + tensor.size],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for tensor in tensors.values():
        file.write(tensor.raw().data)


class Reader:
    """It raises a `ValueError` for a file that is not whole."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, size = path, os.path.getsize(path)
        with open(path, "rb") as file:
            length = min(size, int.from_bytes(file.read(8), "little"))
            header = dict(json.loads(file.read(length)))
        self.notes: dict[str, str] = header.pop("__metadata__", {})
        self.spans = {name: one["data_offsets"] for name, one in header.items()}
        self.forms = {name: (one["dtype"], one["shape"]) for name, one in header.items()}
        self._start = 8 + length
        if self._start + max((end for _, end in self.spans.values()), default=0) != size:
            raise ValueError("its size is not that of its arrays")

    def raw(self, name: str) -> np.ndarray:
        begin, end = self.spans[name]
        return np.fromfile(self._path, np.uint8, end - begin, offset=self._start + begin)
