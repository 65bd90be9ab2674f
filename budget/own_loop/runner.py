"""Joins the user's state, data and evaluation into a `Runner` with no `train`."""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from budget.errors import UsageError
from budget.frameworks import loaded
from budget.frameworks.generators import Generators
from budget.own_loop import export, tensor_file, tree
from budget.own_loop.batches import Batches, generators_of
from budget.own_loop.ddp_buckets import Buckets
from budget.own_loop.driven import DrivenRunner
from budget.own_loop.optimizers import Optimizers
from budget.own_loop.scaling import InjectedRates, TorchRates, schedule_in
from budget.own_loop.state import State, Write
from budget.own_loop.switches import Switches
from budget.own_loop.validation import Validation
from budget.pace import SET_BY_ANOTHER
from budget.runner import Loop
from budget.stages import Stage
from budget.store import headroom
from budget.store.files import Location
from budget.timing.clock import Clock

_BOOKMARK = "bookmark-{}.safetensors"
# A save is timed again once the state has grown by this factor, as at an optimizer's first step.
_GROWTH = 1.25
# A small array or a number costs a save as much as this many bytes do.
_BYTES_OF_A_PART = 20_000


class OwnRunner(DrivenRunner):
    """
    Attributes:
        step: The steps that are done.
        is_paced: Whether the loop has read a share that came from the clock.
        reads_the_factor: Whether it has read `rate_factor`.
        may_store_records: Whether `model_dir` may hold some of the data.
    """

    def __init__(
        self, entries: dict[str, Any], validation: Any, evaluate: Any, clock: Clock
    ) -> None:
        self.state = State(entries)
        super().__init__()
        self.step, self.is_paced, self.may_store_records = 0, False, False
        self.optimizers = Optimizers(flat := self.state.flat())
        self.reads_the_factor = self._has_trained = False
        self._scaled = contextlib.ExitStack()
        self._clock, self._loop_began = clock, 0
        self._generators = Generators()
        self._generators.add({tree.name_of(at): one for at, one in flat.objects.items()})
        self._validation: Validation | None = None
        if evaluate is not None or validation is not None:
            self._validation = Validation(evaluate, validation, self._aside, clock)
            self._generators.add(generators_of(validation, "validation"))
            self.validation_steps = self._validation.length
        self._place: Mapping[str, Any] | None = None
        self._bookmark: Any = None
        self._first_step = self._timed_cost = self._weigh_at = 0
        self._steps_undone: int | None = None  # By the last restore, until a step has followed it.
        self._modules: Mapping[str, Any] = {}
        self._caveats: list[str] = []

    def take_data(self, data: Iterable[Any], *, may_go_back: bool) -> None:
        if self._validation and self._validation.disturbs(data):
            raise UsageError(
                "batches: this loader keeps its place or its workers, and is the validation too. "
                "Expected a loader of its own for each."
            )
        self.batches = Batches(data, self._generators, self._clock)
        self._may_go_back = may_go_back
        self._data_settings = {"the batch size": getattr(data, "batch_size", None)}
        self._switches = Switches(flat := self.state.flat())
        self._buckets = Buckets(flat, self.cluster.size)
        if self._place is None:
            self.steps_per_epoch = self.batches.length
            if may_go_back:
                self.batches.mark_the_start()

    def require_equal_epochs(self) -> None:
        length = self.batches.length or 0
        least, most = self.agree([length, -length])
        if least != -most:
            raise UsageError(
                f"batches: an epoch has {least:,.0f} on one worker and {-most:,.0f} on another. "
                "Expected equally many, since this run counts epochs."
            )

    @property
    def steps_in_hand(self) -> int:
        """Those that the loop in hand has done."""
        return self.step - self._loop_began

    @property
    def factor(self) -> float:
        return self.present_pace.factor_after(self.steps_in_hand)

    def begin_loop(self) -> Callable[[], None] | None:
        """Returns what must come before each step, if anything must."""
        self._loop_began, self.is_interrupted, pace = self.step, False, self.present_pace
        self._injected.begin()
        self._scaled.callback(self._injected.undo)
        if not pace.anneals and pace.peak == 1:
            return None
        rates: list[Any] = [self._injected] * self._scales_injected
        if pace.anneals:  # Nothing else may set the rates, so the loop can see them scaled.
            rates += [self._of_torch] * bool(self._of_torch)
            self._scaled.callback(self._of_torch.undo)
        else:
            self._scaled.enter_context(self._of_torch.scaled_in_steps(lambda: pace.peak))

        def scale() -> None:
            factor = self.factor
            for one in rates:
                one.scale(factor)

        return scale

    @property
    def _scales_injected(self) -> bool:
        return bool(self._injected) and not self._injected.is_set_by_the_loop

    @property
    def scales_rate(self) -> bool:  # type: ignore[override]
        return bool(self._of_torch) or self._scales_injected or self.reads_the_factor

    def why_not_anneal(self) -> str | None:
        """Whether the loop reads the factor shows only with its first step."""
        name = schedule_in(self.state.flat())
        return name and f"{name} shows that a schedule sets the rate too. Take the schedule out"

    def why_not_go_back(self) -> str | None:
        if self.batches.is_read_once:
            return (
                "the batches are a generator, which cannot be read again. Give a loader, a list, "
                "or an object whose __iter__ starts over"
            )
        return None

    def skip(self, steps: int) -> Loop:
        is_an_update = self.steps_per_update == 1 and self.optimizers.updates[-1] == self.step
        self.step += (done := self.batches.skip(steps))
        if is_an_update:
            self.optimizers.updates.extend([self.step - 1, self.step])
        self.batches.look_ahead()
        self._note_the_place()
        return Loop(done, error=self.batches.error)

    def _note_the_place(self) -> None:
        batches, optimizers = self.batches, self.optimizers
        self.steps_per_epoch = batches.length
        done = 0 if batches.is_over else batches.done
        self.epoch_origin = self.step - done, batches.epoch + batches.is_over
        self.pending_steps = optimizers.pending_steps(self.step)
        self.steps_per_update = optimizers.steps_per_update

    def _require_the_factor_alone(self) -> None:
        if self._injected.is_set_by_the_loop:
            raise UsageError(SET_BY_ANOTHER.format("the loop"))
        if not self.scales_rate:
            raise UsageError(
                "anneal cannot serve: nothing uses its factor. Put a torch optimizer or the state "
                "of optax.inject_hyperparams into `state`, or multiply your rate by "
                "run.rate_factor in each step. Nothing was trained."
            )

    def end_loop(self) -> Loop:
        """Waits for the device."""
        batches, steps = self.batches, self.steps_in_hand
        for framework in loaded.frameworks():
            framework.wait(self._arrays)
        self._scaled.close()
        if steps and self.present_pace.anneals:
            self._require_the_factor_alone()
        metrics, rate = self.means.take(), self._of_torch.first or self._injected.first
        self._note_the_place()
        is_first, self._has_trained = not self._has_trained, self._has_trained or bool(steps)
        if steps and self._steps_undone is not None:
            self.state.stale.require_the_restored(self.state.flat(), self._steps_undone)
            self._steps_undone = None
        return Loop(
            steps,
            {name: value for name, value in metrics.items() if name != "learning_rate"},
            compiled=is_first,
            learning_rate=metrics.get("learning_rate", rate and rate * self.factor),
            error=batches.error,
            pause_secs=batches.open_secs,
            state_grew=self._has_grown(),
        )

    def close(self) -> None:
        """A loader's workers end at once only if no garbage collector has to find it first."""
        with contextlib.suppress(Exception):  # After an error, the state may be in any shape.
            self._scaled.close()
        for name in ("batches", "state", "optimizers", "_validation", "_of_torch", "_injected"):
            vars(self).pop(name, None)

    def _arrays(self) -> list[Any]:
        return [leaf.array for leaf in self.state.flat().leaves.values()]

    def _has_grown(self) -> bool:
        """It looks ever more seldom, since a look takes long in a large state."""
        if not (self.optimizers.take_news() or self.step >= self._weigh_at):
            return False
        self._weigh_at = self.step + (self.step - self._first_step) // 10
        return not self.agree([_cost(self.state.flat()) <= _GROWTH * self._timed_cost])[0]

    # Evaluations.

    @property
    def has_validation(self) -> bool:
        return self._validation is not None

    def evaluate(self, first: int, count: int) -> Loop:
        assert self._validation
        self.is_interrupted = False
        return self._validation.run(lambda: self.is_interrupted)

    def time_evaluation(self, secs: float) -> tuple[Loop, float]:
        def wait() -> None:
            for framework in loaded.frameworks():
                framework.wait(tuple)

        assert self._validation
        before = self._schedules()
        found = self._validation.time(secs, self.cluster, wait)
        if self._schedules() != before:
            raise UsageError(
                "evaluate has stepped a scheduler, and is expected to change nothing: it is also "
                "rehearsed, and called by the clock. Step it in a hook's after_val_epoch."
            )
        return found

    def _schedules(self) -> str:
        schedulers = self.state.flat().of_torch("scheduler").values()
        return repr([one.state_dict().get("last_epoch") for one in schedulers])

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        objects = list(self.state.flat().objects.values())
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._generators.kept(seed=self.worker_index))
            undo.callback(self.optimizers.stepped.clear)
            undo.callback(self.optimizers.strangers.clear)
            for framework in loaded.frameworks():
                undo.enter_context(framework.kept(self.state.entries, objects))
            yield

    # Checkpoints.

    def save(self, folder: str) -> None:
        self._writer(copies=False)(folder)

    def rehearse_save(self, folder: str) -> None:
        """With the checks that come before a real one."""
        self.weights_are_finite()
        self.state.flat()
        self.save(folder)

    def background_save(self) -> Write | None:
        flat = self.state.flat()
        size = flat.size + sum(one.nbytes for one in self._dense_gradients().values())
        can_copy = not flat.shards and (not self.is_chief or headroom.has_room_for(size))
        return self._writer(copies=True) if self.agree([can_copy])[0] else None

    def _writer(self, *, copies: bool) -> Write:
        self._timed_cost = _cost(self.state.flat())
        write_state = self.state.writer(self._dense_gradients(), self.cluster, copies=copies)
        bookmarks = self.cluster.gather(self._packed_bookmark())

        def write(folder: str) -> None:
            write_state(folder)
            for index, content in enumerate(bookmarks):
                if content:
                    (Location.at(folder) / _BOOKMARK.format(index)).write_privately(content)

        return write

    def _dense_gradients(self) -> dict[Any, Any]:
        return {at: x for at, x in self.optimizers.gradients().items() if not x.is_sparse}

    def _packed_bookmark(self) -> bytes:
        batches, file = self.batches, io.BytesIO()
        if batches.bookmark is not None and (
            self.may_store_records or not batches.may_hold_records
        ):
            flat = tree.Flat(batches.bookmark)
            tensors = {name: leaf.tensor for name, leaf in flat.leaves.items()}
            tensor_file.write(file, tensors, {"nodes": json.dumps(flat.nodes)})
        return file.getvalue()

    def restore(self, folder: str) -> None:
        self._bookmark = None
        if goes_back := hasattr(self, "batches"):
            self.batches.start_over()
        gradients = self.state.restore(folder, self.worker_index, goes_back=goes_back)
        self.optimizers.set_gradients(gradients)
        self._timed_cost = _cost(self.state.flat())
        if os.path.exists(path := os.path.join(folder, _BOOKMARK.format(self.worker_index))):
            file = tensor_file.Reader(path)
            self._bookmark = tree.unpacked(json.loads(file.notes["nodes"]), file.raw)

    def worker_state(self) -> Any:
        return {
            "step": self.step,
            "worker": [self.worker_index, self.cluster.size],
            "is_paced": self.is_paced,
            "modules": self._modules if self._place else self._get_modules(),
            "updates": list(self.optimizers.updates),
            "lacks_gradients": self._lacks_gradients(),
            "place": tree.packed(self._place or self.batches.get_state()),
        }

    def restore_worker_state(self, state: Any) -> None:
        self._steps_undone = abs(state["step"] - self.step)
        self.step = self._first_step = self._loop_began = state["step"]
        self.is_paced, self._modules = state["is_paced"], state["modules"]
        self.optimizers.updates.clear()
        self.optimizers.updates.extend(state["updates"])
        self.steps_per_update = self.optimizers.steps_per_update
        place = tree.unpacked(state["place"]["nodes"], state["place"]["arrays"].__getitem__)
        if state["worker"][0] != self.worker_index:  # A new one must not draw what the chief does.
            place["generators"] = [{}] * len(place["generators"])
        self._place = place
        if state["lacks_gradients"]:
            self._caveats.append(
                f"Step {self.step:,} was saved between two updates, without the gradients that are "
                "sparse or that FSDP has not yet reduced."
            )

    def _lacks_gradients(self) -> bool:
        is_hidden = self.optimizers.pending_steps(self.step) and self.state.flat().shards
        sparse = [one for one in self.optimizers.gradients().values() if one.is_sparse]
        return bool(is_hidden) or any(one.coalesce().values().any() for one in sparse)

    def _get_modules(self) -> dict[str, Any]:
        """What no `state_dict` holds of them."""
        return {"switches": self._switches.get_state(), "buckets": self._buckets.get_state()}

    def _set_modules(self) -> None:
        if (
            self.step
            and not self._has_trained
            and not self._buckets.set_state(self._modules["buckets"])
        ):
            self._caveats.append(
                "DDP cannot pack its gradients as before the resume, so their sums may round "
                "differently. See its static_graph, bucket views, sparse gradients and hooks."
            )
        self._switches.set_state(self._modules["switches"])

    def seek(self, step: int) -> Iterator[int]:
        if self._place is None:
            return
        self._set_modules()
        # Workers' passes may differ in length, and all must report alike.
        going = self.batches.go_to(self._place, self._bookmark)
        while left := -int(self.agree([-next(going, 0)])[0]):
            yield max(0, step - left)
        self._place, self.steps_per_epoch = None, self.batches.length

    def restart_data(self) -> bool:
        assert self._place
        self._set_modules()
        self.batches.restart(self._place)
        self._place = None
        return True

    @property
    def has_fair_passes(self) -> bool:
        return self.batches.is_shuffled

    def weights_are_finite(self) -> bool:
        """With `rewind`, a gradient that waits for its update counts too, unless it is scaled."""
        if not (self._may_go_back and self.optimizers.pending_steps(self.step)):
            return self.state.is_finite()
        objects = self.state.flat().objects.values()
        if any(hasattr(one, "unscale_") and one.is_enabled() for one in objects):
            return self.state.is_finite()
        waiting = self._dense_gradients().values()
        return self.state.is_finite() and all(map(loaded.named("torch").is_finite, waiting))

    def checksum(self) -> object:
        return tree.checksum(self._arrays())

    def export(self, folder: str) -> None:
        export.write(self.state.flat(), folder, is_chief=self.is_chief)

    def load_export(self, folder: str) -> None:
        """The checkpoint has brought the same weights back."""
        export.verify(self.state.flat(), folder)

    # What the run is.

    def enter_stage(self, stage: Stage) -> None:
        if stage.optimizer is not None or stage.learning_rate is not None:
            raise UsageError(
                "stages: the optimizer is your loop's own, so a stage cannot give one, or its "
                "rate. Change it in the stage's setup."
            )
        flat = self.state.flat()  # That setup may have put other optimizers into it.
        self._of_torch = TorchRates(flat.of_torch("optimizer").values())
        self._injected = InjectedRates(self.state.entries, flat)

    def settings(self) -> Mapping[str, Any]:
        own = {"the number of workers": self.cluster.size, **self._data_settings}
        return (
            own
            | self.state.rates.settings()
            | (self._validation.settings() if self._validation else {})
        )

    def caveats(self) -> Sequence[str]:
        missing = self.optimizers.what_is_missing(flat := self.state.flat())
        found = [*self._caveats, *self.state.caveats, *self.batches.caveats]
        found += [f"{one} is not in `state`, so a resume would start it afresh." for one in missing]
        found += self.state.stale.caveats(flat) if self.step > self._first_step else []
        if self.cluster.size == 1:
            return found
        return [
            x for one in self.cluster.gather(json.dumps(found).encode()) for x in json.loads(one)
        ]

    @property
    def uses_budget_share(self) -> bool:
        return self.is_paced


def _cost(flat: tree.Flat) -> int:
    return flat.size + _BYTES_OF_A_PART * (len(flat.leaves) + len(flat.values))
