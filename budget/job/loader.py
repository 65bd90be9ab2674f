"""Has the runner read what an earlier job wrote: a checkpoint, or the export."""

from __future__ import annotations

import contextlib
import os
import tempfile

from budget.errors import DamagedCheckpointError
from budget.job.device import Device
from budget.log import logger
from budget.store import checksums
from budget.store.checkpoints import PARTS, Checkpoint
from budget.store.files import temporary_folder
from budget.store.folder import RunFolder


class Loader:
    """What the runner cannot reach in its store is downloaded for it, once."""

    def __init__(self, folder: RunFolder, device: Device) -> None:
        self._folder = folder
        self._device = device
        self._download: tempfile.TemporaryDirectory[str] | None = None

    def verify(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.folder
        logger.info("Checking the checkpoint %r.", folder.url)
        names = [folder.name, *(f"{PARTS}/{part}" for part in checkpoint.parts)]
        self._download = None
        if folder.is_local:
            for name in names:
                checksums.check(folder.beside(name).url)
        elif not self._device.runner.reaches(folder.url):
            self._download = tempfile.TemporaryDirectory()
            for name in names:
                if (source := folder.beside(name)).exists():
                    source.download(copy := os.path.join(self._download.name, name))
                    checksums.check(copy)
        self._device.verify(self._readable(checkpoint))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restores the checkpoint that was verified last."""
        with self._download or contextlib.nullcontext():
            self._device.restore(self._readable(checkpoint))

    def load_export(self) -> bool:
        """Returns False, on all workers, if the export is cut or gone."""
        root, is_damaged = self._folder.root, False
        with contextlib.nullcontext(root.url) if root.is_local else temporary_folder() as folder:
            with self._device.busy("restore"), self._folder.explained("read"):
                for name in () if root.is_local else self._folder.exported_names():
                    (root / name).download(os.path.join(folder, name))
            try:
                self._device.load_export(folder)
            except DamagedCheckpointError as error:
                logger.warning("The run's export is cut or gone (%s). It is made again.", error)
                is_damaged = True
        with self._device.busy("restore"), self._folder.explained("read"):
            if is_damaged and self._device.runner.is_chief:
                self._folder.exports.set_aside_damaged()
            elif not is_damaged:
                self._folder.exports.require_room()  # Or other weights were scored.
        return not self._device.agree(changed=is_damaged).changed

    def _readable(self, checkpoint: Checkpoint) -> str:
        folder = checkpoint.folder
        return os.path.join(self._download.name, folder.name) if self._download else folder.url
