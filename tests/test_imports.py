"""Commands load no heavy library that their work does not need."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import BaseEstimator

import dimpipe

HEAVY = {"sklearn", "pandas", "scipy.stats", "numba", "distributed", "dask.array"}


def imported(*arguments, folder):
    command = [sys.executable, "-X", "importtime", "-m", "dimpipe", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((50, 6)))
    (tmp_path / "job.yaml").write_text("input: x.npy\nsteps: [standardize, pca]\noutput: out")
    return tmp_path


def test_help_loads_no_numerical_library(folder):
    modules = imported("--help", folder=folder)
    assert "typer" in modules and "numpy" not in modules


def test_a_linear_job_and_its_application_stay_light(folder):
    assert not HEAVY & imported("run", "job.yaml", folder=folder)
    assert not HEAVY & imported("apply", "out", "x.npy", "again", folder=folder)


def test_python_gets_estimators_from_a_result(folder):
    step = dimpipe.load(dimpipe.run(folder / "job.yaml"))[-1]
    assert isinstance(step, BaseEstimator)
    assert type(step) is type(pickle.loads(pickle.dumps(step))) is dimpipe.PCA
