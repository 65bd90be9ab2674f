"""`budget.Run` on NumPy. `tests/on_torch` and `tests/on_jax/test_run.py` have the frameworks."""

import collections
import contextlib
import random
import signal
import tomllib
from pathlib import Path

import numpy as np
import pytest

import budget
from budget import UsageError
from tests.processes import ROOT
from tests.simulation import At, column, contents, simulate, summary

Pair = collections.namedtuple("Pair", "first second")


def drive(state=None, data=range(5), body=lambda run, batch: None, step_secs=1, **options):
    clock = options.pop("clock", None) or budget.ManualClock()
    options = {"target_loop_secs": 4, "verbose": False, "clock": clock, **options}
    with budget.Run("run", state={} if state is None else state, **options) as run:
        for batch in run.batches(data):
            if body(run, batch) == "break":
                break
            clock.advance(step_secs)
    return run


class Passes:
    """Of unknown length, which differs from one epoch to the next."""

    def set_epoch(self, epoch):
        self.length = [3, 5, 2][epoch % 3]

    def __iter__(self):
        return iter(random.sample(range(100), self.length))


@pytest.mark.parametrize("steps_per_loop", [1, 3, 4, 99])
@pytest.mark.parametrize("stop_at", [None, 3, 4, 8])
def test_each_pass_is_an_epoch_whatever_the_loops_and_the_stops(steps_per_loop, stop_at):
    def body(run, batch):
        seen.append((run.step, run.epoch, run.ends_epoch, batch))
        if run.step + 1 == stop_at:
            signal.raise_signal(signal.SIGTERM)

    seen, options = [], {"max_epochs": 4, "eval_every": "epoch", "evaluate": lambda: {"loss": 1}}
    for _ in range(2):
        random.seed(0)
        with contextlib.suppress(budget.Stopped):
            run = drive(None, Passes(), body, steps_per_loop=steps_per_loop, **options)
    random.seed(0)
    passes = enumerate(random.sample(range(100), length) for length in (3, 5, 2, 3))
    wanted = [(epoch, one is found[-1], one) for epoch, found in passes for one in found]
    assert seen == [(step, *one) for step, one in enumerate(wanted)]
    assert column("run/evals.csv", "step") == [3, 8, 10, 13]
    assert (run.step, run.epoch, run.result.epoch, run.result.exact) == (13, 4, 4, True)


def test_loops_are_sized_to_the_target_across_epochs_and_log_their_means():
    drive(body=lambda run, _: run.log(loss=run.step, learning_rate=0.5, x=np.ones(2)), max_steps=14)
    assert column("run/loops.csv", "steps") == [1, 1, 4, 4, 4]
    assert column("run/loops.csv", "loss", float) == [0, 1, 3.5, 7.5, 11.5]
    assert set(column("run/loops.csv", "learning_rate", float)) == {0.5}


@pytest.mark.parametrize(("opening", "each", "batches"), [(0, 0.1, 30), (2, 0.01, 300), (3, 0, 1)])
def test_it_ends_in_time_and_evaluated_after_a_rehearsal_on_a_few_batches(opening, each, batches):
    def evaluate(handed):
        clock.advance(opening)
        counts.append(len([clock.advance(each) for _ in handed]))
        return {"val_loss": np.float32(2), "accuracy": 0.5}

    clock, counts = budget.ManualClock(), []
    options = {"validation": range(batches), "evaluate": evaluate, "time_budget": 60}
    result = drive(clock=clock, step_secs=0.1, **options).result
    assert (result.metrics, result.finished) == ({"val_loss": 2, "val_accuracy": 0.5}, True)
    assert 57.5 < clock.now() < 60
    assert max(counts[:-1]) <= max(1, batches // 4) and counts[-1] == batches


def test_steps_that_slow_down_alone_do_not_take_the_budget_with_them():
    def evaluate(handed):
        return {"batches": len([clock.advance(0.1) for _ in handed])}

    clock, options = budget.ManualClock(), {"validation": range(50), "time_budget": 90}
    slow = {"body": lambda run, _: clock.advance(0.4 * (run.step > 200)), "step_secs": 0.1}
    assert drive(clock=clock, evaluate=evaluate, **options, **slow).result.metrics
    assert 86 < clock.now() < 90


def drive_on_a_slowing_machine(opening, each, batches, *, factor, after, time_budget):
    """Returns the closing metrics, and when the job ended."""

    def spend(secs):
        clock.advance(secs * (factor if clock.now() > after else 1))

    def evaluate(handed):
        spend(opening)
        return {"batches": len([spend(each) for _ in handed])}

    clock = budget.ManualClock()
    options = {"validation": range(batches), "evaluate": evaluate, "time_budget": time_budget}
    run = drive(body=lambda run, _: spend(0.1), step_secs=0, clock=clock, **options)
    return run.result.metrics, clock.now()


@pytest.mark.parametrize(
    ("opening", "each", "batches"), [(0, 1, 4), (0, 0.4, 10), (3, 0.01, 100), (0, 0.04, 100)]
)
def test_a_machine_that_slows_down_keeps_the_time_for_its_evaluation(opening, each, batches):
    metrics, end = drive_on_a_slowing_machine(
        opening, each, batches, factor=1.6, after=30, time_budget=60
    )
    assert metrics == {"val_batches": batches}
    assert 57 < end < 60


def test_an_opening_that_slows_down_with_the_machine_is_not_taken_for_a_compile():
    metrics, end = drive_on_a_slowing_machine(0.3, 0.125, 40, factor=2.5, after=20, time_budget=70)
    assert metrics == {"val_batches": 40}
    assert 66 < end < 70


def test_time_is_kept_for_a_pass_that_is_slow_to_open():
    class Slow(list):
        def __iter__(self):
            clock.advance(6)
            return super().__iter__()

    for secs in range(40, 50):
        clock = budget.ManualClock()
        drive(None, Slow(range(8)), step_secs=0.5, clock=clock, time_budget=secs)
        assert clock.now() < secs


def test_a_signal_cuts_an_evaluation_short_and_the_next_job_makes_up_for_it():
    def evaluate(batches):
        for batch in batches:
            if batch == 50 and not summary()["jobs"][1:]:
                signal.raise_signal(signal.SIGTERM)
            clock.advance(0.1)
        return {"last": batch}

    options = {"validation": range(99), "evaluate": evaluate, "eval_every": "3steps"}
    with pytest.raises(budget.Stopped):
        drive(clock=(clock := budget.ManualClock()), max_steps=5, **options)
    drive(clock=(clock := budget.ManualClock()), max_steps=5, **options)
    assert column("run/evals.csv", "step") == [3, 5]
    assert column("run/evals.csv", "val_last", float) == [98, 98]


class Average:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_every_kind_of_entry_comes_back_as_the_block_is_entered():
    def fresh():
        own = {"average": Average(), "rng": np.random.default_rng(0), "python": random.Random(0)}
        tree = Pair({3: np.zeros(2), ("a", 1): np.float32(0)}, [np.array(["ab"])])
        counts = {"counts": collections.defaultdict(int), "last": collections.deque(maxlen=2)}
        return {**own, **counts, "tree": tree, "best": float("inf"), "later": None, "history": []}

    def body(run, batch):
        state["average"].total += state["rng"].random() + state["python"].random()
        state["tree"].first[3] += 1
        state["counts"][batch] += 1
        state["last"].append(b"\xff")
        state["history"].append(("\ud800", {batch}))
        state["later"] = {"x": np.arange(3, dtype="int8")}

    drive(state := fresh(), body=body, max_steps=3)
    first, state = state, fresh()
    average = state["average"]
    with budget.Run("run", state=state, max_steps=3) as run:
        assert (run.step, state["average"], average.total) == (3, average, first["average"].total)
        for name in ("rng", "python"):
            assert state[name].random() == first[name].random()
        plain = [name for name in state if name not in ("average", "rng", "python")]
        assert [repr(state[name]) for name in plain] == [repr(first[name]) for name in plain]
        assert list(run.batches(range(5))) == []
    assert np.load("run/state.npz")["tree/first/3"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("body", "step"),
    [
        (lambda run, _: "break" if run.step == 7 else run.log(loss=1), 7),
        (lambda run, _: run.log(loss=1) or (run.step == 7 and "break"), 8),
    ],
)
def test_break_finishes_the_run_with_the_steps_that_were_taken(body, step):
    result = drive(body=body, evaluate=lambda: {"loss": 1}).result
    assert (result.finished, result.saved_step, result.metrics["val_loss"]) == (True, step, 1)
    seen = []
    assert drive(body=lambda run, batch: seen.append(batch), max_steps=step + 1).result.exact
    assert seen == [step % 5]


def test_an_error_saves_nothing_and_frees_the_process():
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ZeroDivisionError):
        drive(body=lambda run, _: 1 / (run.step - 7), checkpoint_every="5steps")
    assert (summary()["saved_step"], signal.getsignal(signal.SIGTERM)) == (5, handler)
    assert drive(max_steps=9).result.jobs[-1]["first_step"] == 5


def test_the_share_of_the_steps_is_exact_and_that_of_the_time_says_that_it_is_not():
    shares = []
    result = drive(body=lambda run, _: shares.append(run.share), max_steps=7, time_budget=99).result
    assert (shares, result.exact) == ([step / 7 for step in range(7)], True)

    Path("run").rename("other")
    shares.clear()
    result = drive(
        body=lambda run, _: shares.append(run.share), time_budget=50, step_secs=0.1
    ).result
    assert shares == pytest.approx(np.linspace(0, 1, len(shares)), abs=0.04)
    assert (result.exact, drive(time_budget=50).step) == (False, result.step)


def test_hooks_stages_and_the_best_model_work_as_in_any_run():
    state, seen = {"w": np.zeros(1)}, []
    options = {"evaluate": lambda: {"loss": abs(state["w"] - 4)}, "keep_best": "val_loss"}
    stages = [budget.Stage(epochs=1), budget.Stage(steps=4, setup=lambda e: seen.append(e.iter))]
    hooks = [At(3, lambda engine: seen.append(engine.iter))]

    def body(run, batch):
        state["w"] += 1

    drive(state, body=body, stages=stages, hooks=hooks, eval_every="2steps", **options)
    assert (seen, np.load("run/best/state.npz")["w"].tolist()) == ([3, 5], [4])


def test_other_validation_data_or_training_data_is_noticed():
    def job(data, validation, steps):
        options = {"validation": validation, "evaluate": lambda batches: {"loss": sum(batches)}}
        return drive(None, data, max_steps=steps, **options).result.changes

    assert job(range(5), [1, 2], 2) == job(range(5), [1, 2], 2) == []
    with pytest.raises(UsageError, match=r"another run:\n.*validation data has changed"):
        job(range(5), [1, 3], 2)
    assert "did not give the same batch" in job(range(1, 6), [1, 2], 4)[0]


def test_data_resume_restart_begins_a_fresh_pass():
    drive(max_steps=2)
    seen = []
    run = drive(body=lambda _, batch: seen.append(batch), max_steps=4, data_resume="restart")
    assert (seen, run.result.exact) == ([0, 1], False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": [1]}, "state: expected a dictionary"),
        ({"state": {"log": [open]}}, r"state\['log'\]\[0\] cannot be saved: expected an object"),
        ({"state": {"x": np.array([None])}}, r"state\['x'\] cannot be saved"),
        ({"validation": [1]}, "evaluate: expected a function that takes the batches, got None"),
        ({"evaluate": lambda batches: {}}, "takes no argument, since there is no validation"),
        ({"evaluate": lambda: 0.5}, "expected it to return a dictionary"),
        ({"evaluate": lambda: {"name": "x"}}, "name: expected a number or an array"),
        ({"evaluate": dict, "validation": iter([1])}, "can be read again and again"),
        ({"evaluate": lambda x: {"n": len(list(x))}, "validation": []}, "validation data is empty"),
        ({"data": 7}, "batches: expected a loader, a list or another iterable"),
        ({"data": []}, "expected at least one batch in epoch 1"),
        ({"max_step": 1}, "Did you mean max_steps"),
        ({"stages": [budget.Stage(learning_rate=1)]}, "Change it in the stage's setup"),
    ],
)
def test_misuse_is_refused_before_the_first_step(options, message):
    with pytest.raises(UsageError, match=message):
        drive(body=lambda *_: pytest.fail("A step was handed out."), **options)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            {"w": {"a": np.zeros(3)}},
            r"\['w'\]\['a'\].*it was float64\[2\], and is now float64\[3\]",
        ),
        ({"w": {"a": np.zeros(2, "f")}}, r"is now float32\[2\]"),
        ({"w": {"b": np.zeros(2)}}, "it had 'a', which is gone"),
        ({"w": {"a": np.zeros(2)}, "n": 0}, "it has 'n', which is new"),
        ({"w": Average()}, r"state\['w'\] does not fit"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_nothing_changes(state, message):
    drive({"w": {"a": np.zeros(2)}}, max_steps=1)
    before = contents()
    with pytest.raises(UsageError, match=message):
        drive(state, max_steps=2)
    assert contents() == before


def test_the_folder_of_another_driver_is_refused():
    simulate(max_steps=1)
    with pytest.raises(UsageError, match=r"was not made by budget\.Run"):
        drive()


def test_an_entry_that_is_added_inside_the_block_comes_back_too():
    drive(body=lambda run, batch: run.state.update(late=batch), max_steps=3)
    assert [drive(max_steps=steps).state for steps in (4, 5)] == [{"late": 2}] * 2


def test_calls_out_of_their_place_are_refused():
    run = budget.Run("run", state={}, max_steps=2)
    for call, message in [
        (lambda: run.batches([1]), "outside the block"),
        (run.log, "outside a step"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    with pytest.raises(UsageError, match="called twice"), run:
        for _ in range(2):
            list(run.batches([1]))
    assert run.result.finished
    with pytest.raises(UsageError, match="before its loop has"), budget.Run("other", state={}):
        pass
    assert not Path("other").exists()


def test_a_generator_that_is_used_up_is_named_after_a_save():
    with pytest.raises(UsageError, match="the generator is used up after 3 batches"):
        drive(None, iter(range(3)), max_steps=9)
    assert summary()["saved_step"] == 3
    Path("run").rename("other")
    assert drive(None, iter(range(3)), max_epochs=1).result.finished


def test_the_light_distribution_is_the_full_one_less_its_frameworks(monkeypatch):
    full = {}
    monkeypatch.setattr("setuptools.setup", full.update)
    exec((ROOT / "setup.py").read_text(), {"__file__": ROOT / "setup.py"})
    core = tomllib.loads((ROOT / "packaging/core/pyproject.toml").read_text())["project"]
    needs = [one for one in full["install_requires"] if not one.startswith(("keras", "tensorflow"))]
    assert (core["version"], core["dependencies"]) == (full["version"], needs)


def test_what_training_changes_in_place_comes_back_in_place_and_nothing_else_does():
    def job(steps):
        def body(run, batch):
            own[0] += 1
            state["new"] = state["new"] + first

        own, first = [np.zeros(1)], np.ones(1)
        drive(state := {"own": own, "new": first}, body=body, max_steps=steps)
        return own[0], state["new"], first

    job(3)
    assert job(5) == (5, 6, 1)


def test_a_type_that_training_changes_and_a_history_that_is_not_finite_are_no_fault():
    def body(run, batch):
        run.state["w"] = run.state["w"] + np.ones(2)
        run.state["norms"].append(np.array(np.inf))

    for steps in (2, 4):
        run = drive({"w": np.zeros(2, "f"), "norms": []}, body=body, max_steps=steps)
    assert (run.state["w"].tolist(), len(run.state["norms"])) == ([4, 4], 4)


def test_time_is_kept_for_a_state_that_keeps_growing(monkeypatch):
    def slowly(file, tensors, notes, write=budget.own_loop.tensor_file.write):
        clock.advance(len(tensors) / 100)
        write(file, tensors, notes)

    monkeypatch.setattr(budget.own_loop.tensor_file, "write", slowly)
    clock, options = budget.ManualClock(), {"time_budget": 99, "checkpoint_every": "9999steps"}
    grow = {"body": lambda run, _: run.state["all"].append(np.zeros(1)), "step_secs": 0.1}
    assert drive({"all": []}, clock=clock, **grow, **options).step > 400
    assert clock.now() < 99


@pytest.mark.parametrize(
    "work",
    [
        lambda batches, spend: [spend(0.02) for _ in batches] + [spend(2)],
        lambda batches, spend: spend(0.04 * len([spend(0.01) for _ in batches])),
        lambda batches, spend: [spend(0.02) for _ in range(3) for _ in batches],
        lambda batches, spend: np.array([spend(0.04) for _ in batches]) == np.zeros(100),
        lambda batches, spend: spend(batches[40] / 10),
    ],
    ids=["a fixed end", "an end that grows", "three passes", "all the labels", "an index"],
)
def test_an_evaluation_is_priced_well_however_it_spends_its_time(work):
    def evaluate(batches):
        work(batches, clock.advance)
        return {"loss": 1}

    clock, options = budget.ManualClock(), {"validation": range(100), "time_budget": 40}
    assert drive(clock=clock, step_secs=0.1, evaluate=evaluate, **options).result.metrics
    assert 37 < clock.now() < 40


@pytest.mark.parametrize("steps_per_loop", [1, 99])
@pytest.mark.parametrize("bad", [3, 5])
def test_an_error_of_the_data_is_raised_after_a_save(steps_per_loop, bad):
    class Files:
        def __init__(self, bad):
            self.reads, self.bad = iter(range(99)), bad

        def __iter__(self):
            return (batch + 0 // (next(self.reads) != self.bad) for batch in range(5))

    with pytest.raises(ZeroDivisionError):
        drive(None, Files(bad), steps_per_loop=steps_per_loop)
    assert summary()["saved_step"] == bad
    seen = []
    assert drive(None, Files(None), lambda _, batch: seen.append(batch), max_steps=7).result.exact
    assert seen == [0, 1, 2, 3, 4, 0, 1][bad:]
