"""Traces the real loops under a real `TPUStrategy` on a made-up topology. Nothing runs on it."""

import functools
import os
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
import tpu
from tests.processes import ROOT
from tests.tpu.helpers import make_data, make_model, runner_for
from tpu.backends.tensorflow import steps
from tpu.data.tfdata.cursor import Cursor
from tpu.tasks import digits, text

HOST_OPS = (
    "PyFunc",
    "Iterator",
    "Optional",
    "Print",
    "Summary",
    "Dataset",
    "String",
    "HostCompute",
)


class MadeUpResolver(tf.distribute.cluster_resolver.TPUClusterResolver):
    def get_tpu_system_metadata(self):
        host = "/job:localhost/replica:0/task:0/device:"
        devices = [
            tf.config.LogicalDevice(host + name, name[:3]) for name in ("CPU:0", "TPU:0", "TPU:1")
        ]
        return tf.tpu.experimental.TPUSystemMetadata(
            num_cores=2, num_hosts=1, num_of_cores_per_host=2, topology=None, devices=devices
        )


@functools.cache
def made_up_tpu():
    return tf.distribute.TPUStrategy(MadeUpResolver("local"))


def example(name, *arguments):
    return lambda: runpy.run_path(str(ROOT / "examples" / name))["make_task"](*arguments)


TASKS = {
    "mlp": digits.make_task,
    "cnn": lambda: digits.make_task("cnn"),
    "text": lambda: text.make_task(batch_size=8),
    "callbacks": example("tpu_callbacks.py", 60, "log.csv"),
    "own binary": example("own_binary.py"),
}


def reachable(nodes, library):
    """These nodes, and those of every function that they call."""
    for node in nodes:
        yield node
        for attribute in node.attr.values():
            for function in [attribute.func, *attribute.list.func]:
                if function.name:
                    yield from reachable(library[function.name].node_def, library)


def check_program(loop, batches, method):
    function = loop.traced(Cursor(batches))
    graph = function.graph.as_graph_def()
    library = {one.signature.name: one for one in graph.library.function}
    [outer] = [node for node in graph.node if node.op == "While"]
    body = list(reachable(library[outer.attr["body"].func.name].node_def, library))
    [metadata] = [
        node for node in reachable(graph.node, library) if node.op == "TPUReplicateMetadata"
    ]
    assert metadata in body
    assert metadata.attr["num_replicas"].i == 2

    [count] = [node for node in graph.node if node.name == "count"]
    assert count.op == "Placeholder"
    assert "count" in outer.input

    marked = [node for node in body if "_tpu_replicate" in node.attr]
    replicated = list(reachable(marked, library))
    assert any("MatMul" in node.op for node in replicated)
    assert ("CrossReplicaSum" in {node.op for node in replicated}) == (method == "train")
    assert not [node.op for node in replicated if any(word in node.op for word in HOST_OPS)]
    assert not [node for node in replicated if "_xla_outside_compilation" in node.attr]


@pytest.mark.parametrize("name", TASKS)
def test_the_replicated_step_is_inside_the_loop_and_needs_no_host(name):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    with made_up_tpu().scope():
        task = TASKS[name]()
    runner = runner_for(task, "auto", budget.ManualClock())
    reading, validation = runner.feed.source.reading, runner.validation.sets[0].data
    assert reading.is_endless
    check_program(runner.program.loop("graph"), reading.first_pass, "train")
    check_program(runner.program.evaluation(validation).loop, validation.batches, "test")


def test_an_annealed_step_counts_and_scales_on_the_tpu_itself():
    with made_up_tpu().scope():
        task = digits.make_task()
    runner = runner_for(task, "auto", budget.ManualClock(), anneal=True)
    runner.enter_stage(budget.Stage())
    loop, batches = runner.program.loop("graph"), runner.feed.source.reading.first_pass
    check_program(loop, batches, "train")
    replicated = [
        op
        for op in runner.program.step.run.graph.get_operations()
        if "_tpu_replicate" in op.node_def.attr
    ]
    assert [op.type for op in replicated].count("Minimum") >= 2


@pytest.mark.parametrize("name", ["mlp", "cnn", "text"])
def test_the_same_steps_compile_with_xla_in_bfloat16(name):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    task = TASKS[name]()
    runner, batch = runner_for(task, "xla", budget.ManualClock()), next(iter(task.train(0)))
    test_step = steps.Step(
        task.model, "test_step", runner.program.step.spec, runner.backend.cluster
    )
    for step in (runner.program.step, test_step):
        step.reset_metrics()
        step.compiled(batch)
        assert 0 < step.read_metrics()[0]["loss"] < 7
    assert task.model.layers[-2].compute_dtype == "bfloat16"


def test_shapes_that_a_tpu_cannot_take_are_explained_before_compiling():
    with made_up_tpu().scope():
        model = make_model()
    with pytest.raises(budget.UsageError, match="drop_remainder=True"):
        tpu.fit(model, make_data(), make_data(), max_steps=1)


@pytest.mark.tpu
def test_acceptance_on_a_real_tpu():
    """Set TPU_NAME for a pod, and STEP_BUDGET_DIR to a folder that all its hosts can write."""
    strategy = tpu.connect("tpu")
    root, results = os.environ.get("STEP_BUDGET_DIR", "."), []
    for folder, last in [("whole", 2000), ("broken", 700), ("broken", 2000)]:
        keras.utils.set_random_seed(0)
        with strategy.scope():
            task = digits.make_task(batch_size=8 * strategy.num_replicas_in_sync)
        result = tpu.fit(
            task.model,
            task.train,
            task.validation,
            max_steps=last,
            time_budget="10m",
            target_loop_secs=0.5,
            model_dir=f"{root}/{os.getpid()}-{folder}",
        )
        results.append(np.concatenate([weight.ravel() for weight in task.model.get_weights()]))
        assert (result.step, result.finished) == (last, True)
    assert result.metrics["val_accuracy"] > 0.9
    np.testing.assert_array_equal(results[0], results[2])
