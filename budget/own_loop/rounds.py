"""Replaces a state's arrays a share at a time, so that no device holds two states.

A tree's arrays, and those of an object, can only be replaced all together. So it is built several
times, each time with some more of the new arrays, and the old ones go as they are replaced.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from budget.frameworks import loaded
from budget.own_loop.tree import Builder

_SHARE = 1 / 8
_LEAST_BYTES = 4 << 20
# One this small never waits. It may be a generator's state, and belong with the values beside it.
_SMALL_BYTES = 16 << 10


class Rounds:
    """Nothing else may hold the old arrays, such as a `Flat`.

    Args:
        size: The state's bytes.

    Attributes:
        has_begun: Whether any entry has been replaced.
    """

    def __init__(self, entries: dict[str, Any], size: int) -> None:
        self.has_begun = False
        self._entries, self._most = entries, max(_LEAST_BYTES, _SHARE * size)

    def build(self, builder: Builder, nodes: Mapping[str, Any], *, strict: bool = True) -> None:
        """Builds the entries that have these nodes. The first round finds whatever does not fit."""
        seen, done, taken = set[str](), set[str](), 0
        waiting: dict[str, Any] = {}

        def array(node: Mapping[str, Any], like: Any) -> Any:
            nonlocal taken
            seen.add(name := node["name"])
            if _can_stand_in(like, node):
                if name in done:
                    return like
                if taken and like.nbytes > max(_SMALL_BYTES, self._most - taken):
                    waiting[entry] = nodes[entry]
                    return like
                taken += like.nbytes
            done.add(name)
            return builder.array(node, like)

        one_round = dataclasses.replace(builder, array=array)
        while nodes:
            made = {}
            for entry, node in nodes.items():
                like = self._entries.get(entry)
                made[entry] = one_round.build(node, like, (entry,), strict=strict)
            self._entries.update(made)
            self.has_begun, like = True, None
            nodes, waiting, taken = waiting, {}, 0
            # An object may have cast what it was given.
            one_round.reshaped, strict = seen, False


def _can_stand_in(like: Any, node: Mapping[str, Any]) -> bool:
    if not (framework := loaded.of_array(like)):
        return False
    now = framework.describe(like)
    return all(now.get(key) == node.get(key) for key in ("dtype", "shape", "placements"))
