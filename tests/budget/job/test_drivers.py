"""A `for` statement and a trainer's callback drive the same job as `Engine.run` does."""

import contextlib
import signal
import threading
from pathlib import Path

import pytest

import budget
from budget import Hook, Stage, UsageError
from budget.hooks import POINTS
from tests.simulation import At, Device, Simulation, column, contents, simulate, summary


class Stepped(Device):
    """Its steps are taken one by one, from outside. It has no `train`."""

    train = budget.Runner.train

    def take_a_step(self):
        self.clock.advance(self.step_secs(self.step))
        self.step += 1


class Callback:
    """Turns a trainer's events into calls of the job."""

    def __init__(self, engine):
        self.job, self.device, self.plan = engine.job, engine.runner, None

    def on_start(self):
        self.job.start()
        self.begin(self.job.next_loop())

    def on_batch_end(self):
        if self.done().steps == self.plan.steps or self.device.interrupted:
            self.begin(self.job.next_loop(self.done()))

    def on_end(self):
        self.job.finish(self.plan and self.done())

    def begin(self, plan):
        self.plan, self.device.interrupted = plan, False

    def done(self):
        step = self.device.step
        return budget.Loop(step - self.plan.first_step, {"loss": self.device.loss(max(1, step))})


def by_callback(engine, body=lambda step: None):
    """A trainer that knows nothing of jobs. It stops early if `body` says so."""
    callback = Callback(engine)
    callback.on_start()
    try:
        while callback.plan and not body(engine.runner.step):
            engine.runner.take_a_step()
            callback.on_batch_end()
    except BaseException as error:
        callback.job.fail(error)
        raise
    callback.on_end()


@contextlib.contextmanager
def batches_of(engine):
    done, device = None, engine.runner

    def batches():
        nonlocal done
        while plan := job.next_loop(done):
            device.interrupted, done = False, budget.Loop(0)
            while done.steps < plan.steps and not device.interrupted:
                yield device.step
                done = budget.Loop(done.steps + 1, {"loss": device.loss(device.step)})

    with engine.job as job:
        yield batches()
        job.finish(done)


def by_for(engine, body=lambda step: None):
    with batches_of(engine) as batches:
        for step in batches:
            if body(step):
                break
            engine.runner.take_a_step()


either_driver = pytest.mark.parametrize("drive", [by_for, by_callback])


def listener(seen):
    def listen(point):
        return lambda self, engine: seen.append((point, engine.iter, engine.runner.clock.now()))

    points = [point for point in POINTS if not point.endswith("_iter")]
    return type("Listener", (Hook,), {point: listen(point) for point in points})()


def three_jobs(drive, device):
    """One that a signal stops, one that its time limit stops, and one that finishes the run."""
    seen, statuses = [], []
    for limit, more in [("1h", [At(45, lambda _: signal.raise_signal(15))]), (40, []), ("1h", [])]:
        run = Simulation(
            device=device,
            hooks=[listener(seen), *more],
            stages=[Stage(epochs=2), Stage(steps=100)],
            step_secs=lambda step: 0.25 if step < 78 else 3,
            epoch=30,
            eval_secs=1,
            save_secs=0.5,
            eval_every="25steps",
            checkpoint_every="20s",
            keep_best="accuracy",
            target_loop_secs=12,
            time_budget=limit,
        )
        with contextlib.suppress(budget.Stopped):
            drive(run.engine)
        statuses.append(run.engine.job.result.exit_status)
    files = {path: content for path, content in contents().items() if "tfevents" not in path}
    return statuses, seen, files


@either_driver
def test_a_driver_gets_the_same_calls_logs_and_checkpoints_as_the_engine(drive):
    statuses, seen, files = three_jobs(budget.Engine.run, Device)
    assert (statuses, summary()["step"]) == ([143, 75, 0], 160)
    assert "interrupt" in column("run/loops.csv", "cut_by", str)
    Path("run").rename("of the engine")
    driven = three_jobs(drive, Stepped)
    assert driven[:2] == (statuses, seen)
    assert driven[2].keys() == files.keys()
    assert [path for path in files if driven[2][path] != files[path]] == []


@either_driver
@pytest.mark.parametrize("last", [0, 20, 27])
def test_a_driver_that_stops_early_finishes_the_run_saved_and_evaluated(drive, last):
    run = Simulation(device=Stepped, steps_per_loop=10, eval_secs=1, max_steps=99)
    drive(run.engine, lambda step: step == last)
    assert (summary()["stop_reason"], summary()["finished"]) == ("requested", True)
    assert run.saved_at == run.evaluated_at == [last]


@either_driver
@pytest.mark.parametrize("error", [KeyError("x"), StopIteration(), KeyboardInterrupt()], ids=repr)
def test_a_drivers_error_saves_nothing_and_leaves_the_process_and_the_folder_free(drive, error):
    def body(step):
        if step == 27:
            raise error

    seen, handler = [], signal.getsignal(signal.SIGTERM)
    options = {"steps_per_loop": 10, "checkpoint_every": "20steps", "epoch": 99}
    run = Simulation(device=Stepped, hooks=[listener(seen)], **options)
    with pytest.raises(type(error)) as caught:
        drive(run.engine, body)
    assert (caught.value, run.saved_at, seen[-1][0]) == (error, [20], "after_launch")
    assert (summary()["step"], summary()["finished"]) == (20, False)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert simulate(max_steps=30).result.jobs[-1]["first_step"] == 20


@either_driver
def test_a_divergence_ends_a_driver_and_a_run_that_is_over_gives_it_no_step(drive):
    run = Simulation(device=Stepped, steps_per_loop=10, loss=lambda step: float("nan"))
    with pytest.raises(budget.DivergedError, match="between steps 0 and 10"):
        drive(run.engine)
    first = simulate(max_steps=5).result
    run = Simulation(device=Stepped, max_steps=5)
    drive(run.engine, lambda step: pytest.fail("A step was handed out."))
    assert (run.device.step, run.engine.job.result) == (5, first)


def test_only_the_time_in_a_loop_is_training_and_it_is_watched(caplog):
    run, threads = Simulation(device=Stepped, stall_timeout=5), threading.active_count()
    with run.engine.job as job:
        run.clock.advance(100)
        job.next_loop()
        assert ("Stalled" in caplog.text, threading.active_count()) == (False, threads)
        run.clock.advance(6)
        assert "Stalled" in caplog.text
        job.finish(budget.Loop(1))
    assert (job.result.time_secs["train"], job.result.time_secs["other"]) == (6, 100)


def test_a_driver_that_misuses_the_job_is_told_so():
    engine = Simulation(device=Stepped).engine
    with pytest.raises(UsageError, match=r"Stepped has no train\(\)"):
        engine.run()
    with pytest.raises(UsageError, match="has not started"):
        engine.job.next_loop()
    with pytest.raises(UsageError, match="A loop is in hand"), engine.job as job:
        job.next_loop()
    assert summary()["saved_step"] is None
    with pytest.raises(UsageError, match="runs once"):
        engine.job.start()
