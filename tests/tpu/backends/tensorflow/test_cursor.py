import gc
import queue
import threading
import time
import weakref

import pytest
import tensorflow as tf

from tests.processes import run
from tests.tpu.helpers import fit, make_data, make_model, scope
from tpu.data.tfdata import cursor


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("form", "distributed"), [("auto", False), ("fused", False), ("graph", True)]
)
def test_every_iterator_is_freed_off_the_training_thread(
    form, distributed, monkeypatch, no_collector
):
    handles, freed_on = weakref.WeakValueDictionary(), queue.SimpleQueue()
    opened = []

    def watched(items):
        iterator = iter(items)
        for handle in tf.nest.flatten(iterator, expand_composites=True):
            if handle.dtype == tf.resource and id(handle) not in handles:
                handles[id(handle)] = handle
                opened.append(weakref.finalize(handle, lambda: freed_on.put(threading.get_ident())))
        return iterator

    monkeypatch.setattr(cursor, "iter", watched, raising=False)
    for steps in (45, 50):  # The second job replays two passes, and stops inside the third.
        with scope(distributed):
            model = make_model()
        fit(model, make_data(), make_data(), max_steps=steps, loop_form=form)
    assert len(opened) > 8
    assert threading.get_ident() not in [freed_on.get(timeout=90) for _ in opened]


def test_a_rehearsal_lets_go_of_a_validation_cache_file():
    def slowly(x, y):
        tf.numpy_function(lambda: time.sleep(0.1), [], [])
        return x, y

    validation = make_data(examples=80).map(slowly).cache("./cache").prefetch(4)
    assert "val_loss" in fit(make_model(), None, validation, max_steps=1).metrics


def test_a_freeing_thread_that_terminates_at_exit_leaves_the_exit_status_alone():
    # In TensorFlow, that takes a destructor that wants the GIL at just the wrong moment.
    program = """
import atexit, ctypes, threading, time, tensorflow as tf
exiting = threading.Event()
atexit.register(lambda: (exiting.set(), time.sleep(0.5)))  # The first to register runs last.
from tpu.data.tfdata.cursor import Cursor

class Terminates:
    def __del__(self):
        exiting.wait()
        ctypes.CDLL("libstdc++.so.6")["_ZSt9terminatev"]()

cursor = Cursor(tf.data.Dataset.range(1))
cursor.items = Terminates()
cursor.close()
"""
    status, log = run("-c", program)
    assert status == 0, log
