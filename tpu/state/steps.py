from __future__ import annotations

import zlib

from budget.runner import Checksum

OF_THE_MACHINE = ("jit_compile", "replicas", "jax version", "keras version", "tensorflow version")


def checksum(text: str) -> str:
    return f"#{zlib.crc32(text.encode()):08x}"


def of_the_steps(
    training: tuple[str | None, object], loss: tuple[str | None, object], *given: object
) -> dict[str, Checksum]:
    """The checksums of the train step and of the validation loss, each with its batch's shapes.

    They are compared only if all that is `given` is the same: a change there has its own name.
    """
    changes = {
        "the train step": (training, "its operations or constants differ from the last job's"),
        "the validation loss": (
            loss,
            "it is computed otherwise, and not compared with earlier ones",
        ),
    }
    return {
        name: Checksum(
            value, f"{name.capitalize()} has changed: {how}.", checksum(repr((shapes, given)))
        )
        for name, ((value, shapes), how) in changes.items()
    }
