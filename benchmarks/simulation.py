"""Simulates a cluster on one machine: many real workers, on a disk whose reads sleep.

Two cores cannot compute for 128 threads, but they can wait for them. Each job runs first on one
worker, where its reads are only counted: 8 threads cannot take less than an eighth of their time.
It then runs on all the workers, with a disk so slow that a pass should take `--seconds`.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from unittest.mock import patch

import distributed.comm.tcp
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import zarr

import dimpipe
from benchmarks import slow_disk
from dimpipe.engine.session import using
from dimpipe.job.cluster.checks import SharedPaths
from dimpipe.job.cluster.config import Local
from dimpipe.job.cluster.start import JobCluster

THREADS, COLUMNS, GOAL = 8, 96, 0.8
MEMORY = 2 * 10**9

JOBS = {
    "pca": {"steps": [{"pca": {"n_components": 2}}]},
    "kernel_pca": {"steps": [{"kernel_pca": {"n_components": 2, "n_landmarks": 32}}]},
    "filter": {
        "steps": [{"select_filter": {"criterion": "f_test", "n_features": 2}}],
        "evaluate": {"learner": "lda"},
    },
    "wrapper": {
        "steps": [{"select_wrapper": {"learner": "lda", "search": "forward", "n_features": 2}}]
    },
    "apply": {},
}
SUPERVISED = ("filter", "wrapper")
FORMATS = ("zarr", "parquet", "csv")
HEADINGS = (
    *("Job", "From", "Passes", "Ideal", "Took", "Of the ideal speed-up"),
    *("Read by the leader", "Leader's processor", "Leader received"),
)


def write_inputs(folder: Path, rows: int) -> None:
    """The same small integers in each format, without and with a target that two columns decide."""
    x = np.random.default_rng(0).integers(100, size=(rows, COLUMNS)).astype(np.float32)
    y = (x[:, 0] > x[:, 1]).astype(np.int8)
    vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), COLUMNS)
    columns, height = {f"x{at}": column for at, column in enumerate(x.T)}, slow_disk.CHUNK_ROWS
    for name, labels in (("plain", {}), ("labelled", {"y": y})):
        group = zarr.open_group(folder / f"{name}.zarr", mode="w")
        for key, values in {"X": x, **labels}.items():
            chunks = (height, *values.shape[1:])
            group.create_array(key, data=values, chunks=chunks, compressors=None)
        table = pa.table({"X": vectors, **labels})
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet", height)
        pyarrow.csv.write_csv(pa.table(columns | labels), folder / f"{name}.csv")


def run_case(job: str, format: str, folder: Path) -> dict:
    """Run a job afresh, and return its manifest. `apply` takes the model that `pca` left."""
    name = "labelled" if job in SUPERVISED else "plain"
    data, output = folder / f"{name}.{format}", folder / f"{job}-{format}"
    shutil.rmtree(output, ignore_errors=True)
    if job == "apply":
        return dimpipe.apply(folder / f"pca-{format}", data, output, {"memory": MEMORY}).manifest
    options = {"path": str(data)} | ({} if format == "csv" else {"array": "X"})
    options |= {"target": "y"} if job in SUPERVISED else {}
    whole = {"input": options, "output": str(output), "memory": MEMORY, "evaluate": False}
    return dimpipe.run(whole | JOBS[job]).manifest


@contextmanager
def cluster(workers: int, folder: Path) -> Iterator[distributed.Client]:
    """Workers as `cluster: local` starts them, on which the jobs inside run."""
    with ExitStack() as stack, using(scratch=folder):
        section = Local(workers=workers, cores=THREADS, wait="10min")
        started = JobCluster(section, SharedPaths([], folder), MEMORY, stack)
        started.client().run(slow_disk.install)
        with using(cluster=started):
            yield started.client()


def bytes_read(client: distributed.Client, seconds_per_byte: float) -> tuple[int, int]:
    """By the workers and by the leader, since the last call. It sets the speed of later reads."""
    counts = client.run(slow_disk.restart, seconds_per_byte)
    return sum(counts.values()), slow_disk.restart(seconds_per_byte)


@contextmanager
def counting_messages() -> Iterator[list[int]]:
    """The size of each message that reaches this process, where the scheduler and client are."""
    sizes, decode = [], distributed.comm.tcp.from_frames

    def counted(frames, **options):
        sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return decode(frames, **options)

    with patch.object(distributed.comm.tcp, "from_frames", counted):
        yield sizes


@dataclass(frozen=True)
class Baseline:
    """A job on one worker."""

    passes: int
    """With the parsing of text."""
    bytes_read: int


@dataclass(frozen=True)
class Figures:
    ideal: float
    seconds: float
    leader_share: float
    """The share of all bytes that the leader read."""
    leader_seconds: float
    received: int


def baseline(client: distributed.Client, job: str, format: str, folder: Path) -> Baseline:
    bytes_read(client, 0)
    passes = run_case(job, format, folder)["passes"] + (format == "csv")
    return Baseline(passes, sum(bytes_read(client, 0)))


def measure(client, job: str, format: str, folder: Path, alone: Baseline, ideal: float) -> Figures:
    bytes_read(client, ideal * sum(client.nthreads().values()) / alone.bytes_read)
    with counting_messages() as sizes:
        started, used = time.perf_counter(), time.process_time()
        run_case(job, format, folder)
        seconds, used = time.perf_counter() - started, time.process_time() - used
    by_workers, by_leader = bytes_read(client, 0)
    return Figures(ideal, seconds, by_leader / (by_leader + by_workers), used, sum(sizes))


def simulate(cases: list[tuple[str, str]], workers: int, seconds: float, folder: Path) -> bool:
    """Print a row for each case, and say whether all reached the goal."""
    tasks = workers * THREADS
    write_inputs(folder, tasks * slow_disk.CHUNK_ROWS)
    slow_disk.install(leads=True)
    with cluster(1, folder) as client:
        for format in {format for job, format in cases if job == "apply"}:
            if ("pca", format) not in cases:
                run_case("pca", format, folder)
        baselines = {case: baseline(client, *case, folder) for case in cases}
    print(f"{workers} workers of {THREADS} threads; the input stands for {tasks} GB.\n")
    print("|", " | ".join(HEADINGS), "|\n|---|---|" + "--:|" * (len(HEADINGS) - 2))
    shares, warm = [], set()
    with cluster(workers, folder) as client:
        for (job, format), alone in baselines.items():
            if not warm >= {job, format}:  # importing and loading compiled loops are start-up
                run_case(job, format, folder)
                warm |= {job, format}
            found = measure(client, job, format, folder, alone, seconds * alone.passes)
            shares.append(found.ideal / found.seconds)
            print(
                f"| `{job}` | {format} | {alone.passes} | {found.ideal:.1f} s "
                f"| {found.seconds:.1f} s | {shares[-1]:.0%} | {found.leader_share:.2%} "
                f"| {1000 * found.leader_seconds / tasks:.1f} ms/GB "
                f"| {found.received / tasks / 1000:.0f} kB/GB |",
                flush=True,
            )
    return min(shares) >= GOAL


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns such as pca-* or *-csv")
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=4.0, help="the ideal time of a pass")
    options = parser.parse_args()
    cases = [
        (job, format)
        for format in FORMATS
        for job in JOBS
        if any(fnmatchcase(f"{job}-{format}", name) for name in options.names)
    ]
    if not cases:
        sys.exit("No case has such a name. One is called pca-zarr.")
    # The workers import `benchmarks` too.
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # In memory if it can be, so that the real disk adds no delays of its own.
    parent = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(prefix="dimpipe-", dir=parent) as folder:
        if not simulate(cases, options.workers, options.seconds, Path(folder)):
            sys.exit(f"A case is below {GOAL:.0%} of the ideal speed-up.")


if __name__ == "__main__":
    main()
