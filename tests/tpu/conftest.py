import keras
import pytest

import tests.two_cpus  # noqa: F401
from tests.clock import manual_clock
from tpu.backends.tensorflow.program import TensorFlowProgram


@pytest.fixture(autouse=True)
def float32():
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture
def clock(monkeypatch):
    return manual_clock(monkeypatch, TensorFlowProgram)
