"""Files and folders, on a disk or in a bucket. The URL chooses the fsspec driver."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import errno
import itertools
import os
import posixpath
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from budget.errors import UsageError, extra, shown
from budget.store.turns import Turns
from budget.timing.clock import Clock

# A framework's own drivers, by scheme. They serve where fsspec has none installed.
Drivers = Mapping[str, Callable[[], fsspec.AbstractFileSystem]]

_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _NotPrivateError(Exception):
    pass


def is_local(url: str | None) -> bool:
    return (fsspec.core.split_protocol(url or "")[0] or "file").lower() == "file"


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or a folder. Every method reports failure with an `OSError`.

    A name is never a pattern, so this calls none of the fsspec methods that expand one. A remote
    file is only ever read or written whole: not every store can append, and one driver truncates
    the file if it is asked to.
    """

    url: str
    driver: fsspec.AbstractFileSystem = dataclasses.field(compare=False, repr=False)
    turns: Turns = dataclasses.field(compare=False, repr=False)

    @classmethod
    def at(cls, url: str, fallbacks: Drivers | None = None, clock: Clock | None = None) -> Location:
        """All that is reached from the result shares its `turns`."""
        scheme, path = fsspec.core.split_protocol(url)
        if is_local(url):
            return cls(path, LocalFileSystem(), Turns())
        scheme = scheme.lower()
        try:
            driver = fsspec.filesystem(scheme, use_listings_cache=False)
        except (ImportError, ValueError):
            if not fallbacks or scheme not in fallbacks:
                raise _unreachable(url, scheme) from None
            driver = fallbacks[scheme]()
        return cls(f"{scheme}://{path}", driver, Turns(scheme, clock))

    def __truediv__(self, name: str) -> Location:
        return Location(posixpath.join(self.url, name), self.driver, self.turns)

    def beside(self, name: str) -> Location:
        return Location(posixpath.join(posixpath.dirname(self.url), name), self.driver, self.turns)

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def is_local(self) -> bool:
        return isinstance(self.driver, LocalFileSystem)

    @property
    def is_resting(self) -> bool:
        """Whether a write would have to wait, since the last one was a moment ago."""
        return self.turns.wait_secs(self.url) > 0

    def exists(self) -> bool:
        return self._info() is not None

    def is_folder(self) -> bool:
        return (self._info() or {}).get("type") == "directory"

    def size(self) -> int:
        with _as_os_errors():
            return self.driver.size(self.url)

    def names(self) -> list[str]:
        """What is in this folder, in order. One that does not exist is empty."""
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            return sorted(self._children(self.driver.ls(self.url, detail=False)))
        return []

    def files(self) -> list[str]:
        """The path from here of each file in this folder, at any depth."""
        return sorted(
            posixpath.join(name, deeper) if deeper else name
            for name, is_folder in self._listing().items()
            for deeper in ((self / name).files() if is_folder else [""])
        )

    def make_folder(self) -> None:
        if self.is_local:  # A bucket needs no folders, and a driver might create the bucket.
            self.driver.makedirs(self.url, exist_ok=True)

    def remove(self) -> None:
        """Removes a file, or a folder with all that is in it, if it is there."""
        self._remove(is_bucket_folder=not self.is_local and self.is_folder())

    def _remove(self, is_bucket_folder: bool) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            if self.is_local:
                return self.driver.rm(self.url, recursive=True)
            if not is_bucket_folder:
                return self.driver.rm_file(self.url)
            for name, is_folder in self._listing().items():
                (self / name)._remove(is_folder)  # noqa: SLF001
            if not self.is_folder():  # In most buckets, it went with its last file.
                return None
            with contextlib.suppress(FileExistsError):
                self.driver.rmdir(self.url)
            if self.is_folder():  # It has a marker, which gcsfs and s3fs leave there.
                self.driver.rm_file(posixpath.join(self.url, ""))

    def read(self) -> bytes:
        with self.reading() as file:
            return file.read()

    def write(self, content: bytes) -> None:
        with self.replacing() as file:
            file.write(content)

    def write_privately(self, content: bytes) -> None:
        """On a disk, for its owner alone. Where that cannot be had, nothing is written."""
        if not self.is_local:
            return self.write(content)
        with (
            contextlib.suppress(_NotPrivateError),
            self.drafting() as draft,
            open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file,
        ):
            if os.fstat(file.fileno()).st_mode & 0o077:  # As in the mount of a bucket.
                raise _NotPrivateError
            file.write(content)

    @contextlib.contextmanager
    def reading(self) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            path = self.url
            if not self.is_local:
                path = os.path.join(stack.enter_context(temporary_folder()), "file")
                with _as_os_errors():
                    self.driver.get_file(self.url, path)
            yield stack.enter_context(open(path, "rb"))

    @contextlib.contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """Writes a file that takes the place of this one whole, or not at all."""
        with self.drafting() as draft, open(draft, "wb") as file:
            yield file

    @contextlib.contextmanager
    def drafting(self) -> Iterator[str]:
        """The same for a writer that takes a local path. The path keeps this one's suffix."""
        if not self.is_local:
            with temporary_folder() as scratch:
                yield (draft := os.path.join(scratch, self.name))
                return self.upload(draft)
        draft = self.beside(f".draft-{self.name}").url
        try:
            yield draft
            Location.at(draft).sync()
            os.replace(draft, self.url)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(draft)
            raise

    def copy_to(self, target: Location) -> None:
        """Copies this file, or this folder with all in it: within a store, or to or from a disk."""
        if self.is_folder():
            target.make_folder()
            for name in self.names():
                (self / name).copy_to(target / name)
            return
        target.beside("").make_folder()
        with _as_os_errors(), target.turns.taking(target.url):
            if self.is_local == target.is_local:
                self.driver.cp_file(self.url, target.url)
            elif self.is_local:
                target.driver.put_file(self.url, target.url)
            else:
                self.driver.get_file(self.url, target.url)

    def download(self, local: str) -> None:
        self.copy_to(Location.at(local))

    def upload(self, local: str) -> None:
        Location.at(local).copy_to(self)

    def move_to(self, target: Location) -> None:
        """A file takes the place of `target` whole."""
        if self.is_local and target.is_local:
            target.beside("").make_folder()
            os.replace(self.url, target.url)
        else:
            self.copy_to(target)
            self.remove()

    def move_over(self, target: Location, replaced: Collection[str], *, last: str) -> None:
        """Puts this folder's files in place of those of `target` that are to be `replaced`.

        On a disk that is one step, if `target` holds no others, and the file system can swap two
        names. Otherwise it is one for each file, and the file `last` comes last. The caller then
        removes this folder.
        """
        if not self.is_local or set(target.files()) - set(replaced):
            names = self.files()
            for name in set(replaced) - set(names):
                (target / name).remove()
            for name in sorted(names, key=lambda name: name == last):
                (self / name).copy_to(target / name)
        elif not (target.exists() and _exchange(self.url, target.url)):
            target.remove()
            os.rename(self.url, target.url)

    def set_aside(self, why: str) -> Location:
        """Gives this file or folder a name that is free, and returns it."""
        names = (f"{self.name}.{why}-{count}" for count in itertools.count(1))
        aside = next(one for one in map(self.beside, names) if not one.exists())
        self.move_to(aside)
        return aside

    def sync(self) -> None:
        """Waits until all of it is on the disk: a machine that is taken away loses its cache."""
        if not self.is_local:
            return
        for name in self.names() if self.is_folder() else ():
            (self / name).sync()
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _listing(self) -> dict[str, bool]:
        """What is in this folder, and whether each is a folder. A bucket says so in one answer."""
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            kinds = {one["name"]: one["type"] for one in self.driver.ls(self.url, detail=True)}
            return {name: kinds[one] == "directory" for name, one in self._children(kinds).items()}
        return {}

    def _children(self, listed: Iterable[str]) -> dict[str, str]:
        """These paths by their names, less this folder's marker.

        That is an empty object such as `run/`, as TensorFlow and the web consoles write.
        """
        own = self.driver._strip_protocol(self.url).rstrip("/")  # noqa: SLF001
        return {_last_part(path): path for path in listed if path.rstrip("/") != own}

    def _info(self) -> dict[str, Any] | None:
        # Not the driver's `exists`, which says no to a store that is only out of reach.
        try:
            with _as_os_errors():
                return self.driver.info(self.url)
        except (FileNotFoundError, NotADirectoryError):
            return None


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """If it fills up, the error says so, or `model_dir` would get the blame."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield folder
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            cause = f"the temporary folder {tempfile.gettempdir()!r} is full. Set TMPDIR to another"
            raise OSError(error.errno, cause) from error


def _last_part(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))


def _exchange(one: str, other: str) -> bool:
    """Linux's atomic swap, which Python does not offer. Other systems and NFS do not have it."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = os.fsencode(one), os.fsencode(other)
    return (
        swap is not None and swap(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0
    )


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each cloud client has errors of its own."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error


def _unreachable(url: str, scheme: str) -> UsageError:
    cure = (
        f"Install {extra(_EXTRAS[scheme])}"
        if scheme in _EXTRAS
        else "Expected a local folder, gs://, s3://, or a scheme whose fsspec driver is installed."
    )
    return UsageError(f"Nothing that is installed can reach {shown(url)}. {cure}")
