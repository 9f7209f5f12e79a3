"""Generates Parquet shards of unit vectors that are shaped like text embeddings."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SOURCES = ["web", "books", "code", "news"]
SHARD_ROWS = 100_000
_TOPICS, _BAND = 1000, 5000


def vectors(rows: int, width: int, seed: int) -> np.ndarray:
    """Float16 rows around topics, with a common direction and variances that fall as a power."""
    model, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    rank = width // 3
    axes = np.linalg.qr(model.standard_normal((width, rank)))[0].T
    axes = (axes / np.sqrt(np.arange(1, rank + 1))[:, None]).astype(np.float32)
    topics = model.standard_normal((_TOPICS, rank), np.float32)
    mean = model.standard_normal(width, np.float32) * 1.5 / width**0.5
    found = np.empty((rows, width), np.float16)
    for band in np.split(found, range(_BAND, rows, _BAND)):
        latent = random.standard_normal((len(band), rank), np.float32)
        values = (latent + topics[random.integers(_TOPICS, size=len(band))]) @ axes + mean
        values += (random.random(band.shape, np.float32) - 0.5) * (3 / width**0.5)
        band[:] = values / np.linalg.norm(values, axis=1, keepdims=True)
    return found


def write_shards(folder: Path, rows: int, width: int = 768, first: int = 0) -> None:
    """Rows with ids from `first`, in files that PyArrow writes with its defaults."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(top: int) -> None:
        ids = np.arange(top, min(top + SHARD_ROWS, first + rows))
        values = vectors(len(ids), width, top).reshape(-1)
        columns = {
            "id": ids,
            "source": pa.array(SOURCES).take(ids % len(SOURCES)),
            "embedding": pa.FixedSizeListArray.from_arrays(values, width),
        }
        pq.write_table(pa.table(columns), folder / f"part-{top:010}.parquet")

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(write, range(first, first + rows, SHARD_ROWS)))
