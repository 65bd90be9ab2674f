"""A Flax loop and a plain JAX one. As a program, it is one of two processes."""

import json
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import budget


class Shuffled:
    def __iter__(self):
        return iter(np.random.normal(size=(5, 4, 3)).astype("float32"))


class Loop:
    def bare(self, steps):
        batches = (batch for _ in range(steps) for batch in Shuffled())
        for _ in range(steps):
            self.step(next(batches))
        return self

    def run(self, stop_at=None, **options):
        clock = budget.ManualClock()
        options = {"evaluate": self.evaluate, "eval_every": "3s", "target_loop_secs": 2, **options}
        with budget.Run("run", state=self.state, clock=clock, verbose=False, **options) as run:
            for batch in run.batches(Shuffled()):
                run.log(loss=self.step(batch))
                if run.step + 1 == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                clock.advance(1)
        self.result = run.result
        return self

    def bits(self):
        def data(leaf):
            is_a_key = jnp.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
            return (jax.random.key_data if is_a_key else jnp.asarray)(leaf).addressable_data(0)

        return [np.asarray(data(leaf)).tobytes().hex() for leaf in jax.tree.leaves(self.state)]


ADAM = optax.adam(0.01)


class Flax(Loop):
    def __init__(self):
        from flax import nnx

        @nnx.jit
        def update(model, optimizer, x):
            loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
            optimizer.update(model, gradients)
            return loss

        np.random.seed(0)
        self.update, rngs = update, nnx.Rngs(0)
        layers = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.3, rngs=rngs))
        self.state = {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}

    def step(self, x):
        return self.update(self.state["model"], self.state["optimizer"], x)

    def evaluate(self):
        """It forgets eval mode at first, and train mode in the end."""
        loss = self.state["model"](np.ones((2, 3), "float32")).sum()
        self.state["model"].eval()
        return {"loss": loss}


class Plain(Loop):
    def __init__(self, rate=0.01, sharding=None, seed=0):
        np.random.seed(0)
        optimizer = optax.inject_hyperparams(optax.adam)(rate)
        weights = np.ones((3, 4), np.float32)
        weights = jax.device_put(weights, sharding) if sharding else jnp.asarray(weights)
        self.state = {"train": (weights, optimizer.init(weights)), "key": jax.random.key(seed)}
        self.state["others"] = jnp.ones(2, jnp.bfloat16), jnp.asarray(2.0)

        def update(train, x):
            loss, slope = jax.value_and_grad(lambda w: jnp.mean((x @ w) ** 2))(train[0])
            change, slots = optimizer.update(slope, train[1])
            return (optax.apply_updates(train[0], change), slots), loss

        self.update = jax.jit(update, donate_argnums=0)

    def step(self, x):
        self.state["key"], key = jax.random.split(self.state["key"])
        noise = 0 if jax.process_count() > 1 else jax.random.normal(key, x.shape)
        self.state["train"], loss = self.update(self.state["train"], x + noise)
        return loss

    def evaluate(self):
        self.state["key"], key = jax.random.split(self.state["key"])
        return {"loss": jax.random.normal(key)}


if __name__ == "__main__":
    address, index = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))

    def make():
        return Plain(sharding=jax.NamedSharding(mesh, jax.P(None, "all")), seed=index)

    try:
        make().run(3 if index else None, max_steps=12)
    except budget.Stopped as stop:
        found = [stop.code, stop.result.step]
    last = make().run(max_steps=12)
    found += [last.result.exact, last.bits() == make().bare(12).bits()]
    Path(f"found-{index}.json").write_text(json.dumps(found))
