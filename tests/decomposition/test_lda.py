"""`lda` gives Fisher's axes, by either solver, and learns nothing from held-out rows."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier

import dimpipe
from dimpipe.decomposition.supervised import lda
from dimpipe.errors import DataError


def planted(rows, columns, seed=0, shift=1.0):
    """Four unequal classes; sparse, skewed and correlated columns in mixed units."""
    random = np.random.default_rng(seed)
    y = random.choice(4, rows, p=[0.4, 0.3, 0.2, 0.1])
    x = random.normal(size=(rows, 3)) @ random.normal(size=(3, columns))
    x += random.exponential(size=x.shape) + shift * random.normal(size=(4, columns))[y]
    return np.maximum(x, 0) * np.geomspace(1e-3, 1e3, columns), y


def fisher_scores(x, y, shrinkage, weights):
    totals = np.bincount(y, weights)
    means = np.array([np.average(x[y == one], 0, weights[y == one]) for one in range(4)])
    mean, inside = np.average(x, 0, weights), x - means[y]
    within = (inside.T * weights) @ inside / (totals.sum() - 4)
    within = (1 - shrinkage) * within + shrinkage * np.diag(within.diagonal())
    between = ((means - mean).T * totals) @ (means - mean)
    return (x - mean) @ scipy.linalg.eigh(between, within)[1][:, :-4:-1]


def assert_same_but_for_sign(found, expected, tolerance=1e-6):
    signs = np.sign(np.sum(found * expected, axis=0))
    assert_allclose(found * signs, expected, atol=tolerance * np.abs(expected).max())


def test_without_shrinkage_it_is_scikit_learns():
    x, y = load_wine(return_X_y=True)
    ours, theirs = dimpipe.LDA(shrinkage=0).fit(x, y), LinearDiscriminantAnalysis().fit(x, y)
    found, expected = ours.transform(x), theirs.transform(x)
    assert_same_but_for_sign(found / found.std(axis=0), expected / expected.std(axis=0))
    assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
    assert_allclose(ours.transform(ours.inverse_transform(found)), found, atol=1e-8)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("weighted", [False, True])
def test_both_solvers_find_the_shrunk_axes_of_wide_rows(form, weighted, monkeypatch):
    x, y = planted(60, 520)
    weights = np.arange(60) % 3 + 1 if weighted else None
    direct = dimpipe.LDA().fit(form(x), y, sample_weight=weights)
    monkeypatch.setattr(lda, "FEW_COLUMNS", 0)
    iterated = dimpipe.LDA().fit(form(x), y, sample_weight=weights)
    assert (direct.solver_, iterated.solver_) == ("moments", "passes")
    assert 0 < direct.shrinkage_ < 1 and iterated.shrinkage_ == pytest.approx(direct.shrinkage_)
    varies = x.std(axis=0) > 0
    counts = weights if weighted else np.ones(60)
    expected = fisher_scores(x[:, varies], y, direct.shrinkage_, counts)
    for step in (direct, iterated):
        assert_same_but_for_sign(step.transform(form(x)), expected)


def test_new_rows_are_told_apart_with_far_more_columns_than_rows():
    x, y = planted(260, 2500, shift=0.3)
    scores = dimpipe.LDA().fit(x[:80], y[:80]).transform(x)
    assert KNeighborsClassifier(1).fit(scores[:80], y[:80]).score(scores[80:], y[80:]) > 0.85


def test_scores_of_pca_are_not_shrunk_to_their_diagonal():
    x, y = planted(120, 200, shift=0.3)
    assert dimpipe.Pipeline([dimpipe.PCA(30), dimpipe.LDA()]).fit(x, y)[-1].shrinkage_ < 0.1
    assert dimpipe.LDA().fit(np.random.default_rng(0).normal(size=(120, 30)), y).shrinkage_ > 0.8


@pytest.mark.parametrize(("gap", "unit", "passes"), [(1, 1, 1), (1, 1e25, 1), (1e-3, 1, 2)])
def test_float32_products_stand_only_where_they_are_accurate(gap, unit, passes):
    x, y = planted(2000, 6)
    x[:, 0] = x[:, 5] + gap * 1e6 * x[:, 0]
    x = (x * unit).astype(np.float32)
    with dimpipe.settings() as session:
        step = dimpipe.LDA(shrinkage=0).fit(x, y)
    assert len(session.passes) == passes
    expected = fisher_scores(x.astype(float), y, 0, np.ones(2000))
    assert_same_but_for_sign(step.transform(x), expected, 1e-4)


@pytest.mark.parametrize("shrinkage", [0, "auto"])
def test_constant_and_separating_columns_do_no_harm(shrinkage):
    x, y = planted(200, 5, shift=0)
    x = np.column_stack([x, x[:, 0], np.full(200, 0.1), y == 0])
    first = dimpipe.LDA(shrinkage=shrinkage).fit_transform(x, y)[:, 0]
    assert abs(np.corrcoef(first, y == 0)[0, 1]) > 0.9999


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"n_components": 2}, np.arange(12) % 2, "2 classes and 20 feature.* at most 1"),
        ({"shrinkage": 0}, np.arange(12) % 2, "at most 10 columns"),
        ({}, np.arange(12), "a class of its own"),
        ({}, np.linspace(0, 1, 12), "needs classes"),
        ({}, np.ones(12), "one class"),
    ],
)
def test_what_has_no_answer_is_refused(parameters, y, message):
    with pytest.raises(DataError, match=message):
        dimpipe.LDA(**parameters).fit(planted(12, 20)[0], y)


@pytest.mark.parametrize("name", ["lda", "pls"])
def test_shuffled_labels_score_at_chance_in_a_sweep(name, tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(90, 400)), random.permutation(90) % 3
    np.savez(tmp_path / "x.npz", x=x, y=y)
    job = {"input": {"path": str(tmp_path / "x.npz"), "array": "x", "target": "y"}}
    job |= {"steps": [name], "sweep": {f"{name}.n_components": [1, 2]}}
    result = dimpipe.run(job | {"evaluate": {"learner": "knn"}, "output": tmp_path / "out"})
    assert pd.read_csv(result.path / "evaluation.csv").score.max() < 0.48
    # Fitted on all the rows, the same step would have passed for nearly perfect.
    leaked = getattr(dimpipe, name.upper())(2).fit_transform(x, y)
    assert KNeighborsClassifier().fit(leaked, y).score(leaked, y) > 0.9
