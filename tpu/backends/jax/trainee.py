"""What the JAX runner trains: a Keras model or a `JaxModel`, as leaves and pure steps."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from budget import Engine, Stage
from tpu.state.matching import Entry


class Trainee(Protocol):
    """The leaves are in one order, from one `build` to the next."""

    @property
    def is_eager(self) -> bool: ...

    @property
    def follows_the_budget(self) -> bool: ...

    @property
    def settings(self) -> Mapping[str, Any]:
        """What the weights depend on, as `Runner.settings` has it."""

    @property
    def caveats(self) -> Sequence[str]: ...

    @property
    def shaping(self) -> object:
        """The settings that show in its traced steps too."""

    def given_names(self) -> Mapping[int, str]:
        """Those of the leaves that have one beside their key, by index."""

    def arrays(self) -> list[Any]:
        """Those that it has before it is built, for their shardings."""

    def build(self, batch: Any) -> list[Entry]:
        """Creates whatever state is missing, given the shapes of a batch, and lists all of it."""

    def read(self) -> Iterator[Any]: ...

    def write(self, leaves: Iterable[Any]) -> None: ...

    def holding(self, leaves: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Lends the model these values."""

    def train_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]: ...

    def test_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]: ...

    def reset_metrics(self) -> None: ...

    def enter(self, stage: Stage) -> None: ...

    def pace(self, engine: Engine) -> None:
        """Says, before each loop, how much of the budget is spent."""

    def rates(self) -> dict[str, float]:
        """The learning rates, by their columns."""

    def after_restore(self, earlier_settings: Mapping[str, Any]) -> None:
        """Lets a rate that was changed in the code win over the checkpoint's."""

    def note_written(self, indices: Collection[int]) -> None:
        """Says which leaves the train step changes."""

    def finalize(self) -> bool: ...

    def export(self, folder: str) -> None: ...

    def load_export(self, folder: str) -> None: ...

    def close(self) -> None: ...
