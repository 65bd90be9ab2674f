"""What the machinery itself costs, in time and memory. Each part runs in a fresh process.

python -m benchmarks.costs [PART ...]
"""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from examples.two_workers import free_address


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(call: str, **environment: str) -> subprocess.Popen:
    command = [sys.executable, "-c", f"from benchmarks.costs import *; {call}"]
    return subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)


def engine(folder: str) -> None:
    """All that is not the device call itself, for each loop of half a second, with logs on."""
    import tpu
    from tpu.feed import Feed
    from tpu.tasks import digits

    calls, real = [], Feed.run

    def timed(self, steps, count):
        began, ran = time.perf_counter(), real(self, steps, count)
        calls.append((began, time.perf_counter()))
        return ran

    Feed.run = timed
    task = digits.make_task()
    options = {"target_loop_secs": 0.5, "loop_form": "fused", "time_budget": 15}
    tpu.fit(task.model, task.train, model_dir=folder, **options)
    gap = statistics.median(next_[0] - last[1] for last, next_ in itertools.pairwise(calls[5:]))
    print(f"engine: {gap * 1e6:,.0f} us a loop, {gap / 0.5:.2%} of the time")


def input_wait(folder: str) -> None:
    """What it costs to time one fetch, beside the quickest step that is fetched alone.

    Two traces of one training loop differ by more than that, so it is timed in an empty loop.
    """
    import tensorflow as tf

    import tpu
    from benchmarks.works import WORKS
    from tpu.backends.tensorflow.device_loop import Stopwatch

    count, stopwatch, batches = 20_000, Stopwatch(), iter(tf.data.Dataset.from_tensors(0).repeat())

    @tf.function
    def fetches(is_timed):
        for _ in tf.range(count):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            stopwatch.time(batches.get_next) if is_timed else batches.get_next()

    def secs(is_timed):
        began = time.perf_counter()
        fetches(is_timed)
        return (time.perf_counter() - began) / count

    cost = statistics.median(secs(True) - secs(False) for _ in range(31))
    work, options = WORKS["dense 128"], {"loop_form": "graph", "time_budget": 10, "verbose": False}
    step = tpu.fit(work.model(), work.make_data(), model_dir=folder, **options).costs["step"]
    print(f"timing a fetch: {cost * 1e6:.1f} us, {cost / step:.2%} of a {step * 1e6:.0f} us step")


def many_loops(folder: str) -> None:
    """100,000 one-step loops through `tpu.fit`."""
    import keras
    import tensorflow as tf

    import budget
    import tpu

    marks = {}

    class Mark(budget.Hook):
        def after_loop(self, engine):
            if engine.iter % 5000 == 0:
                marks[engine.iter] = time.perf_counter(), peak_megabytes()

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors(([[1.0]], [[1.0]])).repeat()
    options = {"steps_per_loop": 1, "max_steps": 100_000, "loop_form": "graph"}
    tpu.fit(model, data, hooks=[Mark()], model_dir=folder, **options)
    for loops in (10_000, 100_000):
        micros = (marks[loops][0] - marks[loops - 5000][0]) / 5000 * 1e6
        print(f"at {loops:,} loops: {micros:,.0f} us a loop, peak {marks[loops][1]:,.0f} MB")


def large_batches(folder: str, form: str | None = None) -> None:
    """Peak memory with batches of 64 MB."""
    if form is None:
        for form in ("graph", "fused", "unrolled", "auto"):
            in_new_process(f"large_batches({folder + '/' + form!r}, {form!r})").wait()
        return
    import keras
    import tensorflow as tf

    import tpu

    model = keras.Sequential([keras.Input((4096,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.counter().map(
        lambda i: (tf.fill([4096, 4096], tf.cast(i, tf.float32) * 1e-6), tf.ones([4096, 1]))
    )
    tpu.fit(model, data, max_steps=40, loop_form=form, model_dir=folder, verbose=False)
    print(f"64 MB batches, {form}: peak {peak_megabytes():,.0f} MB")


def imports(folder: str) -> None:
    """Our import, and our set-up until the model is first touched, on top of TensorFlow's."""
    from tensorflow import data

    import keras  # isort: skip

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    batches = data.Dataset.from_tensors(([[1.0]], [[1.0]]))
    began = time.perf_counter()
    import tpu

    fit, imported = tpu.fit, time.perf_counter()
    spent = fit(model, batches, max_steps=1, model_dir=folder, verbose=False).time_secs
    ours = spent["checkpoint"] + spent["other"]
    print(
        f"import: {imported - began:.2f} s; set-up and first trace: {spent['startup']:.2f} s; "
        f"rehearsing, saving and exporting: {ours:.2f} s"
    )


def agreeing(folder: str, index: int | None = None) -> None:
    """One agreement among two workers, and among four, on the loopback interface."""
    if index is None:
        for count in (2, 4):
            cluster = {"worker": [free_address() for _ in range(count)]}
            configs = [
                {"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(count)
            ]
            workers = [
                in_new_process(f"agreeing('', {i})", TF_CONFIG=json.dumps(config))
                for i, config in enumerate(configs)
            ]
            for worker in workers:
                worker.wait()
        return
    import tpu
    from tpu.backends.tensorflow.replicas import Replicas

    replicas, secs = Replicas(tpu.connect()), []
    for _ in range(300):
        began = time.perf_counter()
        replicas.agree([index])
        secs.append(time.perf_counter() - began)
    if index == 0:
        print(f"agreeing among {replicas.count}: {statistics.median(secs) * 1e3:.1f} ms")


def report(folder: str) -> None:
    """`step-budget-report --plot` on a log of a million rows."""
    from budget.report.command import main

    with open(Path(folder, "loops.csv"), "w") as file:
        file.write("step,epoch,steps,loop_secs,target_secs,step_secs,mean_step_secs,std_step_secs,")
        file.write("next_steps,cut_by,compiled,elapsed_secs,learning_rate,loss,accuracy\n")
        for row in range(1, 10**6 + 1):
            secs = 0.95 + row * 7919 % 1000 / 1e4
            file.write(f"{row * 100},{row // 50},100,{secs:.9f},1,{secs / 100:.9f},0.0100012345,")
            file.write(
                f"0.000123456789,100,,0,{row * 1.06:.2f},0.001,{row**-0.5:.9f},0.912345678\n"
            )
    began, terminal = time.perf_counter(), sys.stdout
    with open(os.devnull, "w") as sys.stdout:
        status = main([folder, f"--plot={folder}/run.png"])
    sys.stdout, secs = terminal, time.perf_counter() - began
    print(f"report: status {status}, {secs:.1f} s, peak {peak_megabytes():,.0f} MB")


if __name__ == "__main__":
    for part in sys.argv[1:] or (
        "imports",
        "engine",
        "input_wait",
        "report",
        "agreeing",
        "large_batches",
        "many_loops",
    ):
        with tempfile.TemporaryDirectory() as scratch:
            if in_new_process(f"{part}({scratch!r})").wait():
                sys.exit(f"{part} failed.")
