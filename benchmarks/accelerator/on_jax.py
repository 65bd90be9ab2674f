"""What the checks need of JAX: models, the two ways to train them, and the device's memory."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tpu
from benchmarks.accelerator.parts import InARun
from budget.store.summary import Result

BATCHES = 8
_LEAST_BYTES = 1 << 10


def set_up(*, is_deterministic: bool = False, cpus: int = 1) -> None:
    """Before JAX runs anything."""
    jax.config.update("jax_num_cpu_devices", cpus)
    tpu.connect("default", deterministic=is_deterministic, seed=0)


def device() -> tuple[str, bool]:
    """Its name, and whether it is a CPU."""
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", jax.default_backend() == "cpu"


class Work:
    """A state and its step. Nothing else holds the state's arrays."""

    def __init__(self, state: Any, step: Callable[..., Any], x: np.ndarray) -> None:
        self.model, self.x = tpu.JaxModel(state, step), x
        self.size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        self.state: dict[str, Any] = {}

    def batches(self) -> list[Any]:
        return [(jnp.asarray(x),) for x in np.split(self.x, BATCHES)]

    def own(self) -> dict[str, Any]:
        """The state, as a loop of one's own keeps it."""
        self.state, self.model.state = {"all": self.model.state}, None
        self._step = jax.jit(self.model.train_step, donate_argnums=0)
        return self.state

    def step(self, batch: Any) -> Any:
        self.state["all"], metrics = self._step(self.state["all"], batch)
        return metrics["loss"]

    def wait(self) -> None:
        jax.block_until_ready([self.state, self.model.state])


def network(width: int, depth: int, rows: int) -> Work:
    """Dense layers with dropout, which learn to give their input back, by SGD with momentum."""

    def loss_of(weights: list[Any], key: Any, x: Any) -> Any:
        hidden = x * jax.random.bernoulli(key, 0.9, x.shape)
        for one in weights:
            hidden = jnp.tanh(hidden @ one)
        return jnp.mean((hidden - x) ** 2)

    def step(state: Any, batch: Any) -> Any:
        weights, speeds, key = state
        key, drawn = jax.random.split(key)
        loss, slopes = jax.value_and_grad(loss_of)(weights, drawn, batch[0])
        speeds = jax.tree.map(lambda speed, slope: 0.9 * speed + slope, speeds, slopes)
        weights = jax.tree.map(lambda one, speed: one - 0.01 * speed, weights, speeds)
        return (weights, speeds, key), {"loss": loss}

    def draw(*shape: int) -> np.ndarray:
        return chance.standard_normal(shape, np.float32)

    chance = np.random.default_rng(0)
    weights = [jnp.asarray(draw(width, width) / width**0.5) for _ in range(depth)]
    state = weights, jax.tree.map(jnp.zeros_like, weights), jax.random.key(0)
    return Work(state, step, draw(BATCHES * rows, width))


def ballast(size: int, arrays: int, bad_batch: int | None = None) -> Work:
    """A step that needs no memory of its own, on a state that is sharded over all devices."""

    def step(state: Any, batch: Any) -> Any:
        return [0.5 * one + batch[0].mean() for one in state], {"loss": batch[0].mean()}

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
    sharding = jax.NamedSharding(mesh, jax.P("all")) if mesh.size > 1 else None
    x, length = np.ones((BATCHES, 1), np.float32), size // arrays // 4 // mesh.size * mesh.size
    if bad_batch is not None:
        x[bad_batch] = np.nan
    state = [jnp.full(length, at, "float32", device=sharding) for at in range(arrays)]
    return Work(jax.block_until_ready(state), step, x)


class AsAJaxModel:
    @staticmethod
    def train(work: Work, folder: Any, **options: Any) -> Result:
        options |= {"batch_size": len(work.x) // BATCHES, "shuffle": False, "verbose": False}
        if "steps_per_loop" in options:  # Or a trial would choose by the clock.
            options.setdefault("loop_form", "fused")
        return tpu.fit(work.model, (work.x,), model_dir=folder, **options)

    @staticmethod
    def load(work: Work, folder: Any) -> int:
        return tpu.load(work.model, folder)


WAYS = {"JaxModel": AsAJaxModel, "Run on JAX": InARun}


@contextlib.contextmanager
def device_peak() -> Iterator[list[int]]:
    """Gives a list, which gets the most bytes that all devices together have held.

    An accelerator counts for itself, from the start of the process. On a CPU, the buffers of all
    live arrays of a kilobyte or more are added up, whenever the library has made one or run a step.
    That misses what a compiled step takes for itself while it runs.
    """
    peak = [0]
    if jax.default_backend() != "cpu":
        yield peak
        peak[0] = sum(one.memory_stats()["peak_bytes_in_use"] for one in jax.local_devices())
        return

    def count(frame: Any, event: str, value: Any) -> None:
        is_new = isinstance(value, kind) and id(value) not in seen
        if is_new:
            seen[id(value)] = value
        if is_new or frame.f_code.co_qualname == "Call.__call__":
            peak[0] = max(peak[0], live_bytes())

    def choose(frame: Any, event: str, argument: Any) -> Any:
        frame.f_trace_lines, name = False, frame.f_globals.get("__name__", "")
        return (
            count
            if name.startswith(("budget.", "tpu.")) and frame.f_code.co_name != "alias"
            else None
        )

    seen, kind = weakref.WeakValueDictionary(), type(jnp.zeros(()))
    usual = sys.gettrace()
    sys.settrace(choose)
    try:
        yield peak
    finally:
        sys.settrace(usual)


def live_bytes() -> int:
    """Each buffer once, however many arrays share it."""
    found = {}
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # It has been donated.
            for shard in array.addressable_shards if array.nbytes >= _LEAST_BYTES else ():
                found[shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return sum(found.values())
