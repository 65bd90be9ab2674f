"""The files in which a checkpoint keeps the state's arrays.

Arrays that no one process holds are written by each for its own shards, with Orbax. All others go
into a zip archive as their raw bytes, with the checksum that every member has. Those can be read
where JAX is not installed.
"""

from __future__ import annotations

import dataclasses
import errno
import os
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from budget.errors import DamagedCheckpointError, UsageError, extra
from tpu.state.checkpoint import Values, raw
from tpu.state.matching import Entry

if TYPE_CHECKING:
    import jax

    from tpu.backends.jax.devices import Devices

ARRAYS = "arrays.zip"
_SHARDED = "sharded"
_MAX_PATH_BYTES = 4096


def index(**places: Collection[Entry]) -> dict[str, Any]:
    """Takes the entries that are the checkpoint's `own`, `frozen` and `spread`."""
    return {"arrays": {at: list(map(dataclasses.astuple, found)) for at, found in places.items()}}


def write(folder: str, values: Iterable[tuple[Entry, np.ndarray]]) -> None:
    with zipfile.ZipFile(Path(folder, ARRAYS), "w") as archive:
        for entry, value in values:
            with archive.open(_slot(entry), "w", force_zip64=True) as member:
                member.write(raw(value))


def read(folder: str, notes: Mapping[str, Any], is_a_part: bool) -> Values:
    def listed(place: str) -> list[Entry]:
        rows = notes["arrays"][place]
        return [Entry(group, at, key, tuple(shape), dtype) for group, at, key, shape, dtype in rows]

    if not is_a_part:
        yield from ((entry, None) for entry in listed("spread"))
    try:
        with zipfile.ZipFile(path := Path(folder, ARRAYS)) as archive:
            for entry in listed("frozen" if is_a_part else "own"):
                dtype = getattr(ml_dtypes, entry.dtype, entry.dtype)
                value = np.frombuffer(archive.read(_slot(entry)), dtype)
                yield entry, value.reshape(entry.shape or ())
    except Exception as error:
        # A flipped bit may make zipfile seek before the start, or take a member for encrypted.
        is_a_fault = getattr(error, "errno", None) not in (None, errno.EINVAL, errno.ENOENT)
        if is_a_fault or isinstance(error, MemoryError):
            raise
        raise DamagedCheckpointError(f"{path}: {error}") from None


def write_spread(folder: str, arrays: Mapping[Entry, jax.Array], devices: Devices) -> None:
    """Writes into the chief's `folder`, and returns once every process has."""
    from jax.experimental import multihost_utils

    path = np.frombuffer(os.fsencode(os.path.abspath(folder)).ljust(_MAX_PATH_BYTES, b"\0"), "u1")
    shared = multihost_utils.broadcast_one_to_all(path).astype("u1").tobytes().rstrip(b"\0")
    if not devices.agree([os.path.isdir(shared)])[0]:
        raise UsageError(
            "The state is sharded over several hosts, so each must write into model_dir. Expected "
            "a folder that all of them have mounted at the same path, which a URL is not."
        )
    by_slot = {_slot(entry): array for entry, array in arrays.items()}
    with _checkpointer() as checkpointer:
        checkpointer.save(os.path.join(os.fsdecode(shared), _SHARDED), by_slot)


def read_spread(folder: str, shardings: Mapping[Entry, Any]) -> dict[Entry, jax.Array]:
    """With the shardings that they have now."""
    import jax

    specs = {
        _slot(one): jax.ShapeDtypeStruct(one.shape, jax.numpy.dtype(one.dtype), sharding=sharding)
        for one, sharding in shardings.items()
    }
    with _checkpointer() as checkpointer:
        found = checkpointer.restore(os.path.join(os.path.abspath(folder), _SHARDED), specs)
    return {entry: found[_slot(entry)] for entry in shardings}


def read_whole(folder: str, spread: Collection[Entry]) -> Values:
    """On this process's host. Orbax must be asked for all that it has written."""
    if spread:
        import jax

        host = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        for entry, array in read_spread(folder, dict.fromkeys(spread, host)).items():
            yield entry, np.asarray(array)


def _slot(entry: Entry) -> str:
    return f"{entry.group}-{entry.index}"


def _checkpointer() -> Any:
    try:
        from orbax.checkpoint import StandardCheckpointer  # It takes seconds to import.
    except ImportError:
        raise UsageError(
            f"A state that is sharded over processes needs Orbax, from {extra('jax')}"
        ) from None
    return StandardCheckpointer()
