"""How DDP packs gradients, which decides in what order three or more workers' are added.

DDP packs them anew after a process's first backward pass, in the order in which they came. So the
first step after a resume would round otherwise than in an unbroken run. No public call shows this.
"""

from __future__ import annotations

import gc
import sys
from typing import Any

from budget.own_loop.tree import Flat

_Packing = list[list[int]]
_UNKNOWN: _Packing = [[]]


class Buckets:
    """Those of each wrapper around the state's weights. All workers make each call together."""

    def __init__(self, flat: Flat, workers: int) -> None:
        self._wrappers = _wrappers_of(flat) if workers > 2 else []
        self._packings: list[_Packing] = [[] for _ in self._wrappers]

    def get_state(self) -> list[_Packing]:
        pairs = zip(self._packings, self._wrappers, strict=True)
        self._packings = [known or _packing_of(wrapper) for known, wrapper in pairs]
        return self._packings

    def set_state(self, state: list[_Packing]) -> bool:
        """Returns whether all are packed as they were."""
        for wrapper, packing in zip(self._wrappers, state, strict=False):
            if any(packing) and not _packing_of(wrapper):
                _pass_zeros(wrapper, [index for bucket in packing for index in bucket])
        now, before = (list(map(sorted, one)) for one in (self.get_state(), state))
        return not any(state) or (now == before and _UNKNOWN not in state)


def _wrappers_of(flat: Flat) -> list[Any]:
    """`state` may hold the model without its wrapper, and no model knows its own."""
    if not (modules := flat.of_torch("module").values()):
        return []
    kind = sys.modules["torch"].nn.parallel.DistributedDataParallel
    places = {id(x): at for at, x in enumerate(x for one in modules for x in one.parameters())}
    # After `gc.freeze()`, the collector does not list even a wrapper that is in the state.
    objects = [*gc.get_objects(), *(x for one in modules for x in one.modules())]
    found = {
        min((places[id(x)] for x in one.parameters() if id(x) in places), default=-1): one
        for one in objects
        if issubclass(type(one), kind) and hasattr(one, "reducer")
    }
    return [found[at] for at in sorted(found) if at >= 0]


def _is_ordinary(wrapper: Any) -> bool:
    """Whether a pass of zeros would pack it as before, and do nothing else."""
    stateless = type(None), sys.modules["torch"].distributed.ProcessGroup
    return not (
        wrapper.static_graph
        # A CPU divides a view with other rounding than a copy, and a resume may change which it is.
        or (wrapper.gradient_as_bucket_view and wrapper.device_type == "cpu")
        or any(getattr(one, "sparse", False) is True for one in wrapper.modules())
        or any(not isinstance(state, stateless) for _, state in wrapper._comm_hooks)
        or any(
            one._post_accumulate_grad_hooks or hasattr(one, "_in_backward_optimizers")
            for one in wrapper.parameters()
        )
    )


def _packing_of(wrapper: Any) -> _Packing:
    """Empty until it has packed anew. If that is due, it is done here and not in the next step."""
    if not _is_ordinary(wrapper):
        return _UNKNOWN
    wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()
    if not wrapper._has_rebuilt_buckets:
        return []
    indices = {id(one): index for index, one in enumerate(wrapper.parameters())}
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [[indices[id(one)] for one in bucket.parameters()] for bucket in buckets]


def _pass_zeros(wrapper: Any, order: list[int]) -> None:
    """A backward pass that reaches the weights in this order, and leaves their gradients alone."""
    weights = list(wrapper.parameters())
    if sorted(order) != [index for index, one in enumerate(weights) if one.requires_grad]:
        return
    gradients = [one.grad for one in weights]
    wrapper.zero_grad()
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    for index in order:
        weights[index].backward(weights[index].new_zeros(weights[index].shape))
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
