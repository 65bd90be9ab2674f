"""A resume is the same run, or says why it is not."""

from pathlib import Path

import pytest

from budget import Hook, Runner, Stage, UsageError
from budget.runner import Checksum
from tests.simulation import Device, Simulation, column, contents, simulate, summary


def with_settings(caveats=(), **settings):
    return type("Set", (Device,), {"settings": lambda _: settings, "caveats": lambda _: caveats})


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def test_a_setting_that_differs_is_named_once_and_stays_on_record(caplog):
    simulate(device=with_settings(seed=1, sizes=(1, 2), batch=8), max_steps=10)
    same = simulate(device=with_settings(seed=1, sizes=(1, 2), batch=None, new=3), max_steps=20)
    assert (same.result.exact, same.result.changes, warnings(caplog)) == (True, [], [])
    assert "max_steps has changed: it was 10, and is now 20" in caplog.text

    for steps in (30, 40):
        result = simulate(device=with_settings(seed=2, batch=8), max_steps=steps).result
    assert result.changes == warnings(caplog)
    assert result.changes == ["At step 20, seed has changed: it was 1, and is now 2."]
    assert (result.exact, result.options["seed"], result.options["max_steps"]) == (False, 2, 40)


def test_a_caveat_is_said_before_the_first_step_of_each_job_and_kept_once(caplog):
    for steps in (1, 2):
        caplog.clear()
        result = simulate(device=with_settings(["It cannot repeat."]), max_steps=steps).result
        assert caplog.text.index("It cannot repeat.") < caplog.text.index("next_steps")
    assert (result.exact, result.changes) == (False, ["It cannot repeat."])


def test_a_run_that_follows_the_clock_is_not_exact():
    assert simulate(stages=[Stage(share=1)], time_budget=5).result.exact is False


@pytest.mark.parametrize(
    ("stop_at", "length", "ends"),
    [(100, 5, [105, 110, 115]), (100, 80, [180, 260, 340]), (110, 4, [112, 116, 120])],
)
@pytest.mark.parametrize("end", [{"max_epochs": 8}, {"stages": [Stage(epochs=2), Stage(epochs=6)]}])
def test_epochs_stay_right_when_their_length_changes(stop_at, length, ends, end, caplog):
    options = {"eval_secs": 0.1, "eval_every": "1epoch", **end}
    simulate(epoch=20, max_steps=stop_at, **options)
    simulate(epoch=length, max_steps=ends[0], **options)
    run = simulate(epoch=length, **options)
    assert (run.evaluated_at[-3:], column("run/evals.csv", "epoch")[-3:]) == (ends, [6, 7, 8])
    assert (run.result.stop_reason, run.engine.max_iters) == ("max_epochs", ends[-1])
    assert caplog.text.count(f"it was 20 steps, and is now {length}") == 1


class Replays(Device):
    """Skips a batch in four fifths of the time of a step."""

    def seek(self, step):
        self.sought = step
        for done in range(0, step, 100):
            yield done
            self.clock.advance(0.008 * min(100, step - done))


def test_a_replay_is_announced_reports_progress_and_is_accounted_for(caplog):
    simulate(max_steps=5000)
    result = simulate(device=Replays, max_steps=5001).result
    assert "Replaying 5,000 batches" in caplog.text
    assert "Replayed 1,400 of 5,000 batches, 28.8s to go" in caplog.text
    assert (result.time_secs["restore"], result.exact) == (pytest.approx(40), True)


def test_no_run_is_stuck_in_its_replay_if_a_fresh_pass_is_a_fair_sample():
    fair = type("Fair", (Replays,), {"has_fair_passes": True})
    options = {"device": fair, "time_budget": 60, "target_loop_secs": 20, "max_steps": 10**6}
    runs = [simulate(**options) for _ in range(6)]
    assert [sum(run.loop_sizes) // 1000 for run in runs] == [5, 1, 5, 1, 5, 1]
    assert [run.device.sought for run in runs[2:4]] == [0, sum(runs[2].loop_sizes)]
    assert [run.result.exact for run in runs[1:3]] == [True, False]
    assert "began a fresh pass" in summary()["changes"][0]


@pytest.mark.parametrize(("policy", "is_fair"), [("exact", True), ("auto", False)])
def test_a_replay_that_there_is_no_time_for_is_else_refused_at_once(policy, is_fair):
    device = type("Slow", (Replays,), {"has_fair_passes": is_fair})
    simulate(max_steps=100_000, steps_per_loop=100_000, step_secs=0)
    before, run = contents(), Simulation(device=device, time_budget=600, data_resume=policy)
    with pytest.raises(UsageError, match="100,000 batches would take about 13m20s"):
        run.run()
    assert (run.ended_at < 12, contents()) == (True, before)


def test_restart_begins_a_fresh_pass_where_the_data_has_a_place():
    simulate(max_steps=500)
    assert simulate(max_steps=600, data_resume="restart").result.exact
    result = simulate(device=Replays, max_steps=700, data_resume="Restart").result
    assert (result.time_secs["restore"], result.exact) == (0, False)


def test_each_phase_of_a_start_is_named_before_it_takes_its_time(caplog):
    class Notes(Device):
        def restore(self, folder):
            seen.append(caplog.messages[-1])
            super().restore(folder)

        def seek(self, step):
            seen.append(caplog.messages[-1])
            return iter(())

        def export(self, folder):
            seen.append(caplog.messages[-1])

        prepare = verify = export

    simulate(max_steps=1)
    seen = []
    simulate(device=Notes, max_steps=2)
    first_words = [line.split()[0] for line in seen[:5]]
    assert first_words == ["Checking", "Resuming", "Opening", "Rehearsing", "Compiling."]


def test_an_earlier_stages_length_and_a_lost_hook_are_changes_and_the_last_stages_is_not():
    class Counts(Hook):
        def get_state(self):
            return 1

    simulate(stages=[Stage(steps=100), Stage(steps=9)], hooks=[Counts()], max_steps=80)
    assert simulate(stages=[Stage(steps=50), Stage(steps=20)]).result.changes == [
        "At step 80, the length of stage 1 has changed: it was 100 steps, and is now 50 steps.",
        "At step 80, hook 'Counts' is gone, with its state.",
    ]


def test_a_runner_that_cannot_seek_is_exact_only_until_it_resumes():
    forgetful = type("Forgetful", (Device,), {"seek": Runner.seek})
    first, second = (simulate(device=forgetful, max_steps=last).result for last in (5, 10))
    assert (first.exact, second.exact, "no seek()" in second.changes[0]) == (True, False, True)


@pytest.mark.parametrize("end", [{"max_steps": 10}, {"total_time_budget": 5}])
def test_a_finished_run_is_refused_as_the_result_of_other_settings(end):
    def device(seed, data, version):
        settings = {"seed": seed, "data": Checksum(data, "Other data."), "version": version}
        return type("Own", (with_settings(**settings),), {"machine_settings": ["version"]})

    first, before = simulate(device=device(1, "a", 1), **end).result, contents()
    with pytest.raises(
        UsageError, match=r"seed has changed: it was 1, and is now 2.\n  Other data"
    ):
        simulate(device=device(2, "b", 1), **end)
    assert (simulate(device=device(1, "a", 2), **end).result, contents()) == (first, before)


def test_checksums_are_compared_only_if_the_same_is_given():
    def job(last, value, given):
        return simulate(device=with_settings(a=Checksum(value, "New.", given)), max_steps=last)

    changes = [job(last, *one).result.changes for last, one in enumerate(["ax", "by", "cy"], 1)]
    assert changes == [[], [], ["New."]]


def on_validation(name, **options):
    """A job whose validation data is known only once it has been read to its end."""

    class Streams(Device):
        read = None

        def evaluate(self, first, count):
            loop = super().evaluate(first, count)
            self.read = name if loop.exhausted else self.read
            return loop

        def settings(self):
            return {"validation": Checksum(self.read, "Other validation data.")}

        def export(self, folder):
            Path(folder, "model").write_text(str(self.step))

    start = {"easy": 0.9, "hard": 0.1}[name]
    options |= {"keep_best": "accuracy", "score": lambda step: start + step / 1000}
    return simulate(device=Streams, eval_secs=5, **options).result


@pytest.mark.parametrize("every", ["10steps", "1000steps"])
def test_scores_of_two_validation_sets_are_never_compared(every):
    options = {"eval_every": every, "patience": 2}
    on_validation("easy", max_steps=20, **options)
    with pytest.raises(UsageError, match="Other validation data"):
        on_validation("hard", max_steps=20, **options)
    for last in (60, 60, 70):
        result = on_validation("hard", max_steps=last, **options)
        assert (result.best["step"], result.changes) == (last, ["Other validation data."])
    assert [path.read_text() for path in sorted(Path("run").glob("best*/model"))] == ["70", "20"]


def test_validation_data_that_is_drawn_anew_for_each_pass_is_no_change():
    class Draws(Device):
        passes = ()

        def evaluate(self, first, count):
            loop = super().evaluate(first, count)
            self.passes += (str(self.step),) * loop.exhausted
            return loop

        def settings(self):
            value, given = next(iter(self.passes), None), "varies" * (len(self.passes) > 1)
            return {"validation": Checksum(value, "Other validation data.", given)}

    assert all(simulate(device=Draws, eval_secs=5, max_steps=last).result.exact for last in (5, 9))


def test_the_settings_are_read_after_a_first_evaluation_and_at_saves_but_not_at_each_evaluation():
    class Counts(Device):
        def settings(self):
            read_at.append(self.step)
            return {"validation": Checksum("a", "Other validation data.")}

    read_at = []
    simulate(device=Counts, eval_secs=1, eval_every="10steps", max_steps=50)
    assert [step for step in read_at if step] == [10, 50]
