"""From shards of float16 vectors to shards of shorter ones, beside PyArrow and Faiss."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import JOBS, Script
from benchmarks.process import execute, seconds_since_start
from workflows.embeddings.shards import write_shards

ROWS, WIDTH, SHORT = 2_000_000, 768, 128


def _moments(path: Path) -> np.ndarray:
    """`x.T @ x` of a shard, with a first column of ones."""
    import pyarrow.parquet as pq

    total = np.zeros((WIDTH + 1, WIDTH + 1))
    for batch in pq.ParquetFile(path).iter_batches(1000, columns=["embedding"]):
        x = np.ones((len(batch), WIDTH + 1))
        x[:, 1:] = batch[0].flatten().to_numpy().reshape(-1, WIDTH)
        total += x.T @ x
    return total


def _write(folder: Path, scale: float) -> None:
    """The shards, and their variances from a float64 scatter matrix."""
    write_shards(folder / "shards", max(round(ROWS * scale), 2 * WIDTH))
    with ThreadPoolExecutor(JOBS) as threads:
        total = sum(threads.map(_moments, (folder / "shards").iterdir()))
    count, sums = total[0, 0], total[0, 1:]
    covariance = (total[1:, 1:] - np.outer(sums, sums) / count) / (count - 1)
    np.save(folder / "variances.npy", np.linalg.eigvalsh(covariance)[::-1][:SHORT])


def _dimpipe(folder: Path, output: Path) -> Outcome:
    """The two commands of `workflows/embeddings`."""
    import dimpipe

    job, result = output / "job.yaml", output / "result"
    source = {"path": str(folder / "shards/*.parquet"), "id": "id", "keep": ["source"]}
    steps = [{"pca": {"n_components": SHORT}}]
    job.write_text(json.dumps({"input": source, "steps": steps, "output": str(result)}))
    export = "export", result, f"{output}/short.parquet/", "--vector=embedding", "--dtype=float16"
    runs = [
        execute(sys.executable, "-m", "dimpipe", *command, "--memory=1GB")
        for command in (("run", job), export)
    ]
    seconds, peaks = zip(*runs, strict=True)
    passes = json.loads((result / "run.json").read_text())["passes"]
    variances = dimpipe.load(result)[-1].explained_variance_
    return Outcome(variances, {"run": sum(seconds)}, passes, peak=max(peaks))


def _faiss(folder: Path, output: Path) -> Outcome:
    """Reads each shard once, on threads, into one array. It saves no model."""
    import faiss
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = sorted((folder / "shards").iterdir())
    edges = np.cumsum([0, *(pq.read_metadata(path).num_rows for path in paths)])
    x = np.empty((edges[-1], WIDTH), np.float32)

    def read(shard: int) -> pa.Table:
        file, top = pq.ParquetFile(paths[shard]), edges[shard]
        for batch in file.iter_batches(1000, columns=["embedding"], use_threads=False):
            x[top : top + len(batch)] = batch[0].flatten().to_numpy().reshape(-1, WIDTH)
            top += len(batch)
        return file.read(["id", "source"])

    def write(shard: int) -> None:
        values = short[edges[shard] : edges[shard + 1]].astype(np.float16).reshape(-1)
        vectors = pa.FixedSizeListArray.from_arrays(values, SHORT)
        table = labels[shard].append_column("embedding", vectors)
        options = {"use_dictionary": ["source"], "write_statistics": ["id", "source"]}
        pq.write_table(table, output / paths[shard].name, **options)

    with ThreadPoolExecutor(JOBS) as threads:
        labels = list(threads.map(read, range(len(paths))))
        pca = faiss.PCAMatrix(WIDTH, SHORT)
        pca.max_points_per_d = len(x)  # or else it trains on a sample
        pca.train(x)
        short = pca.apply(x)
        list(threads.map(write, range(len(paths))))
    variances = faiss.vector_to_array(pca.eigenvalues)[:SHORT] / (len(x) - 1)
    return Outcome(variances, {"run": seconds_since_start()}, passes=1)


def _error(outcome: Outcome, folder: Path) -> float:
    return np.abs(outcome.answer / np.load(folder / "variances.npy") - 1).max()


CASES = [
    Case(
        "embedding-shards",
        f"`pca` to {SHORT} values, from shards to shards, `memory: 1GB`",
        Input("embeddings", f"{ROWS:,} x {WIDTH} float16 in Parquet lists", _write),
        Measure("Worst error in a variance", _error),
        [Script("dimpipe", _dimpipe), Script("PyArrow and Faiss's `PCAMatrix`", _faiss)],
    )
]
