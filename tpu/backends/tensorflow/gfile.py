"""`tf.io.gfile` as an fsspec driver, so that `gs://` and `ram://` need nothing more installed."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import fsspec
import tensorflow as tf

from budget.store.files import Drivers

_ERRNO = {
    tf.errors.NotFoundError: errno.ENOENT,
    tf.errors.PermissionDeniedError: errno.EACCES,
    tf.errors.ResourceExhaustedError: errno.ENOSPC,
}


def drivers() -> Drivers:
    return dict.fromkeys(tf.io.gfile.get_registered_schemes(), GFileSystem)


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Reports TensorFlow's file errors as the `OSError` that `budget` expects."""
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(_ERRNO.get(type(error), errno.EIO), error.message.strip()) from error


@contextlib.contextmanager
def literal(folder: str) -> Iterator[str]:
    """`folder` by a name that TensorFlow's checkpoint readers cannot take for a pattern."""
    with (
        local(folder)
        if re.search(r"[\[\]*?\\]", folder)
        else contextlib.nullcontext(folder) as name
    ):
        yield name


@contextlib.contextmanager
def local(folder: str) -> Iterator[str]:
    """A temporary link to `folder` or, if that is remote, a copy of its files."""
    with tempfile.TemporaryDirectory() as scratch:
        name = os.path.join(scratch, "folder")
        if "://" in folder:
            os.mkdir(name)
            for path in (files := GFileSystem()).ls(folder, detail=False):
                files.get_file(path, os.path.join(name, posixpath.basename(path)))
        else:
            os.symlink(os.path.abspath(folder), name)
        yield name


class GFileSystem(fsspec.AbstractFileSystem):
    """As much of a driver as a `Location` needs. Its paths keep their scheme."""

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.rstrip("/")

    @as_os_errors()
    def info(self, path: str, **_: Any) -> dict[str, Any]:
        stat = tf.io.gfile.stat(path)
        kind = "directory" if stat.is_directory else "file"
        return {"name": path, "size": stat.length, "type": kind}

    @as_os_errors()
    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        # Object stores mark folders with a slash, and some list what lies deeper as well.
        names = {name.strip("/").split("/")[0] for name in tf.io.gfile.listdir(path)} - {""}
        paths = [posixpath.join(path, name) for name in sorted(names)]
        return [self.info(one) for one in paths] if detail else paths

    @as_os_errors()
    def get_file(self, rpath: str, lpath: str, **_: Any) -> None:
        tf.io.gfile.copy(rpath, lpath, overwrite=True)

    @as_os_errors()
    def put_file(self, lpath: str, rpath: str, **_: Any) -> None:
        # Not `rpath` + a suffix: to some stores, a file exists if its name begins another's.
        folder, name = posixpath.split(rpath)
        draft = posixpath.join(folder, f".draft-{name}")
        tf.io.gfile.makedirs(folder)
        tf.io.gfile.copy(lpath, draft, overwrite=True)
        tf.io.gfile.rename(draft, rpath, overwrite=True)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        self.put_file(path1, path2)

    @as_os_errors()
    def rm_file(self, path: str) -> None:
        tf.io.gfile.remove(path)

    @as_os_errors()
    def rmdir(self, path: str) -> None:
        tf.io.gfile.rmtree(path)
