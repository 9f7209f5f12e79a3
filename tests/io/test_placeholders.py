import numpy as np
import pandas as pd
import pytest

import dimpipe
from dimpipe.io import request
from dimpipe.io.csv import reader as text

ROWS = 3000
_random = np.random.default_rng(0)
TARGETS = {
    "numbers": (_random.random(ROWS), "ridge", "r2"),
    "counts": (_random.integers(0, 10**6, ROWS), "knn", "r2"),
    "two classes": (_random.integers(0, 2, ROWS), "logistic", "roc_auc"),
    "sorted classes": (np.repeat([3, 4], ROWS // 2), "logistic", "neg_log_loss"),
}


@pytest.fixture(autouse=True)
def long_files(monkeypatch):
    monkeypatch.setattr(request, "QUICK_BYTES", 5000)
    monkeypatch.setattr(text, "LARGEST_PIECE", 20_000)


def saved(folder, form, target):
    frame = pd.DataFrame(np.random.default_rng(1).random((ROWS, 3)), columns=["a", "b", "c"])
    frame = frame.assign(y=target, g=np.arange(ROWS) // 100)
    frame.to_csv(folder / "x.csv", index=False)
    frame.to_parquet(folder / "x.parquet")
    np.save(folder / "x.npy", frame.to_numpy())
    if form == "npy":
        return {"path": folder / "x.npy", "target": 3, "groups": 4}
    if form == "joined":
        np.save(folder / "y.npy", target)
        return {"path": folder / "x.csv", "exclude": "y", "target": {"path": folder / "y.npy"}}
    return {"path": folder / f"x.{form}", "target": "y", "groups": "g"}


@pytest.mark.parametrize("form", ["csv", "parquet", "npy", "joined"])
@pytest.mark.parametrize("kind", TARGETS)
def test_a_plan_of_a_long_file_describes_the_job_that_runs(tmp_path, monkeypatch, form, kind):
    target, learner, scoring = TARGETS[kind]
    job = {
        "input": saved(tmp_path, form, target),
        "steps": [{"select_filter": {"n_features": 2}}],
        "evaluate": {"learner": learner, "scoring": scoring, "cv": {"ordered": {"n_splits": 20}}},
        "output": tmp_path / "result",
    }
    guessed = dimpipe.plan(job)
    monkeypatch.setattr(request, "QUICK_BYTES", 10**9)
    known = dimpipe.plan(job)
    assert "target is judged" in str(guessed) and "target is judged" not in str(known)
    assert guessed.evaluation.method == known.evaluation.method
    assert guessed.steps["select_filter"].method == known.steps["select_filter"].method


def test_a_plan_counts_the_scratch_for_parsed_text(tmp_path):
    saved(tmp_path, "csv", TARGETS["numbers"][0])
    job = {"input": tmp_path / "x.csv", "steps": ["pca"], "output": tmp_path / "result"}
    plan = dimpipe.plan(job)
    assert plan.parsed_bytes == pytest.approx(8 * 5 * ROWS, rel=0.1)
    assert "of scratch for the parsed input" in str(plan)
    assert dimpipe.plan(job | {"input": tmp_path / "x.parquet"}).parsed_bytes == 0
