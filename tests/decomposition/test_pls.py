"""`pls` gives the scores of NIPALS, by either solver, for every kind of target."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression

import dimpipe
from dimpipe.decomposition.supervised import pls
from dimpipe.errors import DataError

RANDOM = np.random.default_rng(0)
CAUSES = RANDOM.exponential(size=(80, 4))
X = np.maximum(CAUSES @ RANDOM.normal(size=(4, 12)) + RANDOM.normal(size=(80, 12)), 0)
X *= np.geomspace(0.1, 10, 12)
Y = CAUSES[:, :3] * [1, 10, 100] + 1e4
CLASSES = CAUSES.argmax(axis=1)
TARGETS = {
    "number": (Y[:, 0], Y[:, 0]),
    "numbers": (Y, Y),
    "classes": (np.array(list("abcd"))[CLASSES], np.eye(4)[CLASSES]),
}
TABLE = pd.DataFrame(np.hstack([X, Y]), columns=list("abcdefghijkluvw"))


def nipals(x, y, count=4, scale=True):
    return PLSRegression(count, scale=scale, tol=1e-22, max_iter=5000).fit(x, y)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", ["moments", "passes"])
@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "sparse, weighted and unscaled"])
def test_scores_and_vip_are_those_of_nipals(solver, kind, plain, monkeypatch):
    monkeypatch.setattr(pls, "FEW_COLUMNS", 100 if solver == "moments" else 0)
    (y, numbers), weights = TARGETS[kind], None if plain else np.arange(80) % 3
    rows, x = (
        np.arange(80).repeat(1 if plain else weights),
        X if plain else scipy.sparse.csr_array(X),
    )
    ours = dimpipe.PLS(4, scale=plain).fit(x, y, sample_weight=weights)
    theirs = nipals(X[rows], numbers[rows], scale=plain)
    assert ours.solver_ == solver
    scores = theirs.transform(X)
    assert_allclose(ours.transform(x), scores, atol=1e-6)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-6)
    explained = (theirs.x_scores_**2).sum(axis=0) * (theirs.y_loadings_**2).sum(axis=0)
    vip = np.sqrt(12 * theirs.x_weights_**2 @ explained / explained.sum())
    assert_allclose(ours.vip_, vip, atol=1e-6)


def test_a_truncated_fit_is_a_smaller_fit():
    truncated, smaller = dimpipe.PLS(5).fit(X, Y).truncated(2), dimpipe.PLS(2).fit(X, Y)
    assert_allclose(truncated.transform(X), smaller.transform(X))
    assert_allclose(truncated.vip_, smaller.vip_)


def test_components_beyond_the_rank_are_zeros():
    x = np.column_stack([X[:, :2], X[:, 0] - X[:, 1], np.full(80, 0.1)])
    with pytest.warns(UserWarning, match="only 2 directions"):
        scores = dimpipe.PLS(4).fit_transform(x, Y)
    assert scores[:, :2].all() and not scores[:, 2:].any()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_job_takes_a_list_of_targets_and_new_rows_need_none(suffix, tmp_path):
    table, path = TABLE.copy(), tmp_path / f"x.{suffix}"
    table.loc[5, "v"] = np.nan
    getattr(table, f"to_{suffix}")(path, index=False)
    job = {"input": {"path": str(path), "target": list("uvw")}, "output": tmp_path / "out"}
    job |= {"steps": ["standardize", {"pls": {"n_components": 4}}]}
    with pytest.raises(DataError, match='"target" has no value'):
        dimpipe.run(job)
    job["input"] |= {"drop_incomplete_rows": True, "where": {"a": {"to": 0.5}}}
    result, kept = dimpipe.run(job | {"evaluate": {}}), (np.arange(80) != 5) & (X[:, 0] <= 0.5)
    expected, written = nipals(X[kept], Y[kept]).transform(X), dimpipe.read(result.path)
    assert_allclose(written.to_numpy(), expected[kept], atol=1e-6)
    assert_allclose(written.obs["w"].decoded(), Y[kept, 2])
    TABLE.iloc[:, :12].to_csv(tmp_path / "new.csv", index=False)
    dimpipe.apply(result.path, tmp_path / "new.csv", tmp_path / "scores.npy")
    assert_allclose(np.load(tmp_path / "scores.npy"), expected, atol=1e-6)


def test_listed_targets_are_never_features():
    data = dimpipe.read(TABLE, target=["u", "v"], columns=["a", "b", "u"])
    assert data.columns.tolist() == ["a", "b"]


def test_several_targets_are_refused_where_one_is_needed_or_if_they_are_text():
    with pytest.raises(DataError, match="lda takes one target, but there are 3"):
        dimpipe.LDA().fit(X, Y)
    with pytest.raises(DataError, match='"kind" holds values such as "a"'):
        dimpipe.read(TABLE.assign(kind="a"), target=["u", "kind"])
    with pytest.raises(DataError, match="y: expected numbers"):
        dimpipe.PLS().fit(X, np.full((80, 2), "a"))
