"""What lets one release open another's files."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

from budget.errors import UsageError

# It rises only when an earlier release would misread what is stored. A new field needs no rise.
FORMAT_VERSION = 3

_Value = TypeVar("_Value")


def require_known_version(version: object, url: str) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{url!r} has format version {version}, and this step-budget reads versions up to "
            f"{FORMAT_VERSION}. Upgrade step-budget. Nothing was changed."
        )


def parse(content: bytes | str) -> Any:
    """JSON that may be damaged. Whatever is wrong with it is a `ValueError`."""
    try:
        document = json.loads(content)
        strict(document)  # What is too deep for this is too deep for whoever reads it next.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return document


def from_stored(kind: type[_Value], document: Mapping[str, Any]) -> _Value:
    """A dataclass from JSON. A field that is missing gets its default, and others are left out."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in document.items() if name in known})


def strict(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity, so null stands for them."""
    if isinstance(value, Mapping):
        return {name: strict(one) for name, one in value.items()}
    if isinstance(value, list):
        return [strict(one) for one in value]
    return None if isinstance(value, numbers.Real) and not math.isfinite(value) else value
