"""A real, small learner on a manual clock: least squares by SGD, in a loop of its own."""

import signal

import numpy as np

import budget

_RANDOM = np.random.default_rng(0)
X = _RANDOM.normal(size=(97, 16, 8))
Y = X @ _RANDOM.normal(size=8) + 0.3 * _RANDOM.normal(size=(97, 16))


def gradient_step(weights, step, rate, spoil):
    x, y = spoil(step, X[step % len(X)], Y[step % len(X)])
    with np.errstate(all="ignore"):
        errors = x @ weights - y
        return weights - rate * 2 * errors @ x / len(x), np.mean(errors**2)


def clean(step, x, y):
    return x, y


def poison(*steps, by=np.nan):
    return lambda step, x, y: (x * by if step in steps else x, y)


def by_hand(steps, rate=0.02, *, without=(), factor=lambda step: 1.0):
    weights = np.zeros(8)
    for step in sorted({*range(steps)} - {*without}):
        weights, _ = gradient_step(weights, step, rate * factor(step), clean)
    return weights


def annealed(steps):
    shares = (np.arange(steps) + 0.5) / steps
    return np.minimum(shares / 0.05, (1 - shares) / 0.95).__getitem__


class Learner:
    """One job. It ends with a `result`, and `raised` is what it raised, if anything.

    Args:
        body: Comes in each step, after the update.
        stop_after: It gets SIGTERM after so many steps of any kind.

    Attributes:
        seen: The step, the factor and whether it was a trial, for each turn of the loop.
    """

    def __init__(
        self, rate=0.02, spoil=clean, *, step_secs=0.01, body=None, stop_after=None, **options
    ):
        self.clock, self.state = budget.ManualClock(), {"weights": np.zeros(8)}
        self.seen, self.raised = [], None
        options = {"model_dir": "run", "verbose": False, "evaluate": self.evaluate, **options}
        try:
            with budget.Run(state=self.state, clock=self.clock, **options) as run:
                for batch in run.batches(range(len(X))):
                    assert batch == run.step % len(X)
                    self.seen.append((run.step, run.rate_factor, run.is_trial))
                    self.state["weights"], loss = gradient_step(
                        self.weights, run.step, rate * run.rate_factor, spoil
                    )
                    run.log(loss=loss, learning_rate=rate * run.rate_factor)
                    self.clock.advance(step_secs(run) if callable(step_secs) else step_secs)
                    if body:
                        body(self, run)
                    if len(self.seen) == stop_after:
                        signal.raise_signal(signal.SIGTERM)
        except (budget.Stopped, budget.DivergedError) as raised:
            self.raised = raised
        self.result = self.raised.result if self.raised else run.result

    weights = property(lambda self: self.state["weights"])

    def evaluate(self):
        return {"loss": np.mean((X @ self.weights - Y) ** 2)}


def in_jobs(stop_after, *arguments, **options):
    """Jobs that are stopped again and again, until one is not."""
    for stop in stop_after:
        if not isinstance(
            (job := Learner(*arguments, stop_after=stop, **options)).raised, SystemExit
        ):
            return job
    return Learner(*arguments, **options)
