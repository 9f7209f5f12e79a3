"""`nmf`, `factor_analysis` and `ica` hold to their budgets, as whole processes."""

import shutil

import numpy as np
import pytest

from tests.oracles import store
from tests.processes import assert_inside_budget


@pytest.mark.parametrize(
    ("shape", "step", "memory"),
    [
        ((1_000_000, 128), {"nmf": {"n_components": 8, "max_iter": 2}}, "500MB"),
        ((400, 100_000), {"nmf": {"n_components": 16, "max_iter": 2}}, "750MB"),
        ((5000, 1800), {"factor_analysis": {"n_components": 4}}, "550MB"),
        ((300, 30_000), {"factor_analysis": {"n_components": 4, "max_iter": 2}}, "800MB"),
        ((2_000_000, 64), {"ica": {"n_components": 48, "max_iter": 2}}, "400MB"),
        ((1_000_000, 64), {"ica": {"n_components": 12, "max_iter": 2}}, "450MB"),
    ],
    ids=["tall nmf", "wide nmf", "factor_analysis", "wide factors", "ica spilled", "ica kept"],
)
def test_a_job_stays_inside_its_budget(shape, step, memory, tmp_path):
    x = np.random.default_rng(0).random(shape, np.float32)
    store(tmp_path / "x.zarr", x, (1_000_000 // shape[1], shape[1]), compressors=None)
    assert_inside_budget(tmp_path, {"input": "x.zarr", "steps": [step], "memory": memory})
    shutil.rmtree(tmp_path)
