"""The settings that optimizers keep in their state, such as the rate. They follow the code."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from budget.own_loop.tree import Flat, Path, name_of


class Rates:
    """A setting that training has changed, as a scheduler does a rate, is state like any other."""

    def __init__(self, flat: Flat) -> None:
        self._given = _settings(flat)

    def settings(self) -> dict[str, Any]:
        return {name_of(at): x for at, x in self._given.items()}

    def get_state(self, flat: Flat) -> dict[str, Any]:
        """Those that are still as the code gave them."""
        now = _settings(flat)
        return {name_of(at): x for at, x in self._given.items() if now.get(at) == x}

    def changed(self, stored: Mapping[str, Any], flat: Flat) -> dict[Path, Any]:
        """What a restore must leave as it is in `flat`, by path."""
        self._given = {at: x for at, x in self._given.items() if name_of(at) in stored}
        present = {leaf.path: leaf.array for leaf in flat.leaves.values()} | flat.values
        return {at: present[at] for at, x in self._given.items() if x != stored[name_of(at)]}

    def follow_the_peak(self, stored: Mapping[str, Any], flat: Flat) -> None:
        """After a restore, a scheduled rate is scaled as its starting value has been."""
        for at, new in self._given.items():
            if at[-1] == "initial_lr" and (old := stored[name_of(at)]) and old != new:
                flat.objects[at[:-3]].param_groups[at[-2]]["lr"] *= new / old
        changed = [at[:-1] for at, new in self._given.items() if new != stored[name_of(at)]]
        for at, scheduler in flat.of_torch("scheduler").items():
            # Such a one works each rate out from the last, which may be 0 at its old end.
            if at in changed and (rates := getattr(scheduler, "_get_closed_form_lr", None)):
                for group, rate in zip(scheduler.optimizer.param_groups, rates(), strict=True):
                    group["lr"] += rate - group["lr"]


def _settings(flat: Flat) -> dict[Path, Any]:
    """Those of torch's optimizers and schedulers, and of `optax.inject_hyperparams`."""
    schedulers = flat.of_torch("scheduler")

    def is_one(at: Path) -> bool:
        if "param_groups" in at:
            return "params" not in at and (at[-1] != "lr" or (*at[:-1], "initial_lr") not in found)
        is_of_one = any(at[: len(one)] == one for one in schedulers)
        return "hyperparams" in at or (is_of_one and not _is_a_count(at))

    scalars = {x.path: x.array for x in flat.leaves.values() if not x.about["shape"]}
    found = flat.values | scalars
    values = {at: x.item() if at in scalars else x for at, x in found.items() if is_one(at)}
    return {at: x for at, x in values.items() if not isinstance(x, float) or math.isfinite(x)}


def _is_a_count(path: Path) -> bool:
    return any(key in ("last_epoch", "_last_lr", "_step_count") for key in path)
