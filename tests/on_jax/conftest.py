import keras
import pytest

import tests.two_cpus  # noqa: F401
import tpu


@pytest.fixture(autouse=True)
def one_device_and_float32():
    tpu.connect("default", seed=0, precision="float32")
    yield
    keras.distribution.set_distribution(None)


@pytest.fixture
def nnx():
    """Flax uses private parts of JAX, so for a while after each new JAX it cannot be imported."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
