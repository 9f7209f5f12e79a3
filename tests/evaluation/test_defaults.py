"""The default learner and scoring, the baseline, and the reference space of a comparison."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score

import dimpipe
from dimpipe.errors import JobError
from dimpipe.evaluation.options import FIDELITY_SCORINGS

PCA = {"pca": {"n_components": 2}}


def run(folder, x, y=None, **sections):
    np.savez(folder / "data.npz", X=x, **({} if y is None else {"y": y}))
    source = {"path": folder / "data.npz", "array": "X"} | ({} if y is None else {"target": "y"})
    return dimpipe.run({"input": source, "output": folder / "out", **sections}, overwrite=True)


def table(result):
    return pd.read_csv(result.path / "evaluation.csv", index_col="candidate")


def classes(counts):
    y = np.repeat(np.arange(len(counts)), counts)
    return np.random.default_rng(0).normal(size=(len(y), 4)) + y[:, None], y


@pytest.mark.parametrize(
    ("counts", "scoring", "baseline"),
    [
        ([150, 50], "accuracy", 0.75),
        ([160, 40], "roc_auc", 0.5),
        ([160, 20, 20], "roc_auc_ovr", 0.5),
    ],
)
def test_a_constant_guess_cannot_win_the_headline(tmp_path, counts, scoring, baseline):
    result = run(tmp_path, *classes(counts), steps=[PCA], evaluate=True)
    assert set(table(result).scoring) == {scoring}
    assert_allclose(table(result).baseline, baseline)
    assert f"{baseline:#.4g} is the baseline" in str(result)
    assert "baseline" in (result.path / "report.html").read_text()


def test_a_class_too_rare_for_every_fold_is_scored_by_log_loss(tmp_path):
    found = table(run(tmp_path, *classes([197, 3]), steps=[PCA], evaluate=True))
    assert set(found.scoring) == {"neg_log_loss"}


def test_the_area_on_a_holdout_is_scikit_learns_and_has_an_error(tmp_path):
    (x, y), test = classes([900, 100]), np.arange(1000) % 4 == 0
    np.savez(tmp_path / "test.npz", X=x[test], y=y[test])
    section = {"test": str(tmp_path / "test.npz"), "learner": "lda"}
    found = table(run(tmp_path, x[~test], y[~test], steps=[PCA], evaluate=section))
    model = LinearDiscriminantAnalysis().fit(x[~test], y[~test])
    decisions, draws = model.decision_function(x[test]), np.random.default_rng(0)
    assert_allclose(found.score["all features"], roc_auc_score(y[test], decisions))
    again = [
        roc_auc_score(y[test][at], decisions[at]) for at in draws.integers(250, size=(50, 250))
    ]
    assert 0.5 < found.standard_error["all features"] / np.std(again) < 2.5


@pytest.mark.parametrize("scoring", FIDELITY_SCORINGS)
@pytest.mark.parametrize("gaps", [False, True])
def test_leaving_a_huge_column_unscaled_wins_no_comparison(tmp_path, scoring, gaps):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 2)) @ random.normal(size=(2, 10)) + random.normal(
        0, 0.5, (400, 10)
    )
    x = np.c_[x, random.normal(0, 1000, 400)]
    x[::7, 3] = np.nan if gaps else x[::7, 3]
    lists = {
        "raw": ["impute", PCA],
        "scaled": [{"impute": {"strategy": "median"}}, "standardize", PCA],
    }
    found = table(run(tmp_path, x, compare=lists, evaluate={"scoring": scoring}))
    assert found.chosen.to_dict() == {"raw": False, "scaled": True}
    assert found.baseline.nunique() == 1 and (found.score > found.baseline).all()


def test_a_result_from_before_a_correction_is_not_already_done(tmp_path):
    job = {"input": "example:wine", "steps": ["standardize", "select_filter"], "output": tmp_path}
    manifest = dimpipe.run(job).path / "run.json"
    assert dimpipe.run(job).reused
    manifest.write_text(manifest.read_text().replace('"revisions"', '"unknown"'))
    with pytest.raises(JobError, match=r"select_filter.*corrected since.*--overwrite"):
        dimpipe.run(job)
    assert not dimpipe.run(job, overwrite=True).reused


@pytest.mark.parametrize("width", [150, 400])
def test_as_many_columns_as_rows_do_not_sink_the_default_for_numbers(tmp_path, width):
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(200, width)), random.normal(size=200)
    null = table(run(tmp_path, x, noise, steps=["standardize"], evaluate=True))
    assert (abs(null.score - null.baseline) < 3 * null.standard_error).all()
    y = x[:, :150].sum(axis=1) + noise
    planted = table(run(tmp_path, x, y, steps=["standardize"], evaluate=True))
    assert (planted.score > planted.baseline + 3 * planted.standard_error).all()


@pytest.mark.parametrize("levels", [(50,), (12, 12), (8, 8, 8)])
def test_one_hot_rows_that_repeat_are_not_copies(tmp_path, levels):
    random = np.random.default_rng(0)
    codes = [random.integers(count, size=1500) for count in levels]
    x = np.hstack([np.eye(count)[own] for count, own in zip(levels, codes, strict=True)])
    result = run(tmp_path, x, codes[0] % 2, steps=["standardize"], evaluate=True)
    assert "identical rows" not in str(result) and (table(result).score == 1).all()


@pytest.mark.parametrize(
    ("learners", "scoring"),
    [(["ridge", "knn"], "balanced_accuracy"), (["lda", "knn"], "neg_brier_score")],
)
def test_swept_learners_share_a_scoring_when_a_class_is_too_rare(tmp_path, learners, scoring):
    sweep = {"evaluate.learner": learners}
    found = table(run(tmp_path, *classes([197, 3]), steps=["standardize"], sweep=sweep))
    assert found.scoring.tolist() == [scoring, scoring]


def test_standardizing_later_in_a_list_also_sets_the_reference(tmp_path):
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(300, 2)) @ random.normal(size=(2, 7)), random.normal(0, 1e4, 300)]
    every = {"select_filter": {"criterion": "variance", "n_features": 8}}
    found = table(run(tmp_path, x, compare={"raw": [PCA], "scaled": [every, "standardize", PCA]}))
    assert found.chosen["scaled"]


def test_an_earlier_result_of_absent_chunks_is_not_already_done(tmp_path):
    job = {"input": "example:wine", "steps": ["pca"], "output": tmp_path}
    path = dimpipe.run(job).path / "run.json"
    manifest = json.loads(path.read_text())
    del manifest["revisions"]
    path.write_text(json.dumps(manifest))
    assert dimpipe.run(job).reused
    notice = "X: 1 of 8 chunks are absent and read as the fill value (0.0)."
    path.write_text(json.dumps(manifest | {"notices": [notice]}))
    with pytest.raises(JobError, match="absent chunks"):
        dimpipe.run(job)
