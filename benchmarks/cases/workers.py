"""Worker processes beside threads, and what a task and a merge cost. Start-up is left out."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import Script, run_job
from benchmarks.process import Stopwatch
from benchmarks.synthetic import write_dense

TREE = {"estimator": {"class": "sklearn.tree.DecisionTreeClassifier", "params": {"max_depth": 6}}}


def _reported(name: str) -> Measure:
    return Measure(name, lambda outcome, folder: outcome.answer)


def _write_labelled(rows: int, columns: int, folder: Path, scale: float):
    import zarr

    write_dense(folder / "x.zarr", (round(rows * scale), columns), (8192, columns))
    signal = zarr.open_array(folder / "x.zarr")[:, :20].sum(axis=1)
    np.save(folder / "y.npy", signal > np.median(signal))


def _job(step: dict, folder: Path, output: Path, workers: int = 0) -> Outcome:
    job = {"steps": [step], "memory": "1GB", "evaluate": False}
    if workers:
        job["cluster"] = {"local": {"workers": workers}}
    manifest = run_job(job, folder, output).answer
    startup = manifest["startup_seconds"]
    return Outcome(startup, {"run": manifest["seconds"] - startup}, manifest["passes"])


def _scaling(name: str, rows: int, columns: int, step: str, **parameters) -> Case:
    job = partial(_job, {step: parameters})
    return Case(
        name,
        f"`{step}` on workers",
        Input(name, f"{rows:,} x {columns}", partial(_write_labelled, rows, columns)),
        _reported("Start-up (s)"),
        [
            Script("dimpipe, two workers", partial(job, workers=2)),
            Script("dimpipe, one worker", partial(job, workers=1)),
            Script("dimpipe, two threads", job),
        ],
    )


def _write_tiny_blocks(folder: Path, scale: float):
    import zarr

    blocks, values = round(100_000 * scale), np.random.default_rng(0).random((8, 4), np.float32)
    zarr.create_array(
        folder / "x.zarr",
        shape=(8 * blocks, 4),
        chunks=(8, 4),
        dtype="f4",
        compressors=None,
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    for block in range(blocks):
        (folder / f"x.zarr/c.{block}.0").write_bytes((values + block % 7).tobytes())


# The next two measure the engine itself, and are the only cases that go past dimpipe's public API.
def _tiny_blocks(folder: Path, output: Path) -> Outcome:
    """Stops dimpipe from joining the blocks, so that they make as many tasks as 10 TB would."""
    from unittest.mock import patch

    limits = {"_BLOCK_BYTES": 1, "_BLOCK_TO_SUMMARY": 0, "_COSTLY_TASKS_PER_THREAD": 5000}
    job = {"steps": ["covariance"], "cluster": {"local": {"workers": 2}}}
    with patch.multiple("dimpipe.engine.memory", **limits):
        manifest = run_job(job, folder, output).answer
    seconds = manifest["steps"][0]["seconds"]
    tasks = min(manifest["input"]["shape"][0] / 8, 10_000)
    return Outcome(1000 * seconds / tasks, {"run": seconds}, passes=1)


def _transfers(folder: Path, output: Path) -> Outcome:
    """Fetches summaries of 8 MB from the workers, over TLS."""
    from dimpipe.engine.passes import map_tasks
    from dimpipe.engine.session import using
    from dimpipe.job.cluster.checks import SharedPaths
    from dimpipe.job.cluster.config import Local
    from dimpipe.job.cluster.start import JobCluster

    with ExitStack() as stack:
        cluster = JobCluster(Local(workers=2), SharedPaths([], output), 10**9, stack)
        cluster.client()
        with using(cluster=cluster), Stopwatch() as watch:
            map_tasks(np.full, 10**6, range(50), label="summaries")
    return Outcome(400 / watch.seconds, {"run": watch.seconds})


CASES = [
    _scaling("workers-pca", 1_000_000, 512, "pca", n_components=32),
    _scaling("workers-kernel", 600_000, 64, "kernel_pca", n_components=32, landmarks="uniform"),
    _scaling(
        "workers-wrapper",
        1_000_000,
        64,
        "select_wrapper",
        learner="lda",
        search="forward",
        n_features=10,
    ),
    _scaling(
        "workers-tree", 20_000, 32, "select_wrapper", learner=TREE, search="forward", n_features=4
    ),
    Case(
        "tiny-blocks",
        "One pass in 10,000 tasks, on two workers",
        Input("tiny-blocks", "100,000 tiny blocks", _write_tiny_blocks),
        _reported("Per task and its merge (ms)"),
        [Script("dimpipe", _tiny_blocks)],
    ),
    Case(
        "transfers",
        "Summaries from two workers",
        Input("transfers", "fifty of 8 MB", lambda folder, scale: None),
        _reported("MB/s"),
        [Script("dimpipe", _transfers)],
    ),
]
