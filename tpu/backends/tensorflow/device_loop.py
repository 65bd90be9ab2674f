"""Many steps in one host call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from budget.timing.clock import Clock
from tpu.backends.protocols import Ran
from tpu.backends.tensorflow.forms import INT, MAX_COUNT, UNROLL, Form
from tpu.backends.tensorflow.steps import trace
from tpu.data.tfdata.cursor import Cursor
from tpu.data.tfdata.repeatability import tensorflow_keeps_order

# XLA never sees the stop flag change, so one pass through the body lasts about the first of these.
# It may last up to the second for the sake of one group of unrolled steps.
_RUN_SECS, MAX_RUN_SECS = 0.025, 0.4


class Stopwatch:
    """Reads the host's clock twice for each item, which is a batch or a block."""

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._secs = tf.Variable(0.0, dtype=tf.float64, trainable=False, name="waited")

    @classmethod
    def if_possible(cls) -> Stopwatch | None:
        """After `enable_op_determinism`, TensorFlow refuses to read the clock."""
        return None if tensorflow_keeps_order() else cls()

    def reset(self) -> None:
        self._secs.assign(0.0, read_value=False)

    def time(self, fetch: Callable[[], Any]) -> Any:
        with tf.control_dependencies([began := tf.timestamp()]):
            item = fetch()
        with tf.control_dependencies(tf.nest.flatten(item, expand_composites=True)):
            self._secs.assign_add(tf.timestamp() - began, read_value=False)
        return item

    def read(self) -> tf.Tensor:
        return self._secs.read_value()


class Waiting:
    """Tells other threads, and whoever catches an error, that a loop is between two whole steps.

    A loop reads the stop flag only after it has withdrawn this. So once the flag is set, a loop
    that is seen to wait takes no further step.
    """

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._after = tf.Variable(-1, dtype=tf.int64, trainable=False, name="waiting")

    @property
    def after_steps(self) -> int | None:
        """The steps that the loop has done, if it is waiting for input or failed there."""
        steps = int(self._after.numpy())
        return steps if steps >= 0 else None

    def fetch(self, items: Any, done: Any) -> Any:
        with _then(lambda: self._after.assign(tf.cast(done, tf.int64), read_value=False)):
            item = items.get_next_as_optional()
        with tf.control_dependencies(tf.nest.flatten(item, expand_composites=True)):
            self.withdraw()
        return item

    def withdraw(self) -> None:
        self._after.assign(-1, read_value=False)


@contextlib.contextmanager
def _then(act: Callable[[], Any]) -> Iterator[Any]:
    """Gives what `act` returns, and makes the block wait for all that it does."""
    if tf.executing_eagerly():
        yield act()
        return
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    result = act()
    with tf.control_dependencies([op for op in graph.get_operations()[earlier:] if op.inputs]):
        yield result


class DeviceLoop:
    """Runs any number of steps in one host call, traced once: the count is a tensor.

    Args:
        form: The loop's body.
        stop: A flag on the host, read before each pass through the body.
        endless: Whether there is always another item, so that the loop need not ask.
        waiting: With it, an error in the input ends a run of the loop, and is not raised.
        stopwatch: Times the waits for input of a loop that is not endless.
        keeps_the_last: Whether such a loop leaves the cursor's `last`.

    Attributes:
        single_steps: Makes each pass through the body one step, whatever the form.
    """

    def __init__(
        self,
        form: Form,
        stop: tf.Variable,
        clock: Clock,
        *,
        endless: bool = False,
        waiting: Waiting | None = None,
        stopwatch: Stopwatch | None = None,
        keeps_the_last: bool = False,
    ) -> None:
        self.form = form
        self.single_steps = False
        self._stop = stop
        self._clock = clock
        self._waiting = waiting
        self._keeps_the_last = keeps_the_last
        self._stopwatch = None if endless else stopwatch
        self._loop = self._endless_loop if endless else self._finite_loop
        self._function: Any = self._loop if form.step.is_eager else None
        self._variants: set[tuple[int, int]] = set()
        self._step_secs = MAX_RUN_SECS / UNROLL

    def traced(self, cursor: Cursor) -> Any:
        if self._function is None:
            item = tf.OptionalSpec(cursor.items.element_spec)
            self._function = trace(self._loop, cursor.items, item, INT, INT, INT)
        return self._function

    def run(self, cursor: Cursor, count: int) -> Ran:
        count = min(count, MAX_COUNT)
        most = 1 if self.single_steps else max(1, min(count, self._steps_in_a_pass))
        is_first = self._function is None
        began = self._clock.now()
        try:
            report, cursor.item, cursor.offset, last = self.traced(cursor)(
                cursor.items, cursor.item, cursor.offset, tf.constant(count), tf.constant(most)
            )
        except tf.errors.OpError as error:
            if not self._waiting or (steps := self._waiting.after_steps) is None:
                raise
            self._waiting.withdraw()
            cursor.last = None
            return Ran(steps, False, is_first, error)
        *counts, waited = report.numpy().tolist()
        steps, ended, *variant = map(int, counts)
        if steps:
            cursor.last = last
        variants = {
            (slot, code) for slot, code in enumerate(variant) if code not in (0, -MAX_COUNT)
        }
        compiled = is_first or not variants <= self._variants
        self._variants |= variants
        if steps and not compiled:
            self._step_secs = max(self._clock.now() - began, 1e-9) / steps
        waited = max(0.0, waited) if self._stopwatch else None  # The clock may be set back.
        return Ran(steps, bool(ended), compiled, waited_secs=waited)

    @property
    def _steps_in_a_pass(self) -> int:
        whole_groups = UNROLL * max(1, int(_RUN_SECS / self._step_secs / UNROLL))
        return min(whole_groups, int(MAX_RUN_SECS / self._step_secs))

    def _finite_loop(
        self, items: Any, item: Any, offset: tf.Tensor, count: tf.Tensor, most: tf.Tensor
    ) -> tuple[tf.Tensor, Any, tf.Tensor, Any]:
        nothing = functools.partial(tf.experimental.Optional.empty, items.element_spec)
        waiting, stopwatch = self._waiting, self._stopwatch

        def fetch(done: Any) -> Any:
            get = (lambda: waiting.fetch(items, done)) if waiting else items.get_next_as_optional
            return stopwatch.time(get) if stopwatch else get()

        def goes_on(done: tf.Tensor, item: Any, *_: Any) -> tf.Tensor:
            return item.has_value() & (done < count) & ~self._stop

        def body(done: tf.Tensor, item: Any, offset: tf.Tensor, variant: tf.Tensor, *_: Any) -> Any:
            def following() -> tuple[Any, tf.Tensor]:
                # Only if a step is to follow: to wait for a batch is no part of this loop.
                return tf.cond(done < count, lambda: fetch(done), nothing), tf.constant(0)

            steps = tf.minimum(most, count - done)
            # The next item only after the step, which an error in the input would else cut short.
            with _then(lambda: self.form.advance(item.get_value(), offset, steps)) as advance:
                done += advance.steps
                last = (item, offset + advance.steps - 1) if self._keeps_the_last else ()
                if advance.used_up is True:
                    item, offset = following()
                else:
                    item, offset = tf.cond(
                        advance.used_up, following, lambda: (item, offset + advance.steps)
                    )
            return done, item, offset, tf.maximum(variant, advance.variant), *last

        if stopwatch:
            stopwatch.reset()
        with _then(lambda: tf.cond(item.has_value(), lambda: item, lambda: fetch(0))) as first:
            start = (tf.constant(0), first, offset, tf.constant([0, -MAX_COUNT]))
            last = (first, offset) if self._keeps_the_last else ()
            # One iteration at a time, or the loop would run ahead of the stop flag.
            ends = tf.while_loop(goes_on, body, (*start, *last), parallel_iterations=1)
        done, item, offset, variant = ends[:4]
        ended = tf.cast(~item.has_value() & (done < count), tf.int32)
        counts = tf.cast(tf.concat([[done, ended], variant], axis=0), tf.float64)
        report = tf.concat([counts, [stopwatch.read() if stopwatch else 0.0]], axis=0)
        return report, item, offset, tuple(ends[4:]) or None

    def _endless_loop(
        self, items: Any, item: Any, offset: tf.Tensor, count: tf.Tensor, most: tf.Tensor
    ) -> tuple[tf.Tensor, Any, tf.Tensor, Any]:
        def body(done: tf.Tensor) -> list[tf.Tensor]:
            return [done + self.form.advance(next(items), offset, most).steps]

        [done] = tf.while_loop(
            lambda done: (done < count) & ~self._stop, body, [tf.constant(0)], parallel_iterations=1
        )
        return tf.stack([done, 0, 0, 0, 0]), item, offset, None
