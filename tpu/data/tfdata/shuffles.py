"""The generators from which a dataset's shuffles draw a new order for each pass.

They belong to the dataset, not to an iterator. An iterator's state has them only while their
shuffle is being read, so near the end of a pass it lacks that of the file names, say. No operation
reads or sets one. But a small shuffle of our own, the probe, can share it, and the state of the
probe's iterator holds its count.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import tensorflow as tf

from tpu.data.tfdata.cursor import get_state, set_state

_COUNT = b"epoch_num_random_samples"
_NUMBERS_PER_DRAW = 2
_VARINT = re.compile(rb"\A[\x80-\xff]*[\x00-\x7f]")
_TensorProto = type(tf.make_tensor_proto(0))


class Generator:
    """The generator of one shuffle, or of one `Dataset.random`.

    Attributes:
        found_at: How often it had drawn before we met it: a look at one batch draws, too.
    """

    def __init__(self, handle: tf.Tensor) -> None:
        self._probe = _open_a_probe(handle)
        self.draws = self.found_at = self.draws - 1  # To open the probe was a draw.

    @property
    def draws(self) -> int:
        """How many orders it has given. Set it only while nothing reads the dataset."""
        _, part, index = self._state()
        return int(_values(part)[index]) // _NUMBERS_PER_DRAW

    @draws.setter
    def draws(self, draws: int) -> None:
        state, part, index = self._state()
        values = _values(part)
        values[index] = tf.constant(draws * _NUMBERS_PER_DRAW, tf.int64)
        del part.tensors[:]
        part.tensors.extend(tf.make_tensor_proto(value.numpy()) for value in values)
        set_state(self._probe, tf.io.parse_tensor(state.SerializeToString(), tf.variant))

    def _state(self) -> tuple[Any, Any, int]:
        """The probe's state, the part of it that holds the count, and the count's place there."""
        parts = tf.unstack(get_state(self._probe))
        state = _TensorProto(dtype=tf.variant.as_datatype_enum)
        state.tensor_shape.dim.add(size=len(parts))
        for part in parts:  # A serialized variant is its length, and then its message.
            content = _TensorProto.FromString(tf.io.serialize_tensor(part).numpy()).tensor_content
            state.variant_val.add().ParseFromString(_VARINT.sub(b"", content))
        [part] = [part for part in state.variant_val if _COUNT in _keys(part)]
        return state, part, _keys(part).index(_COUNT)


def draws_for_each_pass(node: Any) -> bool:
    """Whether this operation has such a generator, which is then its last input."""
    flags = {
        "ShuffleDatasetV3": "reshuffle_each_iteration",
        "RandomDatasetV2": "rerandomize_each_iteration",
    }
    return node.op in flags and node.attr[flags[node.op]].b


@functools.cache
def are_within_reach() -> bool:
    """Whether this TensorFlow lays a state out as expected, which it does not promise."""
    try:
        generator = Generator(tf.raw_ops.DummySeedGenerator())
        generator.draws = 7
        return (generator.found_at, generator.draws) == (0, 7)
    except Exception:  # Another layout could fail in any way.
        return False


def _open_a_probe(handle: tf.Tensor) -> tf.data.Iterator:
    numbers = tf.data.Dataset.range(1)
    shuffled = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=tf.data.experimental.to_variant(numbers),
        buffer_size=1,
        seed=1,
        seed2=1,
        seed_generator=handle,
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    probe = tf.data.experimental.from_variant(shuffled, numbers.element_spec)
    return iter(probe.with_options(options))


def _keys(part: Any) -> list[bytes]:
    return part.metadata.split(b"@@")[1:]


def _values(part: Any) -> list[tf.Tensor]:
    [compressed] = part.tensors
    return tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(compressed.SerializeToString(), tf.variant),
        output_types=[tf.int64] * len(_keys(part)),
        output_shapes=[[]] * len(_keys(part)),
    )
