"""Jobs on an object store on loopback, with and without a delay; and HDF5 by columns."""

import json
import os
import sys
from functools import partial
from pathlib import Path

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import Command, Script
from benchmarks.object_store import ObjectStore
from benchmarks.process import execute
from benchmarks.synthetic import decaying

DELAY, PARTS, HEIGHT, WIDTH = 0.03, 400, 500, 100
JOB = {"steps": [{"pca": {"n_components": 3}}], "memory": "1GB"}
DASK = """
import sys, dask.array as da, numpy as np
x = da.from_zarr(sys.argv[1])
mean, covariance = da.compute(x.mean(axis=0), da.cov(x, rowvar=False))
da.to_zarr((x - mean) @ np.linalg.eigh(covariance)[1][:, -3:], sys.argv[2])
"""


def _write_parts(folder: Path, scale: float) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zarr

    x = decaying(max(round(PARTS * scale), 1) * HEIGHT, WIDTH).astype("f4")
    zarr.create_array(folder / "x.zarr", data=x, chunks=(HEIGHT, WIDTH), compressors=None)
    table = pa.table({f"x{at}": column for at, column in enumerate(x.T)})
    pq.write_table(table, folder / "x.parquet", row_group_size=HEIGHT, use_dictionary=False)


def _timed(store: ObjectStore, delay: float, *arguments) -> Outcome:
    """The answer is the number of requests."""
    os.environ.update(store.environment)
    store.delay = delay
    seconds, peak = execute(sys.executable, *arguments)
    return Outcome(len(store.log), {"run": seconds}, peak=peak)


def _run(store: ObjectStore, delay: float, folder: Path, source: str, output: str) -> Outcome:
    (folder / "job.yaml").write_text(json.dumps(JOB | {"input": source, "output": output}))
    return _timed(store, delay, "-m", "dimpipe", "run", folder / "job.yaml")


def _reading(name: str, delay: float, folder: Path, output: Path) -> Outcome:
    with ObjectStore() as store:
        return _run(store, delay, output, store.upload(folder / name), "result")


def _dask(delay: float, folder: Path, output: Path) -> Outcome:
    with ObjectStore() as store:
        url = store.upload(folder / "x.zarr")
        return _timed(store, delay, "-c", DASK, url, output / "rows.zarr")


def _digits(folder: Path, output: Path) -> Outcome:
    with ObjectStore() as store:
        return _run(store, DELAY, output, "example:digits", "s3://lab/result")


def _write_columns(folder: Path, scale: float) -> None:
    import h5py
    import zarr

    x = decaying(round(100_000 * scale), 400).astype("f4")
    zarr.create_array(folder / "x.zarr", data=x, chunks=(len(x), 1), compressors=None)
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("X", data=x, chunks=(len(x), 1))


REQUESTS = Measure("Requests", lambda outcome, folder: outcome.answer)
IN_PARTS = Input("remote", f"{PARTS} parts of {HEIGHT} x {WIDTH}", _write_parts)


def _latency(kind: str, *peers: Script) -> Case:
    contestants = [
        Script("dimpipe, 30 ms a request", partial(_reading, f"x.{kind}", DELAY)),
        Script("dimpipe, no delay", partial(_reading, f"x.{kind}", 0)),
    ]
    title = f"PCA of `x.{kind}` on S3"
    return Case(f"remote-{kind}", title, IN_PARTS, REQUESTS, [*contestants, *peers])


CASES = [
    _latency("zarr", Script("dask.array, 30 ms a request", partial(_dask, DELAY))),
    _latency("parquet"),
    Case(
        "remote-result",
        "A result written to S3",
        Input("remote-result", "the digits", lambda folder, scale: None),
        REQUESTS,
        [Script("dimpipe, 30 ms a request", _digits)],
    ),
    Case(
        "hdf5-columns",
        "PCA of chunks of one column, in 400 MB",
        Input("hdf5-columns", "100,000 x 400", _write_columns),
        None,
        [
            Command(f"dimpipe, {name}", JOB | {"memory": "400MB"}, name, judged=False)
            for name in ("x.h5", "x.zarr")
        ],
    ),
]
