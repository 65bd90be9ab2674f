"""Tensors that are sharded over workers, as by FSDP2, through `torch.distributed.checkpoint`."""

from __future__ import annotations

import os
import pickle
import warnings
from collections.abc import Container, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from budget.errors import UsageError
from budget.frameworks.cluster import Cluster

_FOLDER = "sharded"
# All that the index of such a checkpoint is made of, beside dtypes and its own dataclasses.
_HARMLESS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


def write(folder: str, tensors: Mapping[str, Any], cluster: Cluster) -> None:
    """Each worker writes its shards into the chief's `folder`."""
    shared = os.fsdecode(cluster.gather(os.fsencode(os.path.abspath(folder)))[0])
    if not cluster.least([os.path.isdir(shared)])[0]:
        raise UsageError(
            "The state is sharded over several hosts, so each must write into model_dir. Expected "
            "a folder that all of them have mounted at the same path, which a URL is not."
        )
    dcp.save(dict(tensors), checkpoint_id=os.path.join(shared, _FOLDER))


def read(
    folder: str, stored: Mapping[str, Any], sharded: Mapping[str, Any], refillable: Container[str]
) -> dict[str, Any]:
    """Each is laid out as one of `sharded`: a new optimizer has no state to show its own way.

    Args:
        refillable: The names of those that may take the stored values in place.
    """
    layouts = {(tuple(one.shape), str(one.placements)): one for one in sharded.values()}
    layouts |= {(shape, ""): one for (shape, _), one in layouts.items()}
    tensors = {}
    for name, about in stored.items():
        shape, dtype = tuple(about["shape"]), getattr(torch, about["dtype"])
        like = layouts.get((shape, about["placements"]), layouts.get((shape, "")))
        own = sharded.get(name) if name in refillable else None
        if own is not None and (own.shape, own.dtype) == (shape, dtype):
            tensors[name] = own.detach()
        elif like is None:
            tensors[name] = torch.empty(shape, dtype=dtype)
        else:
            tensors[name] = torch.empty_like(like, dtype=dtype)
    reader = dcp.FileSystemReader(path := os.path.join(folder, _FOLDER))
    with open(os.path.join(path, ".metadata"), "rb") as file:
        index = _Unpickler(file).load()
    reader.read_metadata = lambda *_, **__: index
    with warnings.catch_warnings():  # Whole tensors need no other worker.
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.load(tensors, storage_reader=reader, no_dist=not layouts)
    return tensors


class _Unpickler(pickle.Unpickler):
    """The index is a pickle, and torch's own reader would run whatever it names."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        own = vars(dcp.metadata).get(name) if module == dcp.metadata.__name__ else None
        is_own = isinstance(own, type) and own.__module__ == module
        if is_dtype or is_own or (module, name) in _HARMLESS:
            return super().find_class(module, name)
        raise UsageError(
            f"The checkpoint's index names {module + '.' + name!r}, and only descriptions of "
            "tensors are expected. It was not loaded, and nothing was changed."
        )
