"""The other processes of a run, as `TF_CONFIG` lists them for either back end."""

from __future__ import annotations

import os
from typing import NamedTuple

from budget.errors import UsageError, shown
from budget.store.formats import parse


class Workers(NamedTuple):
    """Their addresses, the chief's first, and which of them this process is."""

    addresses: list[str]
    own: int


def listed() -> Workers:
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = parse(text)
        jobs = config.get("cluster", {})
        addresses = [*jobs.get("chief", []), *jobs.get("worker", [])]
        if len(addresses) < 2:
            return Workers(addresses, 0)
        own = jobs[config["task"]["type"]][int(config["task"]["index"])]
        return Workers(addresses, addresses.index(own) if own in addresses else 0)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(
            'TF_CONFIG: expected JSON such as {"cluster": {"worker": ["a:2222", "b:2222"]}, '
            f'"task": {{"type": "worker", "index": 0}}}}, got {shown(text)}.'
        ) from None


def lost(error: Exception) -> UsageError:
    return UsageError(
        f"Lost contact with another worker ({type(error).__name__}). Start all "
        "workers again with the same command, to resume from the last checkpoint."
    )
