"""A third back end, made as `CONTRIBUTING.md` says: least squares in NumPy.

Its forms differ only in what they cost on a manual clock, so it also serves to test their race.
"""

import contextlib
import itertools
import types

import numpy as np

import budget
import tpu
from budget.timing.clock import Clock
from tpu.backends.protocols import Backend, Program, Ran, Rival, ValidationSet
from tpu.data.batches import Rules
from tpu.data.inputs import Inputs
from tpu.data.order import Order
from tpu.data.source import Cursor
from tpu.data.stream import Stream
from tpu.options import FitOptions
from tpu.runner import TaskRunner
from tpu.state.checkpoint import State
from tpu.state.matching import Entry


class Tuples(Rules):
    def batch(self, name, data):
        return tuple(map(np.asarray, data))

    examples = batch

    def map(self, function, nest):
        return tuple(map(function, nest))

    def leaves(self, nest):
        return list(nest)


class Batches(Cursor):
    def __init__(self, batches):
        self.batches = iter(batches)

    def skip(self, count):
        return len(list(itertools.islice(self.batches, count)))

    def is_at_its_end(self):
        first = list(itertools.islice(self.batches, 1))
        self.batches = itertools.chain(first, self.batches)
        return not first

    def close(self):
        pass


class Training(Stream):
    def open(self):
        return Batches(self.next_pass())


class Held(ValidationSet):
    def __init__(self, reader):
        self.reader, self.length = reader, reader.length

    def open(self, note):
        return Batches(self.reader.read(Order(), 0, 0))


class Weights(State):
    """The weights, and then the step, the sum of the losses and their count."""

    entries = (Entry("weights", 0, "all", (6,), "float64"),)

    def __init__(self, values):
        self.values = values

    def snapshot(self):
        kept = self.values.copy()
        return lambda: np.copyto(self.values, kept)

    def weights(self):
        return [self.values[:3].copy()]

    def weights_are_finite(self):
        return np.isfinite(self.values).all()

    def checksum(self):
        return self.values.tobytes()

    def frozen(self):
        return {}

    def bytes_for_a_copy(self, entries):
        return self.values.nbytes

    def writer(self, entries, *, copies):
        kept = self.values.copy()
        return lambda folder: np.save(f"{folder}/values.npy", kept)

    def index(self, frozen):
        return {}

    def assign(self, values, folder):
        [(_, _, self.values[:])] = values


class Steps(Program):
    state, computation, traits, holds_data, first_form = None, (None, None), None, False, "graph"
    trace_secs = 0.0

    def __init__(self, backend, source):
        self.backend, self.source, self.state = backend, source, Weights(backend.values)
        self.compile_costs, self.traits = {"graph": 1.0, "fused": 2.0}, {}

    def run(self, form, cursor, count):
        backend, values, steps = self.backend, self.state.values, 0
        backend.tried.add(form)
        while steps < count and not backend.is_stopped:
            if cursor.is_at_its_end():
                return Ran(steps, ended=True)
            x, y = next(cursor.batches)
            errors, rate = x @ values[:3] - y, backend.rates.get(form, 0.01)
            values += [*(-rate * errors @ x), 1, np.mean(errors**2), 1]
            backend.spend(form)
            steps += 1
        return Ran(steps)

    def metrics(self):
        return {"loss": self.state.values[4] / max(1, self.state.values[5])}, {}

    def reset_metrics(self):
        self.state.values[4:] = 0

    def evaluation(self, data):
        losses = []

        def run(cursor, count):
            batches = list(itertools.islice(cursor.batches, count))
            losses.extend(np.mean((x @ self.state.values[:3] - y) ** 2) for x, y in batches)
            return Ran(len(batches), ended=len(batches) < count)

        def metrics():
            return {"loss": np.mean(losses)}

        return types.SimpleNamespace(
            loss=(None, None), begin=losses.clear, run=run, metrics=metrics, undo=bool
        )

    def can_race(self):
        return True

    def rivals(self, step_secs):
        yield Rival("fused", 0.0, self.backend.draws_other_numbers)

    def trial_cursor(self, form):
        return Batches(itertools.repeat(self.source.any_batch()))

    def compile(self, form, engine):
        pass

    def get_state(self):
        return {}

    def set_state(self, notes):
        pass

    def caveats(self):
        return []


class NumpyBackend(Backend):
    """`spend(form)` is called at each step. `rates` gives a form another learning rate."""

    name, self_checked_files, compile_cache_folder, accelerator_type = "numpy", (), None, None
    cluster = types.SimpleNamespace(
        count=1,
        index=0,
        many_workers=False,
        can_leave_a_loop=True,
        agree=list,
        scope=contextlib.nullcontext,
        naming_faults=contextlib.nullcontext,
    )
    trainee = types.SimpleNamespace(
        **dict.fromkeys(["is_eager", "follows_the_budget", "shaping"], False),
        **dict.fromkeys(["enter", "pace", "override_restored", "export", "load_export"], id),
        settings={},
        caveats=(),
        finalize=bool,
        scales_rate=False,
    )

    def __init__(self, spend=id, rates=(), draws_other_numbers=False):
        self.spend, self.rates, self.draws_other_numbers = spend, dict(rates), draws_other_numbers
        self.forms = {"graph": "graph", "fused": "fused"}
        self.values, self.tried, self.is_stopped = np.zeros(6), set(), False

    def source(self, first_step):
        order = self.inputs.order(0, self.cluster.agree)
        return Training(self.inputs.train, order, may_store_records=True)

    def validation_set(self, name, data):
        return Held(data)

    def program(self, source):
        return Steps(self, source)

    def read(self, folder, notes, is_a_part):
        yield Weights.entries[0], np.load(f"{folder}/values.npy")

    def set_stop(self, is_set):
        self.is_stopped = is_set

    def platform(self):
        return [np.__version__]

    def fit(self, *, validate=False, loop_form="auto", clock=None, **options):
        """An epoch has 19 steps."""
        x = np.random.default_rng(0).normal(size=(19 * 8, 3))
        data, options = (x, x.sum(axis=1)), {"model_dir": "run", **options}
        task = tpu.Task(tpu.JaxModel(None, id), data, data if validate else None, batch_size=8)
        self.inputs, clock = Inputs.of(task, Tuples()), clock or Clock()
        runner = TaskRunner(task, self, FitOptions(loop_form=loop_form), clock)
        return budget.Engine(runner, clock=clock, **options).run()
