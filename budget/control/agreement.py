"""How workers come to go by the same value, where each has a view of its own."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from budget.errors import UsageError
from budget.stops import Stop

# Each agreement has this many numbers, so that workers at different ones can still tell so.
_WIDTH = 16
# A byte travels as a whole number, which is too slow for more than this.
MOST_GATHERED_BYTES = 1 << 20

_View = TypeVar("_View")


@dataclasses.dataclass(frozen=True)
class Rule:
    """Which view wins. A runner only finds the least of each number, so that is the winner's.

    A worker with no view has None, which loses to any other.
    """

    pack: Callable[[Any], float]
    unpack: Callable[[float], Any]

    def field(self, default: Any = dataclasses.MISSING) -> Any:
        """Declares a field that `Workers.agree` settles by this rule."""
        return dataclasses.field(default=default, metadata={"rule": self})


def first_of(choices: Sequence[Any]) -> Rule:
    return Rule(choices.index, lambda number: choices[int(number)])


LEAST = Rule(float, float)
MOST = Rule(lambda value: -float(value), lambda number: -number)
ANY = first_of([True, False])
FIRST_STOP = first_of(list(Stop))


class Workers:
    """All the processes that train one model, as one of them sees them.

    Whatever depends on a worker's own clock, signals or hooks passes through here before it steers
    a host call. Otherwise one worker would make a call that the others do not, and hang. Each
    agreement names its `topic`, and fails on all workers if one of them has come to another.

    Args:
        least: The runner's `agree`, or None if it has none.

    Attributes:
        has_peers: Whether other workers train alongside, from the first agreement on.
    """

    def __init__(
        self, least: Callable[[Sequence[float]], Sequence[float]] | None, index: Callable[[], int]
    ) -> None:
        self.has_peers = False
        self._least = least
        self._index = index

    def agree(self, topic: str, view: _View) -> _View:
        """Settles each field of a dataclass that has a rule, in one call of the runner."""
        if self._least is None:
            return view
        fields = dataclasses.fields(view)  # type: ignore[arg-type]
        rules = {field.name: field.metadata["rule"] for field in fields if field.metadata}
        found = self._settle(topic, *((rule, getattr(view, name)) for name, rule in rules.items()))
        return dataclasses.replace(view, **dict(zip(rules, found, strict=True)))  # type: ignore[type-var]

    def any(self, topic: str, flag: object) -> bool:
        return self._settle(topic, (ANY, bool(flag)))[0]

    def all(self, topic: str, flag: object) -> bool:
        return not self.any(topic, not flag)

    def least(self, topic: str, number: float) -> float:
        found = self._settle(topic, (LEAST, number))[0]
        return math.inf if found is None else found

    def most(self, topic: str, number: float | None) -> float | None:
        return self._settle(topic, (MOST, number))[0]

    def first_stop(self, topic: str, stop: Stop | None) -> Stop | None:
        return self._settle(topic, (FIRST_STOP, stop))[0]

    def gather(self, topic: str, content: bytes) -> dict[int, bytes | None]:
        """The `content` of each worker that has any, by its index.

        None stands for one that is too large, or for those of two workers with the same index.
        """
        assert self._least
        own = self._index() if content else None
        gathered: dict[int, bytes | None] = {}
        last = self.most(topic, own)
        for index in range(0 if last is None else int(last) + 1):
            size, crc = (len(content), _tag(content)) if index == own else (None, None)
            size, low, high = self._settle(topic, (MOST, size), (LEAST, crc), (MOST, crc))
            if size and low == high and size <= MOST_GATHERED_BYTES:
                numbers = self._least(list(content) if index == own else [math.inf] * int(size))
                gathered[index] = bytes(map(int, numbers))
            elif size:
                gathered[index] = None
        return gathered

    def _settle(self, topic: str, *views: tuple[Rule, Any]) -> list[Any]:
        if self._least is None:
            return [view for _, view in views]
        tag = _tag(topic.encode())
        own: list[float] = [tag, -tag, -self._index()]
        own += [math.inf if view is None else rule.pack(view) for rule, view in views]
        low, high, last_index, *numbers = self._least(own + [0.0] * (_WIDTH - len(own)))
        self.has_peers = last_index != 0
        if low != -high:
            raise UsageError(
                f"The workers are out of step: this one is about to agree on {topic}, and another "
                "is elsewhere. Give all of them the same options, stages and length of data."
            )
        pairs = zip(views, numbers, strict=False)
        return [None if one == math.inf else rule.unpack(one) for (rule, _), one in pairs]


def _tag(content: bytes) -> int:
    """It has 24 bits, and so passes through a runner that agrees in float32."""
    return zlib.crc32(content) >> 8
