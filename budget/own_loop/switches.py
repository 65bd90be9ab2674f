"""What a loop may switch in a torch module, and no `state_dict` holds."""

from __future__ import annotations

from budget.own_loop.tree import Flat


class Switches:
    """Each layer's train mode, and whether each weight trains. Only changes are stored."""

    def __init__(self, flat: Flat) -> None:
        modules = flat.of_torch("module").values()
        self._all = [(x, "training") for one in modules for x in one.modules()]
        self._all += [(x, "requires_grad") for one in modules for x in one.parameters()]
        self._given = [getattr(*one) for one in self._all]

    def get_state(self) -> list[list[int]]:
        now = enumerate(getattr(*one) for one in self._all)
        return [[index, value] for index, value in now if value != self._given[index]]

    def set_state(self, state: list[list[int]]) -> None:
        for index, value in state:
            if index < len(self._all):
                setattr(*self._all[index], bool(value))
