"""What `apply` says of new rows, and does about their gaps."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import DimpipeError

X = np.random.default_rng(0).standard_normal((60, 4)) * [4, 1, 3, 2]
PCA = {"pca": {"n_components": 2}}
KEEP_TWO = {"select_filter": {"criterion": "variance", "n_features": 2}}


@pytest.fixture(params=["csv", "npy", "npz"])
def applied(request, tmp_path):
    def saved(name, x):
        path = tmp_path / f"{name}.{request.param}"
        if request.param == "csv":
            pd.DataFrame(x, columns=list("abcd")).to_csv(path, index=False)
        elif request.param == "npy":
            np.save(path, x.astype(np.float32))
        else:
            scipy.sparse.save_npz(path, scipy.sparse.csr_array(x))
        return str(path)

    def apply(steps, new, training=X):
        job = {"input": saved("old", training), "steps": ["impute", *steps]}
        model = dimpipe.run(job | {"output": str(tmp_path / "model")})
        return str(dimpipe.apply(model, saved("new", new), tmp_path / "out.csv"))

    return apply


def without(x, rows, columns):
    x = x.copy()
    x[rows, columns] = np.nan
    return x


def test_the_new_gaps_are_counted_and_other_figures_are_marked(applied):
    summary = applied([PCA], without(X, slice(5), [1, 3]), without(X, 0, 0))
    assert "10 missing values filled, in 2 columns" in summary
    assert "in training: 2 components" in summary


@pytest.mark.parametrize(("steps", "column"), [([], 1), (["standardize", PCA], 1), ([KEEP_TWO], 2)])
def test_a_column_that_is_empty_in_twenty_rows_is_refused(applied, steps, column, tmp_path):
    with pytest.raises(DimpipeError, match=f'none in these 20 rows: "({column}|{"abcd"[column]})"'):
        applied(steps, without(X[:20], slice(None), column))
    assert not (tmp_path / "out.csv").exists()


def test_a_column_may_be_empty_in_fewer(applied):
    assert "19 missing values filled" in applied([PCA], without(X[:19], slice(None), 1))


def test_a_column_that_is_not_kept_may_be_empty(applied):
    assert " 0 missing values" in applied([KEEP_TWO, "standardize"], without(X, slice(None), 1))


def test_a_column_that_was_empty_in_training_may_be_so_again(applied):
    empty = without(X, slice(None), 1)
    assert "60 rows x" in applied(["standardize"], empty, empty)


def test_an_outer_join_lets_impute_fill_a_column_that_new_rows_lack(tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 2))
    np.savetxt(tmp_path / "old.csv", x, delimiter=",", header="a,b", comments="")
    np.savetxt(tmp_path / "new.csv", x[:, 1], header="b", comments="")
    job = {"input": tmp_path / "old.csv", "steps": ["impute"], "output": tmp_path / "model"}
    outer = {"input.join": "outer"}
    result = dimpipe.apply(dimpipe.run(job), tmp_path / "new.csv", tmp_path / "new", outer)
    expected = np.column_stack([np.full(30, x[:, 0].mean()), x[:, 1]])
    np.testing.assert_allclose(dimpipe.read(result).to_numpy(), expected)
    assert "30 cells there count as missing" in str(result)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "last",
    [
        {"pca": {"n_components": 3}},
        {"pca": {"n_components": 3, "whiten": True, "rotation": "promax"}},
        {"svd": {"n_components": 3}},
    ],
)
def test_least_squares_fits_each_row_on_the_columns_that_it_has(tmp_path, last, sparse):
    random = np.random.default_rng(0)
    x = random.lognormal(size=(40, 12))
    new = np.where(random.random(x.shape) < np.linspace(0, 1, 40)[:, None], np.nan, x)
    np.save(tmp_path / "old.npy", x)
    path = tmp_path / ("new.npz" if sparse else "new.npy")
    scipy.sparse.save_npz(path, scipy.sparse.csr_array(new)) if sparse else np.save(path, new)
    steps = ["impute", "log1p", "standardize", last]
    job = {"input": str(tmp_path / "old.npy"), "steps": steps, "output": str(tmp_path / "model")}
    fitted = dimpipe.load(model := dimpipe.run(job))
    done = dimpipe.apply(model, path, tmp_path / "out.npy", least_squares=True)
    assert f"in {np.sum(np.isnan(new).sum(axis=1) > 6)} of 40 rows" in str(done)

    logs = np.log1p(x)
    whole, rows = ((one - logs.mean(0)) / logs.std(0, ddof=1) for one in (logs, np.log1p(new)))
    axes = np.linalg.svd(whole)[2][:3].T
    points = [axes @ np.linalg.lstsq(axes[row == row], row[row == row])[0] for row in rows]
    assert_allclose(np.load(tmp_path / "out.npy"), fitted[-1].transform(points), atol=1e-7)


@pytest.mark.parametrize(
    ("steps", "reason"), [([KEEP_TWO], "needs pca or svd"), (["normalize", PCA], "whole rows")]
)
def test_least_squares_refuses_what_it_cannot_fit(tmp_path, steps, reason):
    np.save(path := tmp_path / "x.npy", X)
    model = dimpipe.run({"input": str(path), "steps": steps, "output": str(tmp_path / "model")})
    with pytest.raises(DimpipeError, match=reason):
        dimpipe.apply(model, path, tmp_path / "out.npy", least_squares=True)
