"""Readers for the values of options, whether typed as flags or passed from Python.

Each takes what was received and returns the clean value, or raises a `UsageError` to which the
caller adds the option's name.
"""

from __future__ import annotations

import dataclasses
import decimal
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping

from budget.errors import UsageError, shown
from budget.timing.durations import MAX_CHARACTERS, parse_duration
from budget.triggers import Auto, EveryEpoch, EverySeconds, Or, SeveralIteration, Trigger

MAX_COUNT = 10**15
OFF = "off"
_QUOTES = "\"'\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_LOWER = (
    "loss error err mae mse rmse mape msle crossentropy perplexity ppl hinge divergence poisson "
    "logcosh false wer cer"
)
_HIGHER = (
    "acc accuracy auc precision recall f1 fbeta iou dice r2 bleu rouge similarity sensitivity "
    "specificity correlation true"
)
_SIGNS = {**dict.fromkeys(_LOWER.split(), 1), **dict.fromkeys(_HIGHER.split(), -1)}


def whole_number(minimum: int, maximum: int = MAX_COUNT) -> Callable[[object], int]:
    """A reader of whole numbers, which may be written as `100000`, `100_000` or `1e5`."""

    def read(value: object) -> int:
        if re.fullmatch(r"\s*[1-9]\d{0,2}\.\d{3}\s*", text := str(value)):
            whole = text.strip().replace(".", "")
            raise UsageError(
                f"{shown(value)} could mean {float(text):g} or {whole}. Write it with no point."
            )
        try:
            number = decimal.Decimal(text)
            if minimum <= number <= maximum and number == int(number):
                return int(number)
        except (decimal.InvalidOperation, ValueError):
            pass
        raise UsageError(
            f"expected a whole number from {minimum} to {maximum:,}, got {shown(value)}."
        )

    return read


def finite_number(value: object) -> float:
    try:
        if math.isfinite(number := float(str(value))):
            return number
    except ValueError:
        pass
    raise UsageError(f"expected a finite number such as 0.95, got {shown(value)}.")


def one_of(*choices: str) -> Callable[[object], str]:
    """A reader of one word out of `choices`, in any letter case."""

    def read(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise UsageError(f"expected one of {', '.join(choices)}, got {shown(value)}.")
        return word

    return read


def yes_or_no(value: object) -> bool:
    return one_of("true", "yes", "1", "false", "no", "0")(value) in ("true", "yes", "1")


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"expected some text, got {shown(value)}.")
    return value.strip()


def path(value: object) -> str:
    """A path or URL. No shell expands a `~` that follows `--flag=`, so this does."""
    name = text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if name[0] in _QUOTES:  # A shell leaves curly ones in, and the run would start afresh.
        raise UsageError(f"expected a path with no quote at its start, got {shown(name)}.")
    return os.path.expanduser(name)


def step_range(value: object) -> tuple[int, int]:
    """`A:B`, or a pair: from when A steps are done until B are."""
    parts = value if isinstance(value, tuple | list) else str(value).split(":")
    if len(parts) == 2:
        first, last = map(whole_number(0), parts)
        if first < last:
            return first, last
    raise UsageError(f"expected A:B with A below B, such as 100:120, got {shown(value)}.")


def folder_or_off(value: object) -> str:
    return OFF if value is False or str(value).strip().lower() == OFF else path(value)


def interval_or_auto(value: object) -> Trigger:
    return Auto() if isinstance(value, str) and value.strip().lower() == "auto" else interval(value)


def interval(value: object) -> Trigger:
    """A trigger, or text for one: `500steps`, `2epochs`, `10m`, or several with commas."""
    if isinstance(value, Trigger):
        return value
    expected = UsageError(
        f"expected 500steps, 2epochs, 10m, or several with commas, got {shown(value)}."
    )
    if not isinstance(value, str) or len(value) > MAX_CHARACTERS:
        raise expected
    triggers: list[Trigger] = []
    for part in filter(None, (part.strip() for part in value.lower().split(","))):
        if counted := re.fullmatch(r"([\d_.e+-]*?)\s*(step|epoch)s?", part):
            kind = SeveralIteration if counted[2] == "step" else EveryEpoch
            triggers.append(kind(whole_number(1)(counted[1] or 1)))
        elif re.fullmatch(r"[\d.]+", part):
            raise UsageError(
                f"{shown(part)} in {shown(value)} has no unit. "
                f"Write {part}steps, {part}epochs or {part}s."
            )
        else:
            try:
                triggers.append(EverySeconds(parse_duration(part)))
            except UsageError:
                raise expected from None
    if not triggers:
        raise expected
    return Or(*triggers) if len(triggers) > 1 else triggers[0]


@dataclasses.dataclass(frozen=True)
class Goal:
    metric: str
    is_maximized: bool

    # The badness of NaN. It is finite, so that infinity can stand for no score at all.
    WORST = 1e300

    @classmethod
    def read(cls, value: object) -> Goal:
        """From text such as `val_loss` or `val_score:max`."""
        if isinstance(value, Goal):
            return value
        name = text(value)
        if given := re.fullmatch(r"(.+?)\s*:\s*(min|max)", name, re.IGNORECASE):
            return cls(given[1], given[2].lower() == "max")
        # The last word counts, since earlier ones may name a validation set or an output.
        signs = [_SIGNS[word] for word in re.split(r"[\W_]+", name.lower()) if word in _SIGNS]
        if not signs or ":" in name:
            metric = name.partition(":")[0]
            raise UsageError(
                f"cannot tell whether {shown(name)} should be low or high. "
                f"Write {shown(metric + ':min')} or {shown(metric + ':max')}."
            )
        return cls(name, signs[-1] < 0)

    def __str__(self) -> str:
        return f"{self.metric}:{'max' if self.is_maximized else 'min'}"

    def find(self, names: Iterable[str]) -> str | None:
        """The name that is meant, which may differ in letter case or by `val_`."""
        by_case = {name.lower(): name for name in names}
        return by_case.get(f"val_{self.metric.lower()}") or by_case.get(self.metric.lower())

    def badness(self, metrics: Mapping[str, float | None]) -> float | None:
        """Lower is better, and NaN is the worst. None if the metric is not there."""
        if (name := self.find(metrics)) is None:
            return None
        value = metrics[name]
        if value is None or math.isnan(value):
            return self.WORST
        return min(self.WORST, -value if self.is_maximized else value)
