"""What several checkpoints have in common, such as frozen weights. Each part is written once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable

from budget.store.files import Location

PARTS = "parts"
# Less than this is not worth a part.
LEAST_PART_BYTES = 1 << 20
# It comes first into a part, and tells even a half-written one from a user's folder.
_MARKER = ".part"


def frozen_name(weights: Iterable[tuple[object, memoryview]]) -> str:
    """The name of the part that holds these weights, from the description and bytes of each."""
    digest = hashlib.sha1(usedforsecurity=False)
    for description, content in weights:
        digest.update(repr(description).encode())
        digest.update(content)
    return f"frozen-{digest.hexdigest()}"


class Parts:
    """Folders that are named after their content.

    Attributes:
        sound: The parts that this job has last written or seen verified. It relies on no others.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self.sound: set[str] = set()
        self._resumed: set[str] = set()

    def note_verified(self, names: Iterable[str]) -> None:
        """Those of format 2 have no marker, and are known by the checkpoint that lists them."""
        self.sound = set(names)
        self._resumed = set(names)

    @staticmethod
    def clear(folder: Location) -> None:
        folder.remove()  # A kill may have left it half written.
        folder.make_folder()
        (folder / _MARKER).write(b"\n")

    def prune(self, needed: Callable[[], Collection[str]], surely_needed: Collection[str]) -> None:
        """To find what is `needed` takes reads, so it is only asked if there is a part in doubt."""
        others = set(self.root.names()) - set(surely_needed)
        if in_doubt := {
            one for one in others if one in self._resumed or (self.root / one / _MARKER).exists()
        }:
            for name in in_doubt - set(needed()):
                (self.root / name).remove()
