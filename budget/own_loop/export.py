"""The model, in files that need nothing of ours to be read."""

from __future__ import annotations

import os
import re
import zipfile
from typing import Any

import numpy as np

from budget.errors import DamagedCheckpointError
from budget.frameworks import loaded
from budget.own_loop import tensor_file
from budget.own_loop.tree import Flat, Leaf, Path, give_parts

_ARRAYS = "state.npz"


def write(flat: Flat, folder: str, *, is_chief: bool) -> None:
    """Each torch module as safetensors. With none, all arrays as one NumPy archive."""
    for name, leaves in _files(flat).items():
        if not is_chief:
            give_parts(leaves.values())
            continue
        with open(os.path.join(folder, name), "wb") as file:
            if name == _ARRAYS:
                np.savez(file, **{key: _for_numpy(leaf) for key, leaf in leaves.items()})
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
    """NumPy's format lacks bfloat16, and float32 holds it exactly."""
    array = loaded.NUMPY.from_raw(leaf.tensor.raw(), leaf.about, None)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array
