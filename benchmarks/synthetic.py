"""Generated matrices, for the benchmarks and for the studies in `workflows/`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

RANK = 512
RELEVANT = 6
"""The number of columns that make a planted target."""


def write_dense(path: Path, shape: tuple[int, int], chunks: tuple[int, int]) -> None:
    """float32 with Zarr's default codecs: variances of 1/i on random axes, noise and a mean."""
    import zarr

    rows, columns = shape
    rank = min(RANK, *shape)
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.standard_normal((columns, rank), np.float32))[0].T
    axes = axes / np.sqrt(np.arange(1, rank + 1, dtype=np.float32))[:, None]
    # The strongest direction of the noise is as strong as the weakest of the signal.
    noise = float(rank**-0.5 / (1 + (columns / rows) ** 0.5))
    mean = random.uniform(0, 10 * noise, columns).astype(np.float32)
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32", overwrite=True)

    def write(corner: tuple[int, int]) -> None:
        top, left = corner
        height, span = min(chunks[0], rows - top), slice(left, left + chunks[1])
        scores = np.random.default_rng([1, top]).standard_normal((height, rank), np.float32)
        values = scores @ axes[:, span] + mean[span]
        if rank < columns:
            own = np.random.default_rng([2, top, left])
            values += noise * own.standard_normal(values.shape, np.float32)
        array[top : top + height, span] = values

    tops, lefts = range(0, rows, chunks[0]), range(0, columns, chunks[1])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [(top, left) for top in tops for left in lefts]))


def sparse_counts(shape: tuple[int, int], density: float) -> Any:
    """float32 CSR log counts, as of genes in cells: each row favours its own type's columns."""
    import scipy.sparse

    rows, columns = shape
    random = np.random.default_rng(0)
    types = 256
    shares = 1 / np.arange(1, types + 1)
    popularity = random.lognormal(0, 1, columns)
    parts = []
    for count in random.multinomial(rows, shares / shares.sum()):
        rates = popularity * random.lognormal(0, 0.7, columns)
        chance = np.minimum(rates * (density * columns / rates.sum()), 1)
        for start in range(0, count, 1000):
            filled = random.random((min(1000, count - start), columns), np.float32) < chance
            part = scipy.sparse.csr_array(filled).astype(np.float32)
            part.data[:] = np.log1p(random.geometric(0.5, part.nnz))
            parts.append(part)
    return scipy.sparse.vstack(parts, format="csr")[random.permutation(rows)]


def decaying(rows: int, columns: int, dtype: str = "float64") -> Any:
    """Variances that fall as i^-1.3 on up to 200 random axes, over noise and a mean."""
    random = np.random.default_rng(0)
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
    random = np.random.default_rng(0)
    waves, phases = random.normal(0, 2, (5, columns)), random.uniform(0, 6, columns)
    x = np.sin((random.random((rows, 5)) * [1.5, 1, 0.7, 0.5, 0.4]) @ waves + phases)
    return (x + random.normal(0, 0.05, x.shape)).astype(dtype)


def word_counts(rows: int, columns: int, words: int = 80, dtype: str = "float64") -> Any:
    """CSR counts of documents on 40 topics, whose words follow Zipf's law."""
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
    return x


def relevant_columns(columns: int) -> list[int]:
    return [columns * (2 * at + 1) // (2 * RELEVANT) for at in range(RELEVANT)]


def planted_columns(rows: int, columns: int, dtype: str, classes: int) -> tuple[Any, np.ndarray]:
    """Correlated columns, of which six are wider and make the target."""
    random, places = np.random.default_rng(1), relevant_columns(columns)
    x = random.standard_normal((rows, columns), np.float32)
    x[:, places] *= 1.5
    signal = x[:, places].astype(float)
    x += 0.4 * random.standard_normal((rows, 1), np.float32)
    x = x.astype(dtype) if "float" in dtype else (x + 6).clip(0).astype(dtype)
    if classes <= 2:
        y = signal @ np.linspace(1, 0.6, RELEVANT) + random.standard_normal(rows)
        return x, (y > 0).astype(int) if classes else y
    centers = random.standard_normal((RELEVANT, classes))
    centers *= 2 / np.linalg.norm(centers, axis=0)
    return x, (signal @ centers + random.gumbel(size=(rows, classes))).argmax(axis=1)


def planted_words(rows: int, columns: int, classes: int) -> tuple[Any, np.ndarray]:
    """Counts of words, in which six columns are replaced by counts that make the target."""
    import scipy.sparse

    planted, y = planted_columns(rows, RELEVANT, "float64", classes)
    relevant = relevant_columns(columns)
    others = [column for column in range(columns) if column not in relevant]
    words = word_counts(rows, columns, 40)[:, others]
    x = scipy.sparse.hstack([scipy.sparse.csr_array(planted.round().clip(0)), words], "csr")
    return x[:, np.argsort([*relevant, *others])].sorted_indices(), y
