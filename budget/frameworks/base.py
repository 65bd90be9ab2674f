"""What each framework gives. The class itself serves NumPy."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from budget.frameworks.cluster import Cluster
from budget.store.shelf import Shelf


class Access(NamedTuple):
    """How to read and write the state of an object that is restored in place."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object] | None = None  # Only a random generator has it.
    is_complete: bool = False  # Whether it has all its arrays from the start.


class Framework:
    name = "numpy"

    def is_array(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O"

    def describe(self, array: Any) -> dict[str, Any]:
        """Its `dtype`, its `shape`, and whatever else `from_raw` needs, as JSON values."""
        dtype = array.dtype.str if array.dtype.kind in "SU" else array.dtype.name
        return {"dtype": dtype, "shape": list(array.shape), "scalar": isinstance(array, np.generic)}

    def raw(self, array: Any, *, copies: bool = False) -> np.ndarray:
        """Its bytes, on the host. All workers must ask for one that `is_shared`.

        Args:
            copies: Whether they must stay as they are, whatever becomes of the array.
        """
        dense = np.array(array, order="C") if copies else np.ascontiguousarray(array)
        return dense.reshape(-1).view(np.uint8)

    def from_raw(self, raw: np.ndarray, about: Mapping[str, Any], like: Any) -> Any:
        """The array again, in the place of `like`, which may be None."""
        array = raw.view(getattr(ml_dtypes, about["dtype"], about["dtype"])).reshape(about["shape"])
        return array[()] if about.get("scalar") else array

    def shelved(self, array: Any, shelf: Shelf) -> Callable[[Any], Any]:
        """What gives it back as it is now, in another's place. It holds nothing on a device."""
        read, about = shelf.put(self.raw(array)), self.describe(array)
        return lambda like: self.from_raw(read(), about, like)

    def refilled(self, array: Any, values: Any) -> Any:
        """The same array with those values, if it can take them, and else those."""
        fits = (array.shape, array.dtype) == (values.shape, values.dtype)
        if not (fits and isinstance(array, np.ndarray) and array.flags.writeable):
            return values
        array[...] = values
        return array

    def sample(self, array: Any, count: int) -> np.ndarray:
        """The bytes of about `count` values, from all over it."""
        return self.raw(array.reshape(-1)[:: math.prod(array.shape) // count | 1])

    def is_shared(self, array: Any) -> bool:
        """Whether it is one array for all workers, of which each may hold a part."""
        return False

    def is_finite(self, array: Any) -> bool:
        return array.dtype.kind in "SU" or bool(np.isfinite(array).all())

    def keeper(self, example: Any) -> Callable[[Any], Any]:
        """For values like this, what makes each a number that holds on to little, with no wait."""
        is_one = isinstance(example, float | int | str)
        return float if is_one else lambda value: float(np.mean(value))

    def total(self, kept: Sequence[Any]) -> float:
        return sum(kept)

    def wait(self, arrays: Callable[[], Iterable[Any]]) -> None:
        """Returns once the device has done all that these depend on."""

    def access(self, value: Any) -> Access | None:
        if isinstance(value, random.Random) or value is random:
            return Access(value.getstate, value.setstate, value.seed)
        if isinstance(value, np.random.RandomState) or value is np.random:
            return Access(lambda: value.get_state(legacy=False), value.set_state, value.seed)
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator

            def put(state: Any) -> None:
                bits.state = state

            return Access(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
        for names in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
            if not isinstance(value, type) and all(hasattr(value, name) for name in names):
                return Access(*(getattr(value, name) for name in names))
        return None

    def role(self, value: Any) -> str | None:
        """`module`, `optimizer` or `scheduler`, for those of PyTorch."""
        return None

    def children(self, value: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
        """Of a tree's node that is no plain container, with the way to make one like it."""
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return dict(zip(value._fields, value, strict=True)), lambda parts: type(value)(*parts)
        return None

    def generators(self) -> dict[str, Any]:
        """The process's own."""
        return {"python": random, "numpy": np.random}

    def kept(
        self, entries: dict[str, Any], objects: Sequence[Any]
    ) -> contextlib.AbstractContextManager[object]:
        """Puts back what an evaluation may change of a model, such as its train mode."""
        return contextlib.nullcontext()

    def cluster(self) -> Cluster | None:
        """None for one process."""
        return None

    def platform(self) -> str:
        return f"NumPy {np.__version__}"
