"""Drives the engine from JAX, with no TensorFlow. Run it twice with one folder to resume.

python examples/jax_runner.py runs/jax
"""

import sys

import jax
import jax.numpy as jnp

import budget

TRUE_WEIGHTS = jnp.arange(8.0)


def loss_on_batch(weights, step):
    x = jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (64, 8))
    return jnp.mean((x @ weights - x @ TRUE_WEIGHTS) ** 2)


@jax.jit  # The count is an argument, so every loop size shares one compile.
def run_steps(weights, first, count):
    def body(step, carry):
        loss, gradient = jax.value_and_grad(loss_on_batch)(carry[0], step)
        return carry[0] - 1e-3 * gradient, carry[1] + loss

    weights, total = jax.lax.fori_loop(first, first + count, body, (weights, 0.0))
    return weights, total / count


class LinearRunner(budget.Runner):
    weights, step, is_compiled = jnp.zeros(8), 0, False

    def train(self, steps):
        self.weights, loss = run_steps(self.weights, self.step, steps)
        self.step += steps
        compiled, self.is_compiled = not self.is_compiled, True
        return budget.Loop(steps, {"loss": float(loss)}, compiled)  # float() waits for the device.

    def save(self, folder):
        jnp.savez(f"{folder}/jax.npz", weights=self.weights, step=self.step)

    def restore(self, folder):
        saved = jnp.load(f"{folder}/jax.npz")
        self.weights, self.step = jnp.asarray(saved["weights"]), int(saved["step"])

    def seek(self, step):
        return iter(())  # Each batch follows from the step, which `restore` has brought back.


if __name__ == "__main__":
    folder = sys.argv[1] if sys.argv[1:] else None
    engine = budget.Engine(LinearRunner(), model_dir=folder, time_budget="4s", target_loop_secs=0.3)
    sys.exit(engine.run().exit_status)
