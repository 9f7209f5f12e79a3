"""The budget is a promise about the whole process, so these run the real command."""

import json
import re
import shutil

import numpy as np
import pytest
import scipy.sparse
import zarr

from benchmarks.cases.labels import visits_job, write_visits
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


@pytest.mark.parametrize(
    "steps", [["standardize", {"pca": {"n_components": 8}}], [{"select_filter": {"n_features": 8}}]]
)
def test_the_projection_for_a_gigabyte_is_at_most_half_too_high(steps, tmp_path):
    group = zarr.open_group(tmp_path / "x.zarr", mode="w")
    x = group.create_array(
        "X", shape=(500_000, 512), chunks=(5000, 512), dtype="f4", compressors=None
    )
    x[:5000] = np.random.default_rng(0).random((5000, 512), np.float32) * np.geomspace(99, 1, 512)
    group.create_array("y", data=np.arange(500_000) % 2)
    for band in range(1, 100):
        (tmp_path / f"x.zarr/X/c/{band}").symlink_to("0")
    job = {"input": {"path": "x.zarr", "target": "y"}, "steps": steps, "memory": "2GB"}
    assert_inside_budget(tmp_path, job, most_excess=1.5)


def test_the_figure_in_a_refusal_is_enough(tmp_path):
    generated(tmp_path / "x.zarr", (4000, 2000), (2000, 2000))
    job = {"input": "x.zarr", "steps": ["standardize", "covariance"], "memory": "260MB"}
    (tmp_path / "job.yaml").write_text(json.dumps({**job, "output": "out"}))
    refused = dimpipe_process("run", tmp_path / "job.yaml")
    assert refused.returncode == 2 and not (tmp_path / "out").exists()
    assert_inside_budget(tmp_path, job | {"memory": re.search(r"memory: (\w+)", refused.stderr)[1]})


def test_millions_of_rows_with_a_text_target_and_text_groups_stay_inside_the_budget(tmp_path):
    write_visits(tmp_path, 4_000_000)
    job = visits_job(path="x.parquet", target="kind", groups="user")
    assert_inside_budget(tmp_path, job | {"steps": [{"pca": {"n_components": 2}}]})
    shutil.rmtree(tmp_path)


def test_sparse_rows_are_edited_without_the_memory_of_numba(tmp_path):
    rows = scipy.sparse.random(3000, 400, density=0.05, format="csr", random_state=0)
    scipy.sparse.save_npz(tmp_path / "x.npz", rows)
    steps = [{"filter_rows": {"min_sum": 8}}, "normalize", "log1p"]
    assert_inside_budget(tmp_path, {"input": "x.npz", "steps": steps, "memory": "1GB"}, 2)


def test_a_readers_library_is_inside_the_projection(tmp_path):
    write_visits(tmp_path, 20_000)
    job = visits_job(path="x.parquet", target="kind", groups="user")
    assert_inside_budget(tmp_path, job | {"steps": ["pca"], "memory": "1GB"})
