"""A made-up device on a manual clock: schedules are exact, and take no time to run."""

import csv
import json
from pathlib import Path

import budget
from budget.control.host import Host


class Device(budget.Runner):
    """Its one weight is the number of steps that it has run."""

    def __init__(
        self,
        clock,
        *,
        step_secs=0.01,
        call_secs=0.0,
        compile_secs=0.0,
        save_secs=0.0,
        eval_secs=None,
        epoch=None,
        epoch_is_known=True,
        loss=None,
        score=None,
    ):
        self.clock = clock
        self.step_secs = step_secs if callable(step_secs) else lambda step: step_secs
        self.call_secs, self.compile_secs, self.save_secs = call_secs, compile_secs, save_secs
        self.eval_secs = eval_secs
        self.epoch = epoch
        self.steps_per_epoch = epoch if epoch_is_known else None
        self.validation_steps = 10
        self.loss = loss or (lambda step: 1 / step)
        self.score = score or (lambda step: step / 1000)
        self.step = 0
        self.interrupted = False
        self.loop_sizes, self.saved_at, self.resets = [], [], []

    has_epochs = property(lambda self: self.epoch is not None)
    has_validation = property(lambda self: self.eval_secs is not None)

    def train(self, steps):
        self.interrupted, done = False, 0
        compile_secs, self.compile_secs = self.compile_secs, 0.0
        self.clock.advance(self.call_secs + compile_secs)
        while done < steps and not self.interrupted:
            if self.steps_per_epoch is None and self.step == self.epoch:
                self.look_ahead()
                break
            self.clock.advance(self.step_secs(self.step))
            self.step, done = self.step + 1, done + 1
        self.loop_sizes.append(done)
        return budget.Loop(done, {"loss": self.loss(max(1, self.step))}, bool(compile_secs))

    def look_ahead(self):
        if self.step == self.epoch:
            self.steps_per_epoch = self.epoch

    def evaluate(self, first, count):
        self.interrupted, done = False, 0
        while done < count and first + done < 10 and not self.interrupted:
            secs = self.eval_secs(self.step) if callable(self.eval_secs) else self.eval_secs
            self.clock.advance(secs / 10)
            done += 1
        metrics = {"loss": 0.5, "accuracy": self.score(self.step)}
        return budget.Loop(done, metrics, exhausted=first + done == 10)

    def interrupt(self):
        self.interrupted = True

    def reset_metrics(self):
        self.resets.append(self.step)

    def save(self, folder):
        self.clock.advance(self.save_secs)
        Path(folder, "weight").write_text(str(self.step))
        if "checkpoints" in folder:
            self.saved_at.append(self.step)

    def restore(self, folder):
        self.step = int(Path(folder, "weight").read_text())

    def seek(self, step):
        return iter(())

    def restart_data(self):
        return type(self).seek is not Device.seek and super().restart_data()


DEVICE_OPTIONS = Device.__init__.__kwdefaults__.keys()


class Simulation:
    def __init__(self, *, startup_secs=0.0, device=Device, host=None, **options):
        self.clock = budget.ManualClock(wall=1_900_000_000)
        own = {name: options.pop(name) for name in DEVICE_OPTIONS if name in options}
        self.device = device(self.clock, **own)
        self.clock.advance(startup_secs)
        self.folder = Path(options.setdefault("model_dir", "run"))
        options.setdefault("checkpoint_every", "10m")  # With `auto`, schedules are hard to read.
        host = Host(started_at=0.0, **(host or {}))
        self.engine = budget.Engine(self.device, clock=self.clock, host=host, **options)

    def run(self):
        """`raised` is the `Stopped` or `DivergedError` that ended the job, if one did."""
        try:
            self.result, self.raised = self.engine.run(), None
        except (budget.Stopped, budget.DivergedError) as raised:
            self.result, self.raised = raised.result, raised
        return self

    loop_sizes = property(lambda self: self.device.loop_sizes)
    saved_at = property(lambda self: self.device.saved_at)
    ended_at = property(lambda self: self.clock.now())
    evaluated_at = property(lambda self: column(self.folder / "evals.csv", "step"))


def simulate(**options):
    return Simulation(**options).run()


def rows(path):
    if not Path(path).exists():
        return []
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(path, name, kind=int):
    return [kind(row[name]) for row in rows(path)]


def summary(folder="run"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(Path(folder, "summary.json").read_text(), parse_constant=refuse)


def contents(folder="run"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class At(budget.Hook):
    """Does something once `step` steps are done."""

    def __init__(self, step, action):
        super().__init__(f"at {step}", trigger=budget.SeveralIteration(step))
        self.step, self.action = step, action

    def after_loop(self, engine):
        if engine.iter == self.step:
            self.action(engine)


class Killed(BaseException):
    pass


def kill_at(step, **options):
    """Runs until `step`, then leaves the folder as SIGKILL would: without any closing work."""
    found = {}

    def die(engine):
        found.update(contents(engine.model_dir))
        raise Killed

    try:
        simulate(hooks=[*options.pop("hooks", []), At(step, die)], **options)
    except Killed:
        for path, content in found.items():
            Path(path).write_bytes(content)
    assert found
