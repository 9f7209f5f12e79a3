"""Worker processes beside threads, and what a task and a merge cost. Start-up is left out."""

from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Outcome, Script, Stopwatch

TREE = {"estimator": {"class": "sklearn.tree.DecisionTreeClassifier", "params": {"max_depth": 6}}}
STEPS = {
    "PCA": {"pca": {"n_components": 32}},
    "kernel PCA": {"kernel_pca": {"n_components": 32, "landmarks": "uniform"}},
    "a tree wrapper": {"select_wrapper": {"learner": TREE, "search": "forward", "n_features": 4}},
    "an LDA wrapper": {"select_wrapper": {"learner": "lda", "search": "forward", "n_features": 10}},
}
SHAPES = {
    "PCA": (1_000_000, 512),
    "kernel PCA": (600_000, 64),
    "an LDA wrapper": (1_000_000, 64),
    "a tree wrapper": (20_000, 32),
}


def prepare(work: str, folder: Path, scale: float):
    import numpy as np
    import zarr

    from workflows.synthetic import write_dense

    rows, columns = SHAPES[work]
    write_dense(folder / "x.zarr", (round(rows * scale), columns), (8192, columns))
    signal = zarr.open_array(folder / "x.zarr")[:, :20].sum(axis=1)
    np.save(folder / "y.npy", signal > np.median(signal))


def job(work: str, folder: Path, output: Path, workers: int = 0) -> Outcome:
    import dimpipe

    source = {"path": folder / "x.zarr", "target": {"path": folder / "y.npy"}}
    section = {"input": source, "steps": [STEPS[work]], "output": output / "result"}
    section |= {"memory": "1GB", "evaluate": False}
    if workers:
        section["cluster"] = {"local": {"workers": workers}}
    manifest = dimpipe.run(section).manifest
    seconds = manifest["seconds"] - manifest["startup_seconds"]
    return Outcome(manifest["startup_seconds"], manifest["passes"], seconds)


def scaling(name: str, work: str) -> Case:
    rows, columns = SHAPES[work]
    return Case(
        name,
        f"Workers: {work}, {rows:,} x {columns}",
        partial(prepare, work),
        lambda folder, startup: startup,
        [
            Script("dimpipe, two workers", partial(job, work, workers=2)),
            Script("dimpipe, one worker", partial(job, work, workers=1)),
            Script("dimpipe, two threads", partial(job, work)),
        ],
        measure="Start-up (s)",
    )


def prepare_tiny(folder: Path, scale: float):
    import numpy as np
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


def tiny_blocks(folder: Path, output: Path) -> Outcome:
    """Left alone, dimpipe would join these into a few; here they make as many tasks as 10 TB."""
    import dimpipe
    from dimpipe.engine import memory as budget

    budget._BLOCK_BYTES, budget._BLOCK_TO_SUMMARY, budget._TASKS_PER_WORKER_THREAD = 1, 0, 5000
    section = {"input": folder / "x.zarr", "steps": ["covariance"], "output": output / "result"}
    manifest = dimpipe.run(section | {"cluster": {"local": {"workers": 2}}}).manifest
    seconds = manifest["steps"][0]["seconds"]
    return Outcome(1000 * seconds / min(manifest["input"]["shape"][0] / 8, 10_000), 1, seconds)


def transfers(folder: Path, output: Path) -> Outcome:
    """Summaries of 8 MB, over TLS."""
    from contextlib import ExitStack

    import numpy as np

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
    return Outcome(400 / watch.seconds, None, watch.seconds)


CASES = [
    scaling("workers-pca", "PCA"),
    scaling("workers-kernel", "kernel PCA"),
    scaling("workers-wrapper", "an LDA wrapper"),
    scaling("workers-tree", "a tree wrapper"),
    Case(
        "tiny-blocks",
        "One pass over 100,000 tiny blocks, in 10,000 tasks, on two workers",
        prepare_tiny,
        lambda folder, milliseconds: milliseconds,
        [Script("dimpipe", tiny_blocks, slow=True)],
        measure="Per task and its merge (ms)",
    ),
    Case(
        "transfers",
        "Fifty summaries of 8 MB from two workers",
        lambda folder, scale: None,
        lambda folder, rate: rate,
        [Script("dimpipe", transfers)],
        measure="MB/s",
    ),
]
