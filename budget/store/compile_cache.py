"""The compile cache: programs that a framework has compiled, kept for later jobs."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from budget.log import logger
from budget.store.files import Location

COMPILE_CACHE = "compile_cache"
MAX_BYTES = 512 << 20
# When it was stored, its checksum, the kind of machine, and the framework's own name for it.
_ENTRY = re.compile(r"\d{12}-(?P<crc>[0-9a-f]{8})-(?P<kind>[0-9a-f]{8})-(?P<name>[^.].*)")


class Programs:
    """Copies files between the cache and the local folder that the framework itself uses.

    The framework never sees the cache, since it would trust a damaged or foreign entry, and may
    not reach the store. Files that are not named as entries are left alone. No fault of the cache
    harms a job: it then compiles for itself.

    Args:
        platform: All that a program depends on beside its name.
    """

    def __init__(self, cache: Location, local: str, platform: str) -> None:
        self.cache = cache
        self._local = Path(local)
        self._kind = f"{zlib.crc32(platform.encode()):08x}"
        self._known: set[str] = set()
        self._damaged: list[str] = []
        self._has_failed = False

    def fetch(self) -> list[str]:
        """Returns the names of the programs that the framework now has from the cache."""
        with self._tolerated():
            self._fetch()
        return sorted(self._known)

    def withdraw(self) -> None:
        """Takes those away again. The cache has them, so they are not stored a second time."""
        for name in self._known:
            (self._local / name).unlink(missing_ok=True)

    def take_new(self) -> list[str]:
        """The names of what the framework has added since this was last asked."""
        names: set[str] = set()
        with contextlib.suppress(OSError):
            names = set(os.listdir(self._local)) - self._known
        self._known |= names
        return sorted(names)

    def keep(
        self, names: Iterable[str], wall: float, guard: Callable[[], None], *, is_private: bool
    ) -> None:
        """Stores these programs, after `guard`. Beyond the cap, the oldest go."""
        if not self._has_failed:
            with self._tolerated():
                guard()
                self._keep(names, wall, is_private)

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._has_failed = True
            logger.warning(
                "Cannot use the compile cache %r: %s. This job goes on without it.",
                self.cache.url,
                error.strerror or error,
            )

    def _fetch(self) -> None:
        for entry in self._entries():
            name = entry["name"]
            if entry["kind"] != self._kind or name in self._known:
                continue
            content = (self.cache / entry[0]).read()
            if _crc(content) != entry["crc"]:
                self._damaged.append(entry[0])
                continue
            self._local.mkdir(mode=0o700, exist_ok=True)
            Location.at(str(self._local / name)).write(content)
            self._known.add(name)

    def _keep(self, names: Iterable[str], wall: float, is_private: bool) -> None:
        new = [path for name in names if _fits(path := self._local / name)]
        for path in new:
            content = path.read_bytes()
            self.cache.make_folder()
            entry = self.cache / f"{wall:012.0f}-{_crc(content)}-{self._kind}-{path.name}"
            (entry.write_privately if is_private else entry.write)(content)
        if new:
            self._prune()

    def _prune(self) -> None:
        size = 0
        for entry in self._entries():
            file = self.cache / entry[0]
            is_damaged = entry[0] in self._damaged and _crc(file.read()) != entry["crc"]
            size += 0 if is_damaged else file.size()
            if is_damaged or size > MAX_BYTES:
                file.remove()

    def _entries(self) -> list[re.Match[str]]:
        """The newest first."""
        return list(filter(None, map(_ENTRY.fullmatch, reversed(self.cache.names()))))


def _fits(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= MAX_BYTES


def _crc(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
