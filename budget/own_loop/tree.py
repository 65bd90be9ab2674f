"""Any state as JSON values and named arrays, and back again with no code from the file."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np

from budget.errors import UsageError, first_line, shown
from budget.frameworks import loaded
from budget.frameworks.base import Access, Framework
from budget.own_loop.tensor_file import Tensor

Path = tuple[Any, ...]

_PLAIN = (type(None), bool, int, float, str)
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_SAMPLED_VALUES = 1 << 14


def name_of(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def is_under(path: Path, parents: list[Path]) -> bool:
    return any(path[: len(parent)] == parent for parent in parents)


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: Path
    array: Any
    framework: Framework
    about: dict[str, Any]

    @property
    def tensor(self) -> Tensor:
        raw = functools.partial(self.framework.raw, self.array)
        return Tensor(self.about["dtype"], self.about["shape"], int(self.array.nbytes), raw)

    def copy(self) -> Tensor:
        """On the host. It holds nothing of the array."""
        raw = self.framework.raw(self.array, copies=True)
        return self.tensor._replace(raw=lambda: raw)

    @property
    def is_shared(self) -> bool:
        return self.framework.is_shared(self.array)


class Flat:
    """A state, taken apart. Nothing is copied.

    Attributes:
        nodes: All but the arrays' contents, as JSON values.
        leaves: The arrays, by name.
        objects: What is restored in place, by its path.
        values: The plain values, by their paths.
        ids: Of the containers and arrays that are no part of such an object, by their names.
    """

    def __init__(self, state: Any) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.objects: dict[Path, Any] = {}
        self.values: dict[Path, Any] = {}
        self.ids: dict[str, int] = {}
        self._frameworks, self._depth = loaded.frameworks(), 0
        self.nodes = self._node(state, ())

    @property
    def size(self) -> int:
        """Of the arrays, in bytes."""
        return sum(leaf.array.nbytes for leaf in self.leaves.values())

    def of_torch(self, role: str) -> dict[Path, Any]:
        """The objects that are each a `module`, an `optimizer` or a `scheduler`."""
        roles = ((at, x, one.role(x)) for at, x in self.objects.items() for one in self._frameworks)
        return {at: one for at, one, found in roles if found == role}

    @property
    def shards(self) -> dict[str, Any]:
        """The arrays of which each worker saves its own part."""
        return {name: x.array for name, x in self.leaves.items() if "placements" in x.about}

    def _node(self, value: Any, path: Path, *, in_a_tree: bool = False) -> Any:
        def parts(items: Any, in_a_tree: bool = in_a_tree) -> list[Any]:
            return [self._node(one, (*path, key), in_a_tree=in_a_tree) for key, one in items]

        if type(value) in _PLAIN:
            self.values[path] = value
            return value
        name = name_of(path)
        if not self._depth:
            self.ids[name] = id(value)
        if framework := next((one for one in self._frameworks if one.is_array(value)), None):
            try:
                about = {"kind": "array", "of": framework.name, **framework.describe(value)}
            except ValueError as error:
                raise UsageError(f"{name} cannot be saved: {error}.") from None
            self.leaves[name] = Leaf(path, value, framework, about)
            return about | {"name": name}
        kind = type(value).__name__
        if isinstance(value, bytes):
            return {"kind": "bytes", "hex": value.hex()}
        if type(value) not in (dict, list, tuple) and (access := loaded.access(value)):
            self.objects[path] = value
            return {"kind": "object", "type": kind, "state": self._inside(access, path)}
        if isinstance(value, dict) and not self._depth and {"state", "param_groups"} <= {*value}:
            raise UsageError(f"{name}: expected the optimizer itself, got its state_dict().")
        if isinstance(value, dict) and not (keys := Flat(list(value))).leaves:
            return {"kind": "dict", "type": kind, "keys": keys.nodes, "parts": parts(value.items())}
        if isinstance(value, list | tuple | set | frozenset | collections.deque) and not hasattr(
            value, "_fields"
        ):
            kind = next(name for name, one in _SEQUENCES.items() if isinstance(value, one))
            return {"kind": "sequence", "type": kind, "parts": parts(enumerate(value))}
        if found := _children(value):
            named = found[0]
            return {
                "kind": "tree",
                "type": kind,
                "keys": [*named],
                "parts": parts(named.items(), True),
            }
        if in_a_tree and callable(value):  # Such as an activation, in an Equinox model.
            return {"kind": "code"}
        raise UsageError(
            f"{name_of(path)} cannot be saved: expected an object with state_dict and "
            "load_state_dict, a Flax NNX object, a random generator, or a tree of arrays, numbers "
            f"and text, got {shown(value)}."
        )

    def _inside(self, access: Access, path: Path) -> Any:
        try:
            state = access.get()
        except RuntimeError as error:
            raise UsageError(f"{name_of(path)} cannot be saved: {first_line(error)}") from None
        self._depth += 1
        node = self._node(state, path)
        self._depth -= 1
        return node


@dataclasses.dataclass
class Builder:
    """Makes a state from its nodes, after the pattern of the present one, which it must fit.

    Attributes:
        array: Gives an array, from its node and the array in its place, if there is one.
        instead: Values to take in place of the stored ones, by their paths.
        in_place: The names of what training has changed in place. The user may hold those too.
        reshaped: The names of the arrays whose type or shape training has changed.
    """

    array: Callable[[Mapping[str, Any], Any], Any]
    instead: Mapping[Path, Any] = dataclasses.field(default_factory=dict)
    in_place: Container[str] = ()
    reshaped: Container[str] = ()

    def build(self, node: Any, like: Any = None, path: Path = (), *, strict: bool = True) -> Any:
        """Unless it is `strict`, shapes and keys are left for a `load_state_dict` to judge."""
        kind = node["kind"] if isinstance(node, dict) else "value"
        if path in self.instead:
            return self.instead[path]
        if kind == "object":
            return self._object(node, like, path)
        if strict and kind not in ("dict", "sequence", "tree", "code"):
            is_one = loaded.of_array(like) and (kind == "array" or not like.shape)
            if not (is_one or _is_open(like)):
                raise misfit(path, "an array" if kind == "array" else shown(node), like)
        if kind in ("value", "code"):
            return like if kind == "code" else node
        if kind == "bytes":
            return bytes.fromhex(node["hex"])
        made = (self._array if kind == "array" else self._container)(node, like, path, strict)
        return _refilled(like, made) if name_of(path) in self.in_place else made

    def _object(self, node: Mapping[str, Any], like: Any, path: Path) -> Any:
        access = loaded.access(like)
        is_an_optimizer = any(one.role(like) == "optimizer" for one in loaded.frameworks())
        # A model may be renamed or wrapped. Another optimizer would take on a state not its own.
        if not access or (is_an_optimizer and type(like).__name__ != node["type"]):
            raise misfit(path, f"of type {node['type']}", like)
        state = self.build(node["state"], access.get(), path, strict=access.is_complete)
        try:
            access.set(state)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise _refusal(path, " ".join(str(error).split())[:400].rstrip(".")) from None
        return like

    def _array(self, node: Mapping[str, Any], like: Any, path: Path, strict: bool) -> Any:
        if not (framework := loaded.of_array(like)):
            return self.array(node, None)
        now = framework.describe(like)
        has_changed = node["dtype"] != now["dtype"] or (strict and node["shape"] != now["shape"])
        if has_changed and node["name"] not in self.reshaped:
            was, is_now = (f"{one['dtype']}{one['shape']}" for one in (node, now))
            raise _refusal(path, f"it was {was}, and is now {is_now}")
        return self.array(node, like if framework.name == node["of"] else None)

    def _container(self, node: Mapping[str, Any], like: Any, path: Path, strict: bool) -> Any:
        kind, parts = node["kind"], node["parts"]
        keys = self.build(node["keys"]) if kind == "dict" else node.get("keys", range(len(parts)))
        make: Callable[[list[Any]], Any]
        if kind == "tree":
            if not (found := _children(like) if like is not None else None):
                raise misfit(path, f"of type {node['type']}", like)
            present, make = found
        elif kind == "dict":
            present = like if isinstance(like, dict) else {}
            make = functools.partial(_mapping, node["type"], like, keys)
        else:
            present = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
            make = _SEQUENCES[node["type"]]
            if isinstance(like, collections.deque):
                make = functools.partial(collections.deque, maxlen=like.maxlen)
        if kind == "tree" or (strict and not _is_open(like)):
            require_keys(path, keys, present)
        pairs = zip(keys, parts, strict=True)
        return make(
            [self.build(x, present.get(key), (*path, key), strict=strict) for key, x in pairs]
        )


def require_keys(path: Path, stored: Any, present: Any) -> None:
    if gone := [key for key in stored if key not in present]:
        raise _refusal(path, f"it had {shown(gone[0])}, which is gone")
    if new := [key for key in present if key not in stored]:
        raise _refusal(path, f"it has {shown(new[0])}, which is new")


def misfit(path: Path, was: str, like: Any) -> UsageError:
    return _refusal(path, f"it was {was}, and is now of type {type(like).__name__}")


def _refusal(path: Path, why: str) -> UsageError:
    return UsageError(
        f"{name_of(path)} does not fit the checkpoint: {why}. Nothing in model_dir was changed. "
        "Give the state as it was, or choose a new model_dir."
    )


def _is_open(like: Any) -> bool:
    """Whether it holds no model, and so may grow or change its kind, as a history does."""
    flat = Flat(like)
    return not (flat.leaves or flat.objects)


def _children(value: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
    return next(filter(None, (one.children(value) for one in loaded.frameworks())), None)


def _refilled(like: Any, made: Any) -> Any:
    """`like` with the contents of `made`, if it can take them."""
    if like is made or not isinstance(like, type(made)):
        return made
    if framework := loaded.of_array(like):
        return framework.refilled(like, made)
    if isinstance(like, dict | list | set | collections.deque):
        like.clear()
        (like.update if isinstance(like, dict | set) else like.extend)(made)
        return like
    return made


def _mapping(kind: str, like: Any, keys: list[Any], parts: list[Any]) -> Any:
    made = copy.copy(like) if type(like).__name__ == kind else _MAPPINGS.get(kind, dict)()
    made.clear()
    for key, part in zip(keys, parts, strict=True):
        made[key] = part
    return made


def give_parts(leaves: Iterable[Leaf]) -> None:
    """What the other workers do while the chief reads these."""
    for leaf in leaves:
        if leaf.is_shared:
            leaf.tensor.raw()


def packed(state: Any) -> dict[str, Any]:
    """As JSON values and NumPy arrays, for a state that holds no object."""
    flat = Flat(state)
    return {"nodes": flat.nodes, "arrays": {n: one.tensor.raw() for n, one in flat.leaves.items()}}


def unpacked(nodes: Any, raw: Callable[[str], np.ndarray]) -> Any:
    def array(node: Mapping[str, Any], like: None) -> Any:
        return loaded.named(node["of"]).from_raw(raw(node["name"]), node, None)

    return Builder(array).build(nodes, strict=False)


def copied(state: Any) -> Any:
    """It refuses what could not be stored."""
    flat = Flat(state)
    if flat.objects:
        raise UsageError("An object is restored in place, and so cannot be copied.")
    return unpacked(flat.nodes, lambda name: flat.leaves[name].copy().raw())


def checksum(batch: Any, total: int = 0, depth: int = 6) -> int:
    """Of a sample of the arrays, and of the plain values, in whatever holds them."""
    if framework := loaded.of_array(batch):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # Such as a nested tensor.
            return zlib.crc32(framework.sample(batch, _SAMPLED_VALUES).data, total)
        return total
    if isinstance(batch, (*_PLAIN, bytes)):
        return zlib.crc32(repr(batch).encode(), total)
    if isinstance(batch, Mapping):
        batch = [batch[key] for key in sorted(batch, key=str)]
    parts = batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()
    for part in parts if depth else ():
        total = checksum(part, total, depth - 1)
    return total
