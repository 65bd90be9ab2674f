"""Fashion-MNIST, from the four files in which it is published."""

import gzip
import sys
from pathlib import Path

import numpy as np

BATCH = 64
HELD_OUT = 3000

Examples = tuple[np.ndarray, np.ndarray]


def load(folder: str, holds_out: bool) -> tuple[Examples, Examples, Examples]:
    """The examples to train on, those of them that are held out instead, and those of the test."""
    (images, labels), test = (_examples(folder, part) for part in ("train", "t10k"))
    end = len(labels) - holds_out * HELD_OUT
    return (images[:end], labels[:end]), (images[end:], labels[end:]), test


def _examples(folder: str, part: str) -> Examples:
    images = _bytes(Path(folder, f"{part}-images-idx3-ubyte.gz"), header=16).reshape(-1, 784)
    labels = _bytes(Path(folder, f"{part}-labels-idx1-ubyte.gz"), header=8)
    return images.astype(np.float32) / 255, labels.astype(np.int32)


def _bytes(path: Path, header: int) -> np.ndarray:
    if not path.exists():
        sys.exit(f"There is no {path}. Install dataset-fashion-mnist, or give --data=FOLDER.")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
