"""`impute`, `normalize`, `log1p` and `weight`."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import normalize

import dimpipe
from dimpipe import DimpipeError
from dimpipe.preprocessing import impute as impute_module
from tests.oracles import matrices

LAYOUTS = st.sampled_from([np.asarray, scipy.sparse.csr_array, lambda x: da.from_array(x, (7, -1))])


def dense(rows):
    return rows.toarray() if scipy.sparse.issparse(rows) else np.asarray(rows)


@pytest.mark.parametrize("strategy", ["mean", "median", "constant"])
@given(x=matrices(), layout=LAYOUTS, ties=st.booleans())
def test_impute_agrees_with_scikit_learn(strategy, x, layout, ties, monkeypatch):
    monkeypatch.setattr(impute_module, "_MOST_BINS", 4)
    x = x.round() if ties else x**5
    x[1:][np.random.default_rng(0).random(x[1:].shape) < 0.3] = np.nan
    expected = SimpleImputer(strategy=strategy, fill_value=2.5).fit_transform(x)
    found = dimpipe.Impute(strategy, 2.5).fit_transform(layout(x))
    assert_allclose(dense(found), expected, rtol=1e-10)


@pytest.mark.parametrize("norm", ["l2", "l1", "max"])
@given(x=matrices(), layout=LAYOUTS)
def test_normalize_agrees_with_scikit_learn(norm, x, layout):
    x[1] = x[-1] = 0
    assert_allclose(dense(dimpipe.Normalize(norm).fit_transform(layout(x))), normalize(x, norm))


def test_counts_stay_sparse_through_normalize_log1p_and_weight():
    counts = np.random.default_rng(0).poisson(0.8, (30, 8)).astype(np.uint8)
    counts[:, 0] += 200
    weights = np.arange(1.0, 9)
    steps = [dimpipe.Normalize(target_sum=1e4), dimpipe.Log1p(), dimpipe.Weight(weights)]
    found = dimpipe.Pipeline(steps).fit_transform(scipy.sparse.csr_array(counts))
    assert found.nnz == np.count_nonzero(counts)
    assert_allclose(found.toarray(), np.log1p(1e4 * counts / counts.sum(axis=1)[:, None]) * weights)


@pytest.mark.parametrize("value", [-1, -2])
def test_a_value_with_no_logarithm_is_named(value):
    with pytest.raises(DimpipeError, match="row 1: an earlier step"):
        dimpipe.Log1p().fit_transform(np.array([[1.0], [value]]))


def test_weights_go_by_name_and_mistakes_are_named():
    frame = pd.DataFrame(np.ones((2, 2)), columns=["age", "height"])
    assert_allclose(dimpipe.Weight({"height": 3}).fit_transform(frame), [[1, 3], [1, 3]])
    for weights, complaint in [
        ({"hieght": 3}, 'Did you mean "height"'),
        ([1], "given 1 weights"),
        ([1, 0], "positive"),
        ("coslat", 'no coordinate "lat"'),
    ]:
        with pytest.raises(DimpipeError, match=complaint):
            dimpipe.Weight(weights).fit(frame)


@given(x=matrices(), layout=LAYOUTS)
def test_the_median_sum_is_that_of_the_fitted_rows_with_any(x, layout):
    x = np.abs(x) + 1
    x[0], weights = 0, np.arange(len(x)) % 3 + 1
    step = dimpipe.Normalize(target_sum="median").fit(layout(x), sample_weight=weights)
    median = np.median(np.repeat(x.sum(axis=1), weights)[1:])
    assert_allclose(dense(step.transform(layout(7 * x[1:]))).sum(axis=1), median)


@given(layout=LAYOUTS)
def test_idf_gives_the_tf_idf_of_scikit_learn(layout):
    counts = np.random.default_rng(0).poisson(np.linspace(0, 3, 9), (40, 9))
    steps = dimpipe.Pipeline([dimpipe.Weight("idf"), dimpipe.Normalize()]).fit(layout(counts[:25]))
    expected = TfidfTransformer().fit(counts[:25]).transform(counts[25:])
    assert_allclose(dense(steps.transform(layout(counts[25:]))), expected.toarray())


def test_weights_come_from_an_annotation_of_the_columns():
    var = pd.DataFrame({"length": [2, 5], "gappy": [1, np.nan], "kind": "gene"}, index=["a", "b"])
    cells = pytest.importorskip("anndata").AnnData(np.ones((1, 2)), var=var)
    assert_allclose(dimpipe.Weight("length").fit(cells).weights_, [2, 5])
    for name, complaint in [("lenght", 'mean "length"'), ("gappy", '"b"'), ("kind", "no numbers")]:
        with pytest.raises(DimpipeError, match=complaint):
            dimpipe.Weight(name).fit(cells)
