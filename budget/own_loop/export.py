"""The model, in files that need nothing of ours to be read."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from budget.errors import DamagedCheckpointError, UsageError
from budget.frameworks import loaded
from budget.own_loop import tensor_file
from budget.own_loop.tree import Flat, Leaf, Path, give_parts, is_under, name_of
from budget.store.arrays import write_npz

_ARRAYS = "state.npz"


def write(flat: Flat, folder: str, *, is_chief: bool) -> None:
    """Each torch module as safetensors. With none, all arrays as one NumPy archive."""
    for name, leaves in _files(flat).items():
        if not is_chief:
            give_parts(leaves.values())
            continue
        with open(os.path.join(folder, name), "wb") as file:
            if name == _ARRAYS:
                write_npz(file, ((key, _for_numpy(leaf)) for key, leaf in leaves.items()))
            else:
                tensors = {key: leaf.tensor for key, leaf in leaves.items()}
                tensor_file.write(file, tensors, {"format": "pt"})


def verify(flat: Flat, folder: str) -> None:
    for name in _files(flat):
        path = os.path.join(folder, name)
        try:
            zipfile.ZipFile(path).close() if name == _ARRAYS else tensor_file.Reader(path)
        except (FileNotFoundError, ValueError, TypeError, LookupError, zipfile.BadZipFile) as error:
            raise DamagedCheckpointError(f"{name}: {error}") from None


def read(flat: Flat, folder: str, besides: list[Path]) -> dict[str, np.ndarray]:
    """The bytes of each leaf that an export has room for, by its name, `besides` those below."""
    found: dict[str, np.ndarray] = {}
    for name, leaves in _files(flat).items():
        leaves = {key: x for key, x in leaves.items() if not is_under(x.path, besides)}
        if not leaves:
            continue
        if not os.path.exists(path := os.path.join(folder, name)):
            held = ", ".join(sorted(os.listdir(folder))) if os.path.isdir(folder) else "nothing"
            raise UsageError(f"state: expected {name} in {folder!r}, which holds {held}.")
        if name == _ARRAYS:
            raws = _read_arrays(path, leaves, besides)
        else:
            file = tensor_file.Reader(path)
            _require_fit(path, file.forms, {key: x.tensor.form for key, x in leaves.items()})
            raws = {key: file.raw(key) for key in leaves}
        found |= {name_of(leaves[key].path): raw for key, raw in raws.items()}
    return found


def _read_arrays(path: str, leaves: Mapping[str, Leaf], besides: list[Path]) -> dict[str, Any]:
    """Of the entries that these leaves belong to."""
    entries = tuple({f"{leaf.path[0]}/" for leaf in leaves.values()})
    skipped = tuple("/".join(map(str, at)) + "/" for at in besides)
    try:
        with np.load(path) as archive:
            keys = (x for x in archive if f"{x}/".startswith(entries) and not x.startswith(skipped))
            arrays = {key: archive[key] for key in keys}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DamagedCheckpointError(f"{_ARRAYS}: {error}") from None
    dtypes = {key: np.dtype(leaf.about["dtype"]) for key, leaf in leaves.items()}
    _require_fit(
        path,
        {key: (array.dtype.name, list(array.shape)) for key, array in arrays.items()},
        {key: (_in_numpy(dtypes[key]).name, x.about["shape"]) for key, x in leaves.items()},
    )
    return {key: loaded.NUMPY.raw(x.astype(dtypes[key], copy=False)) for key, x in arrays.items()}


def _require_fit(path: str, stored: Mapping[str, Any], present: Mapping[str, Any]) -> None:
    for key in [*present, *stored]:
        if stored.get(key) != present.get(key):
            was, now = ("{}{}".format(*x[key]) if key in x else "absent" for x in (stored, present))
            raise UsageError(
                f"state does not fit {path!r}: {key!r} was {was}, and is now {now}. Nothing was "
                "changed. Give the state as it was."
            )


def _files(flat: Flat) -> dict[str, dict[str, Leaf]]:
    def below(at: Path, joint: str) -> dict[str, Leaf]:
        leaves = [leaf for leaf in flat.leaves.values() if leaf.path[: len(at)] == at]
        names = (joint.join(map(str, leaf.path[len(at) :])) for leaf in leaves)
        return {x.replace("_orig_mod.", ""): leaf for x, leaf in zip(names, leaves, strict=True)}

    files = {}
    for at in flat.of_torch("module"):
        name = re.sub(r"[^\w-]", "_", "-".join(map(str, at)))
        files[f"{name}.safetensors"] = below(at, ".")
    return files or ({_ARRAYS: below((), "/")} if flat.leaves else {})


def _for_numpy(leaf: Leaf) -> Any:
    array = loaded.NUMPY.from_raw(leaf.tensor.raw(), leaf.about, None)
    return array.astype(_in_numpy(array.dtype), copy=False)


def _in_numpy(dtype: np.dtype) -> np.dtype:
    """NumPy's format lacks bfloat16, and float32 holds it exactly."""
    return np.dtype(np.float32) if dtype.isbuiltin == 2 else dtype
