"""Checksums of a runner's files. Not every format has its own, and not every reader checks them."""

from __future__ import annotations

import fnmatch
import json
import math
import os
import zlib
from collections.abc import Collection
from pathlib import Path

from budget.errors import DamagedCheckpointError
from budget.store.formats import parse

_FILE = ".checksums.json"
_CHUNK_BYTES = 1 << 22
_SAMPLES = 16


def add(folder: str, unless: Collection[str]) -> None:
    """Lists each file in a local folder, unless its path there matches one of these patterns."""
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*")}
    sums = {
        name: of_file(path)
        for name, path in paths.items()
        if path.is_file() and not any(fnmatch.fnmatchcase(name, pattern) for pattern in unless)
    }
    if sums:
        Path(folder, _FILE).write_text(json.dumps(sums, indent=1, sort_keys=True))


def check(folder: str) -> None:
    """Passes a folder that has none: format 1, or one that a runner wrote straight to a bucket."""
    try:
        sums = dict(parse(Path(folder, _FILE).read_bytes()))
    except FileNotFoundError:
        return
    except (ValueError, TypeError):
        raise DamagedCheckpointError(f"{_FILE} cannot be read") from None
    for name, crc in sums.items():
        try:
            if of_file(Path(folder, name)) != crc:
                raise DamagedCheckpointError(f"{name!r} does not match its checksum")
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{name!r} is gone") from None


def of_file(path: str | bytes | Path, most_bytes: float = math.inf) -> int:
    """Of all its bytes or, if it has more, of about `most_bytes` from all over it."""
    crc, size = 0, os.path.getsize(path)
    with open(path, "rb") as file:
        if size <= most_bytes:
            while chunk := file.read(_CHUNK_BYTES):
                crc = zlib.crc32(chunk, crc)
            return crc
        length = int(most_bytes) // _SAMPLES
        for sample in range(_SAMPLES):
            file.seek(sample * (size - length) // (_SAMPLES - 1))
            crc = zlib.crc32(file.read(length), crc)
    return crc
