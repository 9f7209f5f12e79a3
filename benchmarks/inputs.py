"""The inputs that several subjects use, and how a prepared folder is read.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, 2017).
"""

import gzip
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.case import Input
from benchmarks.synthetic import decaying, planted_columns, planted_words, word_counts

# A scaled-down input keeps this many rows, so that every method has enough.
FEWEST_ROWS = 240
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def input_section(folder: Path, file: str) -> dict[str, Any]:
    """A job's `input` for a file or a pattern. Its target is any `y.npy` beside it."""
    path = next(folder.glob(file))
    target = path.with_name("y.npy")
    return {"path": str(path)} | ({"target": {"path": str(target)}} if target.exists() else {})


def load_arrays(folder: Path) -> tuple[Any, Any]:
    """The rows and the target (or None) in memory, by the quickest way that a peer has."""
    if (folder / "data.npz").exists():
        with np.load(folder / "data.npz") as data:
            return data["x"], data["y"]
    y = np.load(folder / "y.npy") if (folder / "y.npy").exists() else None
    if (folder / "x.npy").exists():
        return np.load(folder / "x.npy"), y
    if (folder / "x.npz").exists():
        import scipy.sparse

        return scipy.sparse.load_npz(folder / "x.npz"), y
    import zarr

    return zarr.open_array(folder / "x.zarr")[:], y


def save_arrays(folder: Path, x: Any, y: Any = None, chunks: tuple[int, int] | None = None) -> None:
    """Dense rows go to Zarr, and sparse ones to SciPy's `.npz`."""
    import scipy.sparse
    import zarr

    if scipy.sparse.issparse(x):
        scipy.sparse.save_npz(folder / "x.npz", x, compressed=False)
    else:
        zarr.create_array(folder / "x.zarr", data=x, chunks=chunks or "auto", overwrite=True)
    if y is not None:
        np.save(folder / "y.npy", y)


def survey_input(name: str, title: str, rows: int, write: Callable[[Path, int], None]) -> Input:
    """`write` takes a folder and a number of rows."""

    def write_scaled(folder: Path, scale: float) -> None:
        write(folder, max(round(rows * scale), min(rows, FEWEST_ROWS)))

    return Input(f"survey/{name}", title, write_scaled)


def generated(name: str, title: str, rows: int, make: Callable[[int], Any], chunks=None) -> Input:
    """`make(rows)` gives x or (x, y)."""

    def write(folder: Path, rows: int) -> None:
        made = make(rows)
        x, y = made if isinstance(made, tuple) else (made, None)
        save_arrays(folder, x, y, tuple(map(min, chunks, x.shape)) if chunks else None)

    if chunks:
        title += f", chunks of {chunks[0]:,} x {chunks[1]:,}"
    return survey_input(name, title, rows, write)


def dense_input(
    name: str, rows: int, columns: int, dtype: str, chunks=None, make=decaying
) -> Input:
    title = f"{rows:,} x {columns:,} {dtype}"
    return generated(name, title, rows, partial(make, columns=columns, dtype=dtype), chunks)


def words_input(name: str, rows: int, columns: int, words: int = 80) -> Input:
    title = f"{rows:,} x {columns:,} CSR counts"
    return generated(name, title, rows, partial(word_counts, columns=columns, words=words))


def planted(rows: int, columns: int, dtype: str, classes: int = 0, chunks=None) -> Input:
    """A few columns make the target, which with no classes is a number. `dtype` may be "CSR"."""
    title = f"{rows:,} x {columns:,} {dtype}, " + (f"{classes} classes" if classes else "numbers")
    make = planted_words if dtype == "CSR" else partial(planted_columns, dtype=dtype)
    name = f"planted-{rows}-{columns}-{dtype}-{classes}"
    return generated(name, title, rows, partial(make, columns=columns, classes=classes), chunks)


def fashion_mnist(
    rows: int | None = None, part: Literal["train", "t10k"] = "train"
) -> tuple[np.ndarray, np.ndarray]:
    """The first of 60,000 (or 10,000) rows of 784 float32 pixels from 0 to 1, and their classes."""
    pixels = _idx_values(f"{part}-images-idx3-ubyte.gz", axes=3).reshape(-1, 28 * 28)
    classes = _idx_values(f"{part}-labels-idx1-ubyte.gz", axes=1)
    return pixels[:rows] / np.float32(255), classes[:rows].astype(np.int64)


def write_images(rows: int, folder: Path, scale: float) -> None:
    np.save(folder / "x.npy", fashion_mnist(round(rows * scale))[0])


def _idx_values(name: str, axes: int) -> np.ndarray:
    path = FASHION_MNIST / name
    if not path.exists():
        raise SystemExit(
            f"{path} is missing. Install Debian's `dataset-fashion-mnist`, "
            "or name a folder of its files in `FASHION_MNIST`."
        )
    # The header is a magic number and the length of each axis, four bytes each.
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=4 * (1 + axes))
