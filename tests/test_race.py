"""What `auto` tries and takes on any back end, with a manual clock."""

import pytest

import budget
from budget.timing.spacing import Spacing
from tests.numpy_backend import NumpyBackend

# An end that `auto` cannot see coming, so that every trial seems to pay.
UNSEEN_END = budget.MaxIteration(2)


def race(graph=0.01, fused=0.001, limits=(), **traits):
    """A form's step takes so many seconds, or what a function of the time says."""
    clock = budget.ManualClock()
    began, costs = clock.now(), {"graph": graph, "fused": fused}

    def spend(form):
        clock.advance(costs[form](clock.now() - began) if callable(costs[form]) else costs[form])

    backend = NumpyBackend(spend, **traits)
    return backend.fit(clock=clock, **{"stop_when": UNSEEN_END, **dict(limits)}), backend


@pytest.mark.parametrize(("fused", "form"), [(0.009, "fused"), (0.0099, "graph"), (0.02, "graph")])
def test_only_a_clear_gain_is_taken_and_trials_leave_no_trace(fused, form):
    result, backend = race(fused=fused)
    (named := NumpyBackend()).fit(max_steps=2, loop_form=form, model_dir="named")
    assert (result.loop_form, backend.tried) == (form, {"graph", "fused"})
    assert backend.values[:4].tolist() == named.values[:4].tolist()


def test_a_form_whose_weights_disagree_is_not_taken():
    result, backend = race(rates={"fused": 0.011})
    assert (result.loop_form, "fused" in backend.tried) == ("graph", True)


def test_a_form_that_draws_other_numbers_is_advertised_but_not_taken(caplog):
    assert race(fused=0.005, draws_other_numbers=True)[0].loop_form == "graph"
    assert "jit_compile=True would make it 2.0 x as fast" in caplog.text


def test_a_form_that_fails_is_passed_over():
    assert race(fused=lambda secs: 1 / 0)[0].loop_form == "graph"


def test_a_few_moments_in_which_the_machine_is_faster_do_not_mislead_it():
    result, _ = race(graph=lambda secs: 5e-4 if 0.2 < secs < 0.4 else 1.2e-3, fused=1e-3)
    assert result.loop_form == "fused"


def test_no_step_is_timed_that_would_leave_no_time_to_train():
    result, _ = race(graph=30, limits={"time_budget": 75, "stop_when": None})
    assert result.step == 1 and result.elapsed_secs <= 75


@pytest.mark.parametrize(
    ("limits", "is_tried"),
    [
        ({"max_steps": 500}, False),  # A tenth of its 5 s is less than a trial takes.
        ({"max_steps": 5000}, True),
        ({"time_budget": 7}, False),
        ({"time_budget": 7, "total_time_budget": 3600}, True),  # Later jobs gain too.
        ({"time_budget": 2.8, "total_time_budget": 3600}, False),  # It would use up this one.
    ],
)
def test_a_trial_is_judged_by_the_whole_run(limits, is_tried):
    assert ("fused" in race(limits=limits)[1].tried) == is_tried


def test_a_run_whose_jobs_die_young_leaves_the_trials_out(monkeypatch):
    monkeypatch.setattr(Spacing, "expected_life", lambda self, now: 2.8)
    assert race()[1].tried == {"graph"}
