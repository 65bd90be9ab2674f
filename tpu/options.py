"""The options that Keras and its back end add to the engine's."""

from __future__ import annotations

import dataclasses

from budget.errors import UsageError
from budget.options import values
from budget.options.config import Config, Options, option
from budget.store.files import is_local

BACKENDS = ("tensorflow", "jax")
FORMS = ("graph", "xla", "fused", "unrolled")


@dataclasses.dataclass(frozen=True)
class FitOptions(Config):
    """The keywords of `tpu.fit` that are also flags."""

    loop_form: str = option(
        values.one_of("auto", *FORMS), "fused", "Or graph, xla, unrolled.", default="auto"
    )
    export: str = option(
        values.one_of("model", "weights", "trainable", "none"),
        "trainable",
        "Or weights, none: what is published.",
        default="model",
    )
    profile_steps: tuple[int, int] | None = option(
        values.step_range, "100:120", "Profile these steps, for TensorBoard."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_best and self.export == "none":
            raise UsageError("keep_best exports the best model, and export=none exports nothing.")

    @property
    def may_store_records(self) -> bool:
        """Whether a checkpoint may hold an iterator's buffers. On a disk they are kept private."""
        return is_local(self.model_dir) or bool(self.records_in_bucket)


@dataclasses.dataclass(frozen=True)
class SetupOptions(Options):
    """What is settled before the model is made: the keywords of `tpu.connect`."""

    backend: str | None = option(
        values.one_of(*BACKENDS), "jax", "Or tensorflow. [Keras's own setting]"
    )
    strategy: str = option(
        values.one_of("auto", "default", "gpu", "mirrored", "multi_worker", "tpu"),
        "tpu",
        "Or gpu, default, mirrored, multi_worker.",
        default="auto",
    )
    cpu_devices: int | None = option(
        values.whole_number(1, 256), "2", "Split the CPU into this many replicas."
    )
    tpu: str | None = option(values.text, "local", "Or a TPU's name, or a grpc:// address.")
    tpu_zone: str | None = option(values.text, "us-central2-b", "The zone of a named TPU.")
    gcp_project: str | None = option(values.text, "my-project", "The project of a named TPU.")
    precision: str | None = option(
        values.one_of("float32", "bfloat16", "float16", "mixed_bfloat16", "mixed_float16"),
        "bfloat16",
        "Or float32, float16. Weights stay float32.",
    )
    deterministic: bool | None = option(
        values.yes_or_no, "true", "The same bits on a GPU too, at some cost."
    )
    seed: int | None = option(
        values.whole_number(0, 2**32 - 1), "7", "Seeds weights, dropout and shuffling. [0]"
    )
