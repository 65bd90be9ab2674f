"""What earlier releases left in a `model_dir` on JAX can still be resumed."""

import pytest

from tests.compatibility import stored_on_jax as stored
from tests.compatibility.folders import (
    assert_ends_as_an_unbroken_run,
    assert_same_numbers,
    unbroken,
    unpack,
)
from tests.simulation import contents


@pytest.mark.parametrize("name", stored.UNFINISHED)
def test_a_stored_run_ends_as_an_unbroken_one_and_its_records_go_on(name):
    assert_ends_as_an_unbroken_run(name, stored.UNFINISHED[name].job)


def test_a_finished_run_hands_back_its_metrics_and_weights():
    _, expected, _ = unbroken(stored.evaluated)
    before, files = unpack("format_2/jax_finished"), contents()
    result, numbers = stored.evaluated()
    assert (result.metrics, contents()) == (before["metrics"], files)
    assert_same_numbers(numbers, expected)
