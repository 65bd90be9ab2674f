"""A Keras model as the runner's `Trainee`, on any back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from budget import Stage
from budget.pace import Pace
from tpu.keras import export
from tpu.keras.inputs import KerasRules
from tpu.keras.settings import Settings
from tpu.keras.stages import Stages
from tpu.options import FitOptions
from tpu.task import Task


class KerasTrainee:
    def __init__(self, task: Task, options: FitOptions) -> None:
        self.model, self._callbacks = task.model, task.callbacks
        self._settings = Settings(task)
        self.stages = Stages(task.model, task.stages, options)
        self.rules = KerasRules(task)
        self._exporter = export.Exporter(task.model, options.export)

    @property
    def is_eager(self) -> bool:
        return bool(self.model.run_eagerly)

    @property
    def follows_the_budget(self) -> bool:
        return self.stages.follow_the_budget

    @property
    def settings(self) -> Mapping[str, Any]:
        return self._settings.values

    @property
    def shaping(self) -> object:
        return self._settings.shaping, self.rules.class_weight

    @property
    def caveats(self) -> Sequence[str]:
        return self._settings.caveats

    def enter(self, stage: Stage) -> None:
        self.stages.enter(stage)

    @property
    def scales_rate(self) -> bool:
        return True

    def why_not_anneal(self) -> str | None:
        return self.stages.why_not_anneal(self._callbacks)

    def own_rates(self) -> list[float]:
        return self.stages.pacing.own_rates() if self.stages.pacing else []

    def pace(self, pace: Pace) -> None:
        if self.stages.pacing:
            self.stages.pacing.set(pace)

    def override_restored(self, earlier: Mapping[str, Any] | None) -> None:
        self._settings.override_restored(earlier, self.stages.entered)

    def finalize(self) -> bool:
        return export.finalize(self.model, self._callbacks)

    def export(self, folder: str) -> None:
        self._exporter.write(folder)

    def load_export(self, folder: str) -> None:
        self._exporter.load_weights(folder)

    def close(self) -> None:
        self.stages.close()
        self._settings.note_the_end()
