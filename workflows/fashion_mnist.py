"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017), for benchmarks.

Install Debian's `dataset-fashion-mnist`, or name a folder of its files in `FASHION_MNIST`.
"""

import gzip
import os
from pathlib import Path
from typing import Literal

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load_fashion_mnist(part: Literal["train", "t10k"] = "train") -> tuple[np.ndarray, np.ndarray]:
    """60,000 (or 10,000) rows of 784 float32 pixels from 0 to 1, and their ten classes."""
    pixels = _idx_values(f"{part}-images-idx3-ubyte.gz", axes=3).reshape(-1, 28 * 28)
    classes = _idx_values(f"{part}-labels-idx1-ubyte.gz", axes=1)
    return pixels / np.float32(255), classes.astype(np.int64)


def _idx_values(name: str, axes: int) -> np.ndarray:
    path = FOLDER / name
    if not path.exists():
        raise SystemExit(f"{path} is missing. {__doc__.splitlines()[-1]}")
    # The header is a magic number and the length of each axis, four bytes each.
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=4 * (1 + axes))
