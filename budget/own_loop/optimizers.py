"""What PyTorch's optimizers show of a loop: where its updates are, and what `state` lacks."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from budget.own_loop.tree import Flat, Path, name_of

# With fewer weights, a save holds even the used gradients: to tell them would slow a step by 1%.
_FEW_WEIGHTS = 250_000


class Optimizers:
    """Those in the state. With none, every step is an update.

    Attributes:
        stepped: The ids of any in the process that have stepped. The loop clears it at each step.
        strangers: Those of them that are not in the state, until `count_strangers`.
        updates: The steps at which it was last not empty. The loop adds to it.
    """

    def __init__(self, flat: Flat) -> None:
        self.stepped: dict[int, None] = {}
        self.strangers: dict[int, Any] = {}
        self.updates = collections.deque([0], maxlen=3)
        self._own = flat.of_torch("optimizer")
        # In how many steps others have stepped, and a gradient of each of these at its last step.
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._used: dict[int, tuple[Any, weakref.ref[Any], int]] = {}
        self._slight: set[int] = set()
        self._with_state = 0
        self._is_sharded = any(leaf.is_shared for leaf in flat.leaves.values())

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if not (torch := sys.modules.get("torch")):
            yield
            return
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def note(optimizer: Any, arguments: object, keywords: object) -> None:
            stepped[key := id(optimizer)] = None
            if key not in own:
                strangers[key] = optimizer
            elif key not in slight and not torch.compiler.is_compiling():
                self._look_at(optimizer)

        own, slight = set(map(id, self._own.values())), self._slight
        stepped, strangers = self.stepped, self.strangers
        with register_optimizer_step_post_hook(note):
            yield

    def count_strangers(self) -> None:
        for optimizer in self.strangers.values():
            self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        self.strangers.clear()

    def _look_at(self, optimizer: Any) -> None:
        weights = _parameters(optimizer)
        weight = next((one for one in weights if one.grad is not None), None)
        if weight is None:
            return
        if id(optimizer) not in self._used and _are_slight(weights):
            self._slight.add(id(optimizer))
        self._used[id(optimizer)] = weight, weakref.ref(weight.grad), weight.grad._version

    def take_news(self) -> bool:
        """Whether any has begun to keep a state for more weights, since the last call."""
        count = sum(len(getattr(one, "state", ())) for one in self._own.values())
        is_new, self._with_state = count > self._with_state, count
        return is_new

    @property
    def steps_per_update(self) -> int:
        """The longer of the last two, since an epoch's last update may be a short one."""
        return max(
            (after - before for before, after in itertools.pairwise(self.updates)), default=1
        )

    def pending_steps(self, step: int) -> int:
        # FSDP keeps the gradients that it has not yet reduced out of sight.
        accumulates = self._own and (self.updates[-1] or self._is_sharded or self.gradients())
        return step - self.updates[-1] if accumulates else 0

    def gradients(self) -> dict[tuple[Path, int], Any]:
        """Those that an update may yet use, for a save that cannot wait for it."""
        return {
            (at, index): one.grad
            for at, optimizer in self._own.items()
            for index, one in enumerate(() if self._has_used(optimizer) else _parameters(optimizer))
            if one.grad is not None
        }

    def _has_used(self, optimizer: Any) -> bool:
        if id(optimizer) not in self._used:
            return False
        weight, gradient, version = self._used[id(optimizer)]
        is_the_same = weight.grad is not None and weight.grad is gradient()
        return is_the_same and weight.grad._version == version

    def set_gradients(self, gradients: Mapping[tuple[Path, int], Any]) -> None:
        for at, optimizer in self._own.items():
            for index, one in enumerate(_parameters(optimizer)):
                stored = gradients.get((at, index))
                one.grad = None if stored is None else stored.to(one.device)

    def what_is_missing(self, flat: Flat) -> Iterator[str]:
        """Things that train, and that a resume would start afresh."""
        saved = {id(x) for module in flat.of_torch("module").values() for x in module.parameters()}
        saved |= {id(leaf.array) for leaf in flat.leaves.values()}
        optimized = {id(x) for one in self._own.values() for x in _parameters(one)}
        schedulers = flat.of_torch("scheduler").values()
        for at, optimizer in self._own.items():
            if not all(id(one) in saved for one in _parameters(optimizer)):
                yield f"The model that {name_of(at)} trains"
            groups = optimizer.param_groups
            of_each = (getattr(one, "optimizer", optimizer).param_groups for one in schedulers)
            if "initial_lr" in groups[0] and not any(one is groups for one in of_each):
                yield f"The scheduler of {name_of(at)}"
        # One that is made anew for each step, as for an inner loop, has nothing to lose.
        for optimizer in [one for one, count in self._counts.items() if count > 1]:
            first = id(_parameters(optimizer)[0])
            if first not in optimized and (optimizer.state or first not in saved):
                yield f"The optimizer {type(optimizer).__name__}"


def _are_slight(weights: list[Any]) -> bool:
    is_dense = not any(one.grad is not None and one.grad.is_sparse for one in weights)
    return is_dense and sum(one.numel() for one in weights) < _FEW_WEIGHTS


def _parameters(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]
