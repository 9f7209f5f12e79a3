"""The budget is a promise about the whole process, so these run the real command."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.oracles import store
from tests.processes import assert_inside_budget, dimpipe_process


def generated(path, shape, chunks):
    """Larger than the budgets below, with a few strong directions so that solvers end soon."""
    random = np.random.default_rng(0)
    x = random.random(shape, np.float32)
    x[:, :8] *= 100
    return store(path, x, chunks, compressors=None)


@pytest.mark.parametrize(
    ("shape", "chunks", "steps"),
    [
        ((1_000_000, 128), (20_000, 128), ["standardize", {"pca": {"n_components": 100}}]),
        ((1_000_000, 128), (1_000_000, 2), [{"pca": {"n_components": 8}}]),
        ((600, 200_000), (600, 5000), [{"svd": {"n_components": 8}}]),
        ((600, 200_000), (5, 200_000), [{"pca": {"n_components": 8}}]),
        ((20_000, 6000), (500, 6000), [{"pca": {"n_components": 8}}]),
        ((30_000, 500), (4000, 500), [{"pca": {"solver": "tsqr"}}]),
    ],
    ids=["tall", "tall by columns", "wide", "wide by rows", "both large", "tsqr"],
)
def test_a_job_stays_inside_its_budget(shape, chunks, steps, tmp_path):
    generated(tmp_path / "x.zarr", shape, chunks)
    assert_inside_budget(tmp_path, {"input": "x.zarr", "steps": steps, "memory": "450MB"})
    shutil.rmtree(tmp_path)


def test_the_figure_in_a_refusal_is_enough(tmp_path):
    generated(tmp_path / "x.zarr", (4000, 2000), (2000, 2000))
    job = {"input": "x.zarr", "steps": ["standardize", "covariance"], "memory": "260MB"}
    (tmp_path / "job.yaml").write_text(json.dumps({**job, "output": "out"}))
    refused = dimpipe_process("run", tmp_path / "job.yaml")
    assert refused.returncode == 2 and not (tmp_path / "out").exists()
    assert_inside_budget(tmp_path, job | {"memory": re.search(r"memory: (\w+)", refused.stderr)[1]})
