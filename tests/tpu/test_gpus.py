"""A machine with a GPU that cannot be used is one with a device file and nothing behind it."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import budget
import tpu
from tests.processes import run
from tests.simulation import summary
from tests.tpu.helpers import fit, make_model
from tpu.backends import gpus
from tpu.backends.tensorflow import strategy

pytestmark = pytest.mark.skipif(gpus.are_offered(), reason="this machine has a real one")

WITH_A_DEVICE_FILE = """
from tpu import train
from tpu.backends import gpus
gpus.DEVICE_FILES = "nvidia0"
train.run()
"""


def test_an_idle_gpu_is_named_below_the_frameworks_own_reason_and_flags_reach_it():
    Path("nvidia0").touch()
    flags = ["--max_steps=3", "--model_dir=run", "--loop_form=graph", "--deterministic"]
    status, log = run("-c", WITH_A_DEVICE_FILE, *flags)
    before, _, after = log.partition("This machine has a GPU, but TensorFlow finds none")
    assert status == 0 and "cuda" in before.lower() and "tensorflow[and-cuda]" in after, log
    assert summary()["input_wait_secs"] is None  # Deterministic TensorFlow reads no clock.


@pytest.mark.parametrize("hidden", ["", " -1"])
def test_a_gpu_that_the_user_has_hidden_is_not_missed(hidden, monkeypatch):
    monkeypatch.setattr(gpus, "DEVICE_FILES", __file__)
    assert gpus.are_offered()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert not gpus.are_offered()


def test_strategy_gpu_never_falls_back_to_the_cpu():
    with pytest.raises(budget.UsageError, match=r"needs a GPU.*`cuda` extra"):
        tpu.connect("GPU")


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_run_on_a_gpu_is_exact_only_with_deterministic_kernels(is_deterministic, monkeypatch):
    monkeypatch.setattr(strategy, "_gpu_count", lambda: 1)
    monkeypatch.setattr(strategy, "tensorflow_keeps_order", lambda: is_deterministic)
    assert fit(make_model(), max_steps=1, loop_form="graph").exact == is_deterministic


def test_the_last_words_of_an_import_that_dies_are_shown(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    Path("keras.py").write_text(
        "import os\nos.write(2, b'I0000 chatter\\nno AVX here')\nos.abort()"
    )
    script = "from tpu import train; train.run()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr[:11]) == (-signal.SIGABRT, b"no AVX here")
