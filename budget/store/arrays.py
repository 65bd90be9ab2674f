"""State that holds JSON values and NumPy arrays, as JSON and an archive of the arrays."""

from __future__ import annotations

import dataclasses
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np

from budget.errors import UsageError, shown


@dataclasses.dataclass(frozen=True)
class Encoded:
    """JSON values in which each array is a name, and the arrays by those names.

    A name begins with a random marker, so that no text of a user's can be taken for one.
    """

    values: Any
    arrays: dict[str, np.ndarray]

    @property
    def size(self) -> int:
        """Of the arrays, in bytes."""
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def dtypes(self) -> dict[str, str]:
        """NumPy's own format has no name for types such as bfloat16."""
        arrays = self.arrays.items()
        return {name: array.dtype.name for name, array in arrays if array.dtype.isbuiltin == 2}

    def copy(self) -> Encoded:
        """One that stays as it is, whatever the arrays' owners do to them."""
        return Encoded(self.values, {name: array.copy() for name, array in self.arrays.items()})

    def write_arrays(self, file: IO[bytes]) -> None:
        raw = {
            name: self.arrays[name].view(f"V{self.arrays[name].itemsize}") for name in self.dtypes
        }
        write_npz(file, {**self.arrays, **raw}.items())


def write_npz(file: IO[bytes] | str, arrays: Iterable[tuple[str, Any]]) -> None:
    """As `np.savez` does, but with one array in hand at a time."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def encode(state: Mapping[str, Any]) -> Encoded:
    arrays: dict[str, np.ndarray] = {}
    marker = os.urandom(8).hex()

    def refer(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not hasattr(value, "__array__") or (array := np.asarray(value)).dtype.hasobject:
            raise UsageError(
                f"get_state(): expected JSON values and numeric arrays, got {shown(value)}."
            )
        arrays[name := f"array-{marker}-{len(arrays)}"] = array
        return name

    return Encoded(json.loads(json.dumps(state, default=refer)), arrays)


def decode(values: Any, archive: Mapping[str, np.ndarray], dtypes: Mapping[str, str]) -> Any:
    if isinstance(values, list):
        return [decode(value, archive, dtypes) for value in values]
    if isinstance(values, dict):
        # Format 1 refers to an array as {"__array__": name}.
        if values.keys() == {"__array__"} and values["__array__"] in list(archive):
            return archive[values["__array__"]]
        return {key: decode(value, archive, dtypes) for key, value in values.items()}
    if isinstance(values, str) and values.startswith("array-") and values in archive:
        return archive[values].view(_dtype(dtypes[values])) if values in dtypes else archive[values]
    return values


def _dtype(name: str) -> np.dtype:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))
