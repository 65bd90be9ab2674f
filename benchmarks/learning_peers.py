"""What one would do without step-budget: train under a timer, or let Optuna search the rate.

A subject's `train(rate, goes_on)` starts from the first weights. It calls `goes_on` after each
chunk of `subject.chunk` steps, until that returns False.
"""

import collections
import math
import time

RATES = (1e-5, 1e-1)
# A trial that is not pruned is judged this many times, and takes about this share of the time.
REPORTS, TRIAL_SHARE = 5, 1 / 6
# With MedianPruner's default of 5, the time would be over before it pruned anything.
UNPRUNED_TRIALS = 2


class Timer:
    """Counts chunks, and says whether one more is sure to fit."""

    def __init__(self, until: float) -> None:
        self.until, self.chunks = until, 0
        self._times = collections.deque(maxlen=4)

    def goes_on(self, reserve: float = 0.0) -> bool:
        self.chunks += 1
        self._times.append(now := time.monotonic())
        return now + (now - self._times[0]) + reserve + 0.1 < self.until


def timed(subject, rate: float, until: float) -> dict:
    timer = Timer(until)
    subject.train(rate, timer.goes_on)
    return {"steps": timer.chunks * subject.chunk, "rate": rate}


class Search:
    """Trials of equal steps at constant rates, which share one model, so that it compiles once.

    The result is the best model that any trial showed on the held-out data, at any report.
    """

    def __init__(self, subject, until: float) -> None:
        self.subject, self.timer = subject, Timer(until)
        self.report_secs = (until - time.monotonic()) * TRIAL_SHARE / REPORTS
        self.report_chunks = None  # What the first trial manages in that time.
        self.best = {"loss": math.inf}
        self.judging_secs, self.has_time = 0.0, True

    def objective(self, trial) -> float:
        import optuna

        rate = trial.suggest_float("rate", *RATES, log=True)
        losses, times = [], []

        def goes_on() -> bool:
            times.append(time.monotonic())
            self.has_time = self.timer.goes_on(reserve=2 * self.judging_secs)
            if not self.report_chunks and times[-1] - times[0] >= self.report_secs:
                self.report_chunks = len(times)
            if self.has_time and len(times) % (self.report_chunks or math.inf):
                return True
            losses.append(self.judge(rate))
            trial.report(losses[-1], len(losses))
            is_hopeless = losses[-1] == math.inf or trial.should_prune()
            return self.has_time and len(losses) < REPORTS and not is_hopeless

        self.subject.train(rate, goes_on)
        if not self.has_time:
            trial.study.stop()
        if len(losses) < REPORTS:
            raise optuna.TrialPruned
        return min(losses)

    def judge(self, rate: float) -> float:
        began, loss = time.monotonic(), self.subject.held_out_loss()
        if loss < self.best["loss"]:
            self.best = {"loss": loss, "rate": rate, "weights": self.subject.get_weights()}
        self.judging_secs = time.monotonic() - began
        return loss if math.isfinite(loss) else math.inf


def search(subject, seed: int, until: float) -> dict:
    import optuna

    pruner = optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    trials = Search(subject, until)
    study.optimize(trials.objective, timeout=until - time.monotonic() - trials.report_secs)
    subject.set_weights(trials.best["weights"])
    tried = [[one.params["rate"], len(one.intermediate_values)] for one in study.trials]
    steps = trials.timer.chunks * subject.chunk
    return {"steps": steps, "rate": trials.best["rate"], "trials": len(tried), "tried": tried}
