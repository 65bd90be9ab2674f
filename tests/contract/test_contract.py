"""What every runner promises, whatever its framework. Add a new runner to `SUBJECTS`."""

import functools
import signal
import threading
import types

import pytest

import budget
from tests.contract.subjects import EPOCH, SUBJECTS
from tests.simulation import At, Killed, column

STEPS = 300
LONG_LOOPS = {"max_steps": STEPS, "steps_per_loop": STEPS}


def each_subject(*abilities):
    able = [subject for subject in SUBJECTS if set(abilities) <= set(subject.abilities)]
    return pytest.mark.parametrize("subject", able, ids=lambda subject: subject.name)


class Cuts(budget.Trigger):
    def __init__(self, *steps):
        self.steps = steps

    def fires(self, before, after):
        return after.step in self.steps

    def next_step(self, now):
        return min((step for step in self.steps if step > now.step), default=None)


class EpochLosses(budget.Hook):
    def __init__(self):
        super().__init__()
        self.losses = []

    def after_train_epoch(self, engine):
        self.losses.append(engine.metrics["loss"])


@functools.cache  # Most of a job's time goes to compiling.
def plain_run(subject):
    """The state and the epochs' losses of one job that does nothing but train."""
    epochs = EpochLosses()
    hooks = [epochs] if "evaluate" in subject.abilities else []
    outcome = subject.job(model_dir="plain", hooks=hooks, **LONG_LOOPS)
    assert outcome.steps == STEPS
    return types.SimpleNamespace(state=outcome.state, losses=epochs.losses)


@each_subject()
def test_any_split_into_loops_gives_the_same_bits(subject):
    cuts = budget.Hook(trigger=Cuts(1, 3, 6, 10, 15, 21, 28, 36))
    outcome = subject.job(model_dir="run", hooks=[cuts], **LONG_LOOPS)
    # The last loop crosses many epochs, and is longer than a block.
    assert column("run/loops.csv", "steps") == [1, 2, 3, 4, 5, 6, 7, 8, 264]
    assert outcome.state == plain_run(subject).state


@each_subject("resume")
def test_a_resume_is_exact_inside_an_epoch_and_at_its_end(subject):
    def terminate(engine):
        signal.raise_signal(signal.SIGTERM)

    def die(engine):
        raise Killed

    job = functools.partial(subject.job, model_dir="run", **LONG_LOOPS)
    with pytest.raises(budget.Stopped, match="143"):
        job(hooks=[At(7, terminate)])
    with pytest.raises(Killed):
        job(hooks=[At(2 * EPOCH + 5, die)], checkpoint_every=budget.SeveralIteration(EPOCH))
    outcome = job()
    assert [entry["first_step"] for entry in outcome.result.jobs] == [0, 7, 2 * EPOCH]
    assert sum(column("run/loops.csv", "steps")) == outcome.steps == STEPS
    assert outcome.state == plain_run(subject).state


class Interrupter(budget.Hook):
    """Lets a first loop compile. Then it interrupts each loop, until one has taken a step."""

    trigger = Cuts(EPOCH)

    def before_loop(self, engine):
        if engine.iter:
            threading.Timer(0.2, engine.request_checkpoint).start()

    def after_loop(self, engine):
        if engine.iter > EPOCH:
            engine.request_stop()


@each_subject("interrupt")
def test_a_loop_of_a_billion_steps_ends_when_asked_and_counts_its_steps(subject):
    outcome = subject.job(model_dir="run", steps_per_loop=10**9, hooks=[Interrupter()])
    assert column("run/loops.csv", "cut_by", str) == ["hook:Interrupter", "interrupt"]
    assert EPOCH < outcome.steps == outcome.result.saved_step < 10**9


@each_subject("evaluate")
def test_an_evaluation_leaves_no_trace_in_the_state_or_the_epochs_metrics(subject):
    epochs = EpochLosses()
    outcome = subject.job(
        model_dir="run", validate=True, eval_every="70steps", hooks=[epochs], **LONG_LOOPS
    )
    assert column("run/evals.csv", "step") == [70, 140, 210, 280, 300]
    assert outcome.state == plain_run(subject).state
    assert len(epochs.losses) == STEPS // EPOCH
    assert epochs.losses == plain_run(subject).losses
