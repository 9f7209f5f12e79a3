"""Generated inputs that any module of trials can use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from workflows.survey.trial import Input


def generated(
    name: str,
    title: str,
    rows: int,
    make: Callable[[int], Any],
    chunks: tuple[int, int] | None = None,
) -> Input:
    """`make(rows)` gives x or (x, y). Dense rows go to Zarr, and sparse ones to SciPy's `.npz`."""

    def write(folder: Path, rows: int) -> None:
        import numpy as np
        import scipy.sparse
        import zarr

        made = make(rows)
        x, y = made if isinstance(made, tuple) else (made, None)
        if scipy.sparse.issparse(x):
            scipy.sparse.save_npz(folder / "x.npz", x, compressed=False)
        else:
            fitted = tuple(map(min, chunks, x.shape)) if chunks else "auto"
            zarr.create_array(folder / "x.zarr", data=x, chunks=fitted, overwrite=True)
        if y is not None:
            np.save(folder / "y.npy", y)

    return Input(name, title, rows, write, stored_section, load_stored)


def stored_section(folder: Path) -> dict[str, Any]:
    target = {"target": {"path": str(folder / "y.npy")}} if (folder / "y.npy").exists() else {}
    return {"path": str(next(folder.glob("x.*"))), **target}


def load_stored(folder: Path) -> tuple[Any, Any]:
    import numpy as np

    y = np.load(folder / "y.npy") if (folder / "y.npy").exists() else None
    if (folder / "x.npz").exists():
        import scipy.sparse

        return scipy.sparse.load_npz(folder / "x.npz"), y
    import zarr

    return zarr.open_array(folder / "x.zarr")[:], y


def decaying(rows: int, columns: int, dtype: str = "float64", seed: int = 0) -> Any:
    """Variances that fall as i^-1.3 on up to 200 random axes, over noise and a mean."""
    import numpy as np

    random = np.random.default_rng(seed)
    rank = min(columns, 200)
    axes = random.standard_normal((rank, columns), np.float32)
    axes *= np.arange(1, rank + 1, dtype=np.float32)[:, None] ** -0.65
    x = random.standard_normal((rows, rank), np.float32) @ axes
    x += 0.3 * random.standard_normal(x.shape, np.float32)
    x += random.uniform(0, 4, columns).astype(np.float32)
    if np.dtype(dtype).kind == "f":
        return x.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    return np.clip(x * 12 + 80, limits.min, limits.max).astype(dtype)


def curved(rows: int, columns: int, dtype: str) -> Any:
    """A solid of five dimensions, each shorter than the last, bent by sines; over noise."""
    import numpy as np

    random = np.random.default_rng(0)
    waves, phases = random.normal(0, 2, (5, columns)), random.uniform(0, 6, columns)
    x = np.sin((random.random((rows, 5)) * [1.5, 1, 0.7, 0.5, 0.4]) @ waves + phases)
    return (x + random.normal(0, 0.05, x.shape)).astype(dtype)


def dense_input(
    name: str, rows: int, columns: int, dtype: str, chunks=None, note: str = "", make=decaying
) -> Input:
    title = f"{rows:,} x {columns:,} {dtype}" + (f", {note}" if note else "")
    return generated(name, title, rows, partial(make, columns=columns, dtype=dtype), chunks)


def word_counts(rows: int, columns: int, words: int = 80, dtype: str = "float64") -> Any:
    """CSR counts of documents on 40 topics, whose words follow Zipf's law; and the topics."""
    import numpy as np
    import scipy.sparse

    random = np.random.default_rng(0)
    shares = 1 / np.arange(2, 42)
    topic = random.choice(40, rows, p=shares / shares.sum())
    rank = (columns ** random.random((rows, words))).astype(np.int32) - 1
    vocabularies = np.array([random.permutation(columns) for _ in range(41)], np.int32)
    common = random.random(rank.shape) < 0.5
    word = vocabularies[np.where(common, 40, topic[:, None]), rank]
    starts = np.arange(0, word.size + 1, words, dtype=np.int32)
    x = scipy.sparse.csr_array((np.ones(word.size, dtype), word.ravel(), starts), (rows, columns))
    x.sum_duplicates()
    return x, topic
