import dataclasses
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import budget
import tpu
from tests.processes import ROOT, run
from tests.simulation import column, summary
from tests.tpu.helpers import X, Y, fit, make_data, make_model, scope, unknown_length
from tpu.tasks import digits, text


def test_a_run_with_only_a_budget_returns_its_summary_and_leaves_its_files(clock):
    result = tpu.fit(
        make_model(), make_data().repeat(), make_data(), time_budget="8s", loop_form="graph"
    )
    assert 7.4 < clock.now() <= 8
    assert dataclasses.asdict(result) == summary(result.model_dir)
    assert (result.stop_reason, result.finished, result.saved_step) == (
        "time_budget",
        True,
        result.step,
    )
    assert result.model_dir.startswith("runs/")
    assert keras.saving.load_model(f"{result.model_dir}/model.keras")(X).shape == (156, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": keras.Sequential([keras.layers.Dense(1)])}, "not compiled"),
        ({"train": lambda step: (X, Y)}, "expected it to return batches, got tuple"),
        ({"train": make_data().unbatch()}, "got single examples"),
        ({"train": make_data().take(0)}, "train: the dataset is empty"),
        ({"train": make_data().filter(lambda *_: False)}, "train: the dataset is empty"),
        ({"train": make_data().filter(lambda *_: False), "loop_form": "graph"}, "is empty"),
        ({"validation": make_data().filter(lambda *_: False)}, "validation data is empty"),
        ({"validation": make_data().repeat()}, "endless"),
        (
            {"train": make_data().repeat(), "callbacks": [keras.callbacks.EarlyStopping()]},
            "steps_per_epoch",
        ),
        ({"hooks": [keras.callbacks.History()]}, "expected Hook instances"),
        ({"seed": 1}, r"tpu\.connect"),
        ({"time_budget": "1:30"}, "could mean"),
        ({"time_budget": 1e-6}, "start-up took"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(arguments, message):
    with pytest.raises(budget.UsageError, match=message):
        fit(**{"model": make_model(), "max_steps": 1, **arguments})
    assert not Path("run").exists()


def test_a_broken_validation_set_fails_before_the_first_step():
    model = make_model()
    with pytest.raises(ValueError, match="incompatible"):
        fit(model, validation=make_data().map(lambda x, y: (x[:, :3], y)), max_steps=10**9)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("whole", [False, True])
def test_a_batch_that_replicas_cannot_share_is_explained(whole):
    with (
        scope(True),
        pytest.raises(budget.UsageError, match="2 replicas cannot share a batch of 7"),
    ):
        fit(make_model(), make_data().unbatch().batch(7, drop_remainder=whole), max_steps=1)


def test_val_iter_hooks_see_each_batch_of_a_set_of_unknown_length_once():
    class Count(budget.Hook):
        seen = ()

        def before_val_iter(self, engine):
            self.seen += (self.last_iter_in_epoch(engine),)

    fit(
        make_model(),
        validation=unknown_length(make_data(examples=24)),
        eval_every="2steps",
        max_steps=2,
        hooks=[count := Count()],
    )
    assert count.seen == (False, False, True)


def test_tensorboard_reads_the_scalars_back_without_the_steps_that_were_lost():
    fit(make_model(), steps_per_loop=10, max_steps=30, checkpoint_every="10steps")
    tf.io.gfile.rmtree(str(sorted(Path("run/checkpoints").iterdir())[-1]))
    result = fit(make_model(), validation=make_data(), steps_per_loop=10, max_steps=40)
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == [10, 20, 30, 40]
    for name in ("loss", "accuracy", "learning_rate"):
        logged = column("run/loops.csv", name, float)
        assert [event.value for event in events.Scalars(name)] == pytest.approx(logged)
    assert events.Scalars("val_loss")[0].value == pytest.approx(result.metrics["val_loss"])
    assert events.Scalars("step_secs")[-1].value == pytest.approx(
        column("run/loops.csv", "step_secs", float)[-1]
    )


def test_a_profile_covers_exactly_its_steps(monkeypatch):
    model, marks = make_model(), []
    for name in ("start", "stop"):
        real = getattr(tf.profiler.experimental, name)
        monkeypatch.setattr(
            tf.profiler.experimental,
            name,
            lambda *a, real=real, **k: (
                marks.append(int(model.optimizer.iterations)),
                real(*a, **k),
            ),
        )
    fit(model, steps_per_loop=50, max_steps=60, profile_steps="13:17")
    assert marks == [13, 17]
    assert len(list(Path("run/tensorboard").rglob("*.xplane.pb"))) == 1


@pytest.mark.parametrize("make_task", [digits.make_task, text.make_task])
def test_the_built_in_data_starts_at_any_step(make_task):
    task = make_task()
    skipped, sought = task.train(0).skip(88).take(4), task.train(88).take(4)
    assert len(expected := [x.tolist() for x, _ in skipped.as_numpy_iterator()]) == 4
    assert [x.tolist() for x, _ in sought.as_numpy_iterator()] == expected


def test_an_epoch_of_digits_holds_every_example_once():
    task, ((images, _), (held_out, _)) = digits.make_task(), digits.load()
    epoch = np.concatenate([x for x, _ in task.train(45).take(task.steps_per_epoch)])
    assert (len(images), len(held_out)) == (1437, 360)
    assert sorted(epoch.tolist()) == sorted(images.tolist())


def test_a_text_reads_the_same_however_it_was_saved():
    clean = "naïve 日本語 текст\n" * 20
    Path("a.txt").write_bytes(("\ufeff" + clean.replace("\n", "\r\n")).encode())
    assert text.load("a.txt").tobytes() == clean.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"short", "has 5 bytes"),
        (b"\xff" * 99, "not UTF-8"),
        (2**29, "256 MiB"),
    ],
)
def test_a_bad_text_names_its_cause(content, message):
    if content is not None:
        with open("a.txt", "wb") as file:
            file.truncate(content) if isinstance(content, int) else file.write(content)
    with pytest.raises(budget.UsageError, match=message):
        text.load("a.txt")


def test_only_three_files_reach_into_a_private_module_of_a_framework():
    sources = [path for name in ("budget", "tpu") for path in (ROOT / name).rglob("*.py")]
    private = re.compile(r"keras\.src|tensorflow\.python")
    assert len(sources) > 50
    assert {path.stem for path in sources if private.search(path.read_text())} == {
        "cloud",
        "replicas",
        "startup",
    }


def test_the_front_doors_import_no_framework():
    program = "import sys, tpu; tpu.fit, tpu.Task, tpu.connect; print(*sys.modules)"
    status, log = run("-c", program)
    assert (status, {"keras", "tensorflow", "tpu"} & set(log.split())) == (0, {"tpu"})
