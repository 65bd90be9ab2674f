"""Passes over the validation data. What they change is held aside, and dropped at their end."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from budget import Loop
from budget.errors import UsageError
from budget.log import logger
from budget.runner import Checksum
from tpu.backends.jax import batches, readers
from tpu.backends.jax.batches import Ahead
from tpu.backends.jax.executor import Context, Executor, Traces
from tpu.backends.jax.state import State, changed
from tpu.data.arrays import Arrays
from tpu.data.checksums import PassSums, of_examples
from tpu.data.inputs import Inputs
from tpu.data.iterables import Iterated
from tpu.data.order import Order

# Data that cannot be read from its end is searched this long for a second shape of batch.
_SEARCH_SECS = 2.0
_RELEASE_SECS = 1.0


class Validation:
    """One validation set, and the pass over it that is in hand.

    Attributes:
        length: The number of batches, if it is known.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        inputs: Inputs,
        context: Context,
        step: Callable[[], tuple[State, Traces]],
    ) -> None:
        self._reader, passes = readers.reader_of(name, data, inputs.rules)
        if passes and passes.is_endless:
            raise UsageError(f"{name}: expected a finite dataset, got an endless one.")
        self.length = passes.length if passes else self._reader.length
        self._name, self._inputs, self._context, self._step = name, inputs, context, step
        self._epochs = itertools.count()
        self._sums = None if isinstance(data, Arrays) else PassSums(name)
        self._executor: Executor | None = None
        self._pass: Ahead | None = None
        self._own: dict[int, Any] = {}
        self._done = 0

    def run(self, first: int, count: int) -> Loop:
        state, traces = self._step()
        is_new = self._executor is None
        executor = self._executor = self._executor or self._compiled(state, traces)
        if first == 0 or self._pass is None:
            self.close(_RELEASE_SECS)
            self._own, self._done, executor.tally = state.fresh_metrics(), 0, None
            self._pass = Ahead(lambda: readers.as_blocks(self._added_up()))
        before = state.take()
        leaves = [self._own.get(index, leaf) for index, leaf in enumerate(before)]
        ran = executor.run(leaves, self._pass, count)
        if ran.error:
            raise ran.error
        self._own, self._done = changed(before, leaves), self._done + ran.steps
        # Whether the thread has seen the end yet must not matter: other processes' may not have.
        is_over = self._done == self.length or (ran.steps < count and self._pass.is_over)
        if is_over:
            self.leave()
            if self._sums:
                self._sums.end()
        return Loop(ran.steps, executor.metrics(), is_new or ran.compiled, is_over)

    def setting(self) -> dict[str, Checksum]:
        return self._sums.setting() if self._sums else {}

    def forget_traces(self) -> None:
        self._executor = None

    def leave(self) -> None:
        self.close(_RELEASE_SECS)

    def close(self, wait_secs: float = 0.0) -> None:
        if self._pass:
            self._pass.close(wait_secs)
        self._pass, self._own = None, {}

    def _batches(self, first: int = 0) -> Iterator[Any]:
        read = self._reader.read(Order(), next(self._epochs), first)
        return readers.prepared(self._name, self._inputs, read)

    def _added_up(self) -> Iterator[Any]:
        number = self._sums.begin() if self._sums and self._sums.wants_more else None
        for batch in self._batches():
            if self._sums and number is not None:
                self._sums.add(of_examples(self._inputs.rules.leaves(batch)), number)
            yield batch

    def _compiled(self, state: State, traces: Traces) -> Executor:
        """A short last batch would else be compiled in the closing evaluation."""
        executor = Executor(traces, self._context, is_fused=False, donates=False)
        if isinstance(self._reader, Iterated):
            found = self._search()
        else:
            found = list(self._batches(self.length - 1)) if self.length else []
        for batch in found:
            executor.program(state.take(), batch)
        return executor

    def _search(self) -> list[Any]:
        clock, found = self._context.clock, dict[Hashable, Any]()
        began = clock.now()
        for batch in self._batches():
            found[batches.shape_of(batch)] = batch
            [may_go_on] = self._context.devices.agree([clock.now() - began < _SEARCH_SECS])
            if len(found) > 2 or not may_go_on:
                logger.warning(
                    "%s: each new shape of batch is compiled when it first comes, which no time is "
                    "kept for. If its batches differ in shape, pad them, or give `reserve`.",
                    self._name,
                )
                break
        return list(found.values())[:2]
