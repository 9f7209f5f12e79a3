"""Generated matrices whose spectra decay slowly, as real ones do."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse
import zarr

RANK = 512


def write_dense(path: Path, shape: tuple[int, int], chunks: tuple[int, int]) -> None:
    """float32 with Zarr's default codecs: variances of 1/i on random axes, noise and a mean."""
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


def sparse_counts(shape: tuple[int, int], density: float) -> scipy.sparse.csr_array:
    """float32 log counts, as of genes in cells: each row favours the columns of its own type."""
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
