"""What is unfinished never looks finished."""

import math
import pickle
import signal
import threading
from pathlib import Path

import pytest

import budget
from budget import Hook, Stage, UsageError, log
from tests.simulation import At, Device, Simulation, column, contents, simulate, summary

NAN = math.nan


def sends(number):
    return lambda engine: signal.raise_signal(number)


@pytest.mark.parametrize(
    ("action", "status"),
    [
        (sends(signal.SIGTERM), 143),
        (sends(signal.SIGUSR1), 138),
        (budget.Engine.report_device_lost, 143),
    ],
)
def test_a_job_that_is_stopped_saves_and_then_raises_its_status(action, status):
    with pytest.raises(SystemExit) as caught:
        Simulation(hooks=[At(7, action)], max_steps=50).engine.run()
    stopped = pickle.loads(pickle.dumps(caught.value))
    assert (type(stopped), stopped.code) == (budget.Stopped, status)
    assert (stopped.result.saved_step, stopped.result.finished) == (7, False)


def test_a_time_limit_is_a_normal_return():
    assert Simulation(max_steps=10**6, time_budget=5).engine.run().exit_status == 75


def test_a_signal_that_comes_as_the_run_finishes_still_stops_the_program():
    hook = Hook()
    hook.after_launch = sends(signal.SIGTERM)
    run = simulate(hooks=[hook], max_steps=5)
    assert (run.raised.code, run.result.finished) == (143, True)
    assert simulate(max_steps=5).raised is None


def test_a_run_whose_last_stage_has_not_begun_is_not_finished_by_a_time_limit():
    options = {"stages": [Stage(steps=700), Stage()], "time_budget": 5}
    assert [simulate(**options).result.exit_status for _ in range(2)] == [75, 0]


@pytest.mark.parametrize(
    ("every", "saved"), [("1000steps", "No checkpoint"), ("20steps", "checkpoint is of step 20")]
)
def test_a_divergence_names_its_steps_and_what_is_really_saved(every, saved, capsys):
    options = {"steps_per_loop": 10, "checkpoint_every": every, "max_steps": 99}
    with pytest.raises(budget.DivergedError, match=f"between steps 30 and 40.*{saved}") as caught:
        Simulation(loss=lambda step: NAN if step > 33 else 1, **options).engine.run()
    assert caught.value.result.exit_status == 3
    assert "intact" not in capsys.readouterr().out


class Skips(Device):
    """Its optimizer skips a bad update, and a loop's loss is the mean since the last reset."""

    def weights_are_finite(self):
        return True

    def train(self, steps):
        done = super().train(steps).steps
        losses = [self.loss(step + 1) for step in range(self.resets[-1], self.step)]
        return budget.Loop(done, {"loss": sum(losses) / len(losses)})


@pytest.mark.parametrize("size", [1, 7, 500])
@pytest.mark.parametrize("epochs", [{}, {"epoch": 250, "checkpoint_every": "1epoch"}])
def test_a_bad_loss_in_every_loop_stops_nothing_while_the_weights_are_finite(size, epochs, caplog):
    options = {"device": Skips, "steps_per_loop": size, "max_steps": 1000, **epochs}
    run = simulate(loss=lambda step: NAN if step % 5 == 0 else 1, **options)
    assert (run.raised, run.result.saved_step) == (None, 1000)
    assert caplog.text.count("The loss was not finite") == 1


@pytest.mark.parametrize("last", [60, 10**6])
def test_a_loss_that_stays_bad_is_a_divergence(last):
    options = {"device": Skips, "steps_per_loop": 10, "checkpoint_every": "10steps"}
    run = simulate(loss=lambda step: NAN if step > 35 else 1, max_steps=last, **options)
    assert "stayed not finite between steps 30 and" in str(run.raised)
    assert run.result.step == min(last, 140)
    assert 30 in kept_steps()


def kept_steps():
    return [int(path.read_text()) for path in sorted(Path("run/checkpoints").glob("*/weight"))]


@pytest.mark.parametrize(
    "loss",
    [
        lambda step: 9 if step > 300 else 0.1,
        lambda step: 2.3 if step > 300 else 0.1 + 2.2 * 0.9**step,
        lambda step: 5 if step > 300 else -1 + 0.1 * math.sin(step),
    ],
)
def test_the_last_checkpoint_before_a_jump_stays_over_later_jobs(loss, caplog):
    for last in (500, 900):
        simulate(loss=loss, steps_per_loop=2, checkpoint_every="50steps", max_steps=last)
    assert kept_steps() == [300, 800, 850, 900]
    assert caplog.text.count("The loss has jumped") == 2


@pytest.mark.parametrize(
    ("loss", "stages"),
    [
        (lambda step: 9 if 300 < step < 310 else 0.1, []),
        (lambda step: 1 + 0.6 * math.sin(step**2), []),
        (lambda step: 9 if step > 300 else 0.1, [Stage(steps=300), Stage()]),
    ],
    ids=["it passes", "noise", "a new stage"],
)
def test_a_healthy_run_keeps_no_more_checkpoints_and_gets_no_warning(loss, stages, caplog):
    simulate(loss=loss, stages=stages, steps_per_loop=2, checkpoint_every="50steps", max_steps=900)
    assert (kept_steps(), "jumped" in caplog.text) == ([800, 850, 900], False)


class Paced(Device):
    uses_budget_share = True


class Shares(Hook):
    def __init__(self):
        super().__init__()
        self.seen = []

    def after_loop(self, engine):
        self.seen.append(engine.budget_share)


PACED = {"device": Paced, "step_secs": 1, "steps_per_loop": 1, "startup_secs": 10}


def test_a_schedule_carries_on_over_restarts_and_the_run_ends_with_it(caplog):
    options = {**PACED, "time_budget": 110.3, "max_steps": 1000}
    simulate(hooks=[first := Shares(), At(50, sends(signal.SIGTERM))], **options)
    run = simulate(hooks=[second := Shares()], **options)
    assert first.seen == pytest.approx([step / 100 for step in range(1, 51)])
    assert second.seen == pytest.approx([0.5 + step / 80 for step in range(1, 41)])
    assert (run.result.finished, run.result.stop_reason) == (True, "time_budget")

    assert simulate(**options).loop_sizes == []
    assert "give a larger total_time_budget" in caplog.text
    simulate(hooks=[third := Shares()], total_time_budget=221, **options)
    assert (third.seen[0] < 0.55, third.seen[-1] > 0.99) == (True, True)


def test_a_schedule_that_ran_out_between_two_jobs_is_still_evaluated():
    options = {**PACED, "time_budget": 110.5, "eval_secs": 0.1}
    simulate(hooks=[At(95, sends(signal.SIGTERM))], **options)
    run = simulate(**options)
    assert (run.loop_sizes, run.evaluated_at, run.result.finished) == ([], [95], True)


@pytest.mark.parametrize(
    "end", [{"max_steps": 20}, {"max_epochs": 4, "epoch": 5}, {"stages": [Stage(steps=20)]}]
)
def test_the_share_follows_an_end_that_comes_before_the_time_limit(end):
    simulate(hooks=[shares := Shares()], time_budget="10h", **PACED, **end)
    assert shares.seen == pytest.approx([step / 20 for step in range(1, 21)])


def test_stages_share_the_steps_if_those_end_first():
    hook, begun = Hook(), []
    hook.before_stage = lambda engine: begun.append(engine.iter)
    simulate(stages=[Stage(share=0.3), Stage()], hooks=[hook], max_steps=100, time_budget="10h")
    assert begun == [0, 30]


class CompilesItsEvaluation(Device):
    is_compiled = False

    def enter_stage(self, stage):
        self.is_compiled = False

    def evaluate(self, first, count):
        compiles, self.is_compiled = not self.is_compiled, True
        self.clock.advance(8 * compiles)
        loop = super().evaluate(first, count)
        return budget.Loop(loop.steps, loop.metrics, compiles, loop.exhausted)


def test_the_reserve_holds_the_compile_of_a_later_stages_evaluation():
    stages = [Stage(steps=100), Stage()]
    run = simulate(device=CompilesItsEvaluation, stages=stages, eval_secs=0.1, time_budget=100)
    assert (run.evaluated_at, run.ended_at <= 100) == ([run.result.step], True)


def test_a_compile_that_has_come_is_not_waited_for_again():
    options = {"device": CompilesItsEvaluation, "eval_secs": 0.1, "time_budget": 100}
    first = simulate(**options).result.step
    run = simulate(step_secs=lambda step: 0.01 if step < first + 2000 else 0.02, **options)
    assert (run.evaluated_at, run.ended_at <= 100) == ([first, run.result.step], True)


@pytest.mark.parametrize("end", [{"max_steps": 5, "time_budget": 9}, {"total_time_budget": 9}])
def test_a_finished_run_with_no_metrics_is_evaluated_when_called_again(end):
    first = simulate(eval_secs=20, **end).result
    assert (first.finished, list(first.metrics)) == (True, ["loss"])
    again = simulate(eval_secs=1, **end)
    assert (again.loop_sizes, again.result.metrics["val_loss"]) == ([], 0.5)
    before = contents()
    assert (simulate(eval_secs=1, **end).result.metrics, contents()) == (
        again.result.metrics,
        before,
    )


def test_validation_data_that_is_used_up_never_repeats_an_old_score():
    class Once(Device):
        def evaluate(self, first, count):
            return budget.Loop(0, exhausted=True) if self.step else super().evaluate(first, count)

    with pytest.raises(UsageError, match="empty on being read again"):
        simulate(device=Once, eval_secs=0.1, max_steps=5)
    assert summary()["saved_step"] == 5


@pytest.mark.parametrize("cause", ["step", "hook", "launch", "close"])
def test_the_first_error_is_raised_and_every_hook_cleans_up(cause, caplog):
    def fail(where):
        if where == cause:
            raise KeyError(cause)
        return 1

    first, noisy, tidy, cleaned = Hook("first"), Hook("noisy"), Hook("tidy"), []
    first.before_launch = lambda engine: fail("launch")
    first.after_loop = lambda engine: fail("hook")
    first.after_stage = lambda engine: fail("close")
    noisy.after_launch = lambda engine: 1 / 0
    tidy.after_launch = cleaned.append
    with pytest.raises(KeyError, match=cause):
        simulate(hooks=[first, noisy, tidy], step_secs=lambda _: fail("step"), max_steps=3)
    assert (len(cleaned), "ZeroDivisionError" in caplog.text) == (1, True)


def test_a_hook_that_waits_for_a_score_gets_evaluations_or_a_refusal():
    hook, called = Hook(trigger=budget.MaxScore(0.015)), []
    hook.after_train_iter = lambda engine: called.append(engine.iter)
    simulate(hooks=[hook], epoch=10, eval_secs=0.1, max_steps=23)
    assert called == [20, 21, 22]
    with pytest.raises(UsageError, match="needs validation data"):
        simulate(hooks=[hook], epoch=10, max_steps=23, model_dir="other")


@pytest.mark.parametrize("batches", [1, 2, 3, 20])
def test_a_machine_that_slows_down_keeps_the_time_for_a_few_large_batches(batches):
    class Slowing(Device):
        def __init__(self, clock, **options):
            super().__init__(clock, **options)
            self.validation_steps = batches

        def evaluate(self, first, count):
            done = min(count, batches - first)
            self.clock.advance(done * 6 / batches * slowdown(self.step))
            return budget.Loop(done, {"loss": 0.5}, exhausted=first + done == batches)

    def slowdown(step):
        return 1 if step < 2000 else 1.6

    options = {"device": Slowing, "eval_secs": 6, "time_budget": 100}
    run = simulate(step_secs=lambda step: 0.01 * slowdown(step), **options)
    assert column("run/evals.csv", "step") == [run.result.step]
    assert 96 < run.clock.now() < 100


def test_a_request_for_a_checkpoint_outlasts_a_new_plan():
    """The slow steps make the job expect a slow evaluation. It times one, and trains on."""

    class Asks(Hook):
        def after_loop(self, engine):
            if engine.time_to_train < 0.05:
                asked.append(engine.iter)
                engine.request_checkpoint()

    asked = []
    options = {"eval_secs": 5, "time_budget": 100, "hooks": [Asks()]}
    run = simulate(step_secs=lambda step: 0.01 if step < 2000 else 0.03, **options)
    assert asked[0] < run.result.step
    assert run.saved_at == asked
    assert column("run/evals.csv", "step") == [run.result.step]


@pytest.mark.parametrize(
    ("method", "answer", "expected"),
    [
        ("evaluate", {"loss": 1}, "a budget.Loop"),
        ("train", None, "a budget.Loop"),
        ("train", budget.Loop(1, {"loss": "low"}), "a dictionary of numbers"),
        ("describe", {"loop_form": "mine", "owner": "me"}, "loop_form and accelerator_type"),
        ("settings", ["seed"], "a dictionary"),
        ("caveats", "It cannot repeat.", "a list of sentences"),
    ],
)
def test_a_runner_that_answers_otherwise_is_told_what_is_expected(method, answer, expected):
    def wrong(*_):
        return answer

    wrong.__name__ = method
    with pytest.raises(UsageError, match=rf"{method}\(\): expected .*{expected}"):
        simulate(device=type("Wrong", (Device,), {method: wrong}), eval_secs=1, max_steps=3)


@pytest.mark.parametrize("runner", [Device, lambda steps: None, None])
def test_an_engine_takes_only_a_runner(runner):
    with pytest.raises(UsageError, match=r"expected an instance of budget\.Runner"):
        budget.Engine(runner)


def test_calls_that_overlap_in_threads_leave_the_logger_as_it_was(monkeypatch):
    def state():
        return log.logger.level, log.logger.propagate, list(log.logger.handlers)

    def job(name, **options):
        hook = At(1, lambda engine: (inside[name].set(), may_end[name].wait()))
        simulate(model_dir=name, hooks=[hook], max_steps=2, **options)

    monkeypatch.setattr(log.logger, "propagate", False)  # As in a program that has no handler.
    inside, may_end = ({name: threading.Event() for name in "ab"} for _ in range(2))
    before, threads = state(), {}
    for name in "ab":
        threads[name] = threading.Thread(target=job, args=name, kwargs={"verbose": name == "a"})
        threads[name].start()
        inside[name].wait()
    for name in "ab":
        assert len(log.logger.handlers) == 1
        may_end[name].set()
        threads[name].join()
    assert state() == before
