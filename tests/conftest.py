import gc
import importlib.util
import os
import signal
from pathlib import Path

import pytest

import tests.guard.sitecustomize  # noqa: F401

ROOT = Path(__file__).parent.parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests/guard"), str(ROOT)])
if os.access("/dev/shm", os.W_OK):  # On a disk, most of a simulated job goes to syncing files.
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# A process has one Keras back end, so the tests on JAX run apart: see `make test-jax`.
collect_ignore = [] if os.environ.get("KERAS_BACKEND") == "jax" else ["on_jax"]
collect_ignore += [] if importlib.util.find_spec("lightning") else ["on_torch"]  # `make test-torch`
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under `nohup`, jobs would rightly ignore it.
os.environ["no_proxy"] = "*"  # A proxy on this machine would get past the guard.


@pytest.fixture(autouse=True)
def own_folder_and_no_scheduler(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("tpu"):
        for name in ("SLURM_JOB_ID", "SLURM_JOB_END_TIME", "TF_CONFIG", "TPU_NAME"):
            monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def short_collections():
    """Without this, each full pass walks all that TensorFlow has kept from earlier tests."""
    yield
    gc.collect()
    gc.freeze()
