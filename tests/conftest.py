import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from dimpipe import cli
from dimpipe.engine import memory as budget
from tests.oracles import store

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    """Dask's nannies tune `malloc` in ours, which would lower the peaks of later processes."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("DIMPIPE_REFERENCE_DATA")
    if not folder:
        pytest.skip("DIMPIPE_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes even a small matrix take many blocks and tasks."""
    monkeypatch.setattr(budget, "_BLOCK_BYTES", 2000)
    monkeypatch.setattr(budget, "_BLOCK_TO_SUMMARY", 0)


@pytest.fixture(scope="module")
def cluster():
    """Two worker processes on loopback. It is current only inside `cluster.as_current()`."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            silence_logs=logging.ERROR,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@dataclass
class Printed:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dimpipe.job.resources.resident_memory", lambda: 0)  # that is pytest's

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dimpipe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Printed(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def long_job(tmp_path_factory):
    """A job of many passes that takes a few seconds, lacking only its output."""
    path = tmp_path_factory.mktemp("long") / "x.zarr"
    random = np.random.default_rng(0)
    x = random.standard_normal((50_000, 600)) * np.linspace(1, 2, 600)
    store(path, x, (500, 600), compressors=None)
    steps = ["standardize", {"pca": {"n_components": 8, "solver": "randomized"}}]
    return {"input": str(path), "steps": steps, "memory": "600MB"}


@pytest.fixture(scope="module")
def s3_server():
    """A small S3 server on loopback, which counts requests."""
    from s3fs import S3FileSystem

    from benchmarks.object_store import ObjectStore

    with ObjectStore() as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment.items():
            patch.setenv(name, value)
        S3FileSystem.clear_instance_cache()  # a client remembers its endpoint
        yield store
        S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(s3_server):
    s3_server.objects.clear()
    s3_server.log.clear()
    s3_server.delay, s3_server.refuses = 0, lambda request: False
    return s3_server
