"""`filter_rows` and `filter_columns`, against pandas."""

import csv

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression

import dimpipe
from dimpipe import DimpipeError, FilterColumns, FilterRows
from dimpipe.arrays.points import as_dense
from tests.oracles import store

pytestmark = pytest.mark.usefixtures("small_blocks")


def counts(seed, rows=60, width=12, gaps=0.0):
    """Allele counts in linked runs, with columns that are rare, constant and far from zero."""
    random = np.random.default_rng(seed)
    x = random.binomial(2, random.random(width) ** 2, (rows, width)).astype(float)
    for column in np.flatnonzero(random.random(width) < 0.5):
        x[:, column] = np.where(random.random(rows) < 0.9, x[:, column - 1], x[:, column])
    x[:, [3, 4]] = 0.1, 1.7
    return np.where(random.random(x.shape) < gaps * random.random(width), np.nan, x)


LAYOUTS = st.sampled_from([np.asarray, np.asfortranarray, scipy.sparse.csr_array])


@given(st.integers(0, 99), LAYOUTS, st.sampled_from([0, 0.3]))
def test_rows_are_those_that_pandas_keeps(seed, layout, gaps):
    frame = pd.DataFrame(x := counts(seed, gaps=gaps))
    total, nonzero = frame.sum(axis=1), (frame.fillna(0) != 0).sum(axis=1)
    low, high = total.quantile([0.1, 0.9]) + np.array([-0.01, 0.01])
    step = FilterRows(3, 10, low, high, 0.25, {"1*": 0.41})
    passes = [nonzero >= 3, nonzero <= 10, total >= low, total <= high]
    passes += [frame.isna().mean(axis=1) <= 0.25, ~(frame[[1, 10, 11]].sum(axis=1) / total > 0.41)]
    assert_array_equal(as_dense(step.fit_transform(layout(x))), x[np.all(passes, axis=0)])
    assert step.n_outside_.tolist() == [int((~one).sum()) for one in passes]


def test_a_share_is_of_the_columns_that_a_pattern_names():
    frame = pd.DataFrame([[1, 1, 8], [1, 0, 9], [0, 0, 0]], columns=["MT-A", "MT-B", "C"])
    step = FilterRows(max_share={"MT-*": 0.1}).fit(frame)
    assert step.get_mask(frame).tolist() == [False, True, True]
    assert step.findings() == ["1 of 3 rows dropped: 1 by max_share of MT-*"]
    with pytest.raises(DimpipeError, match=r'no column fits "mt-\*".*Did you mean "MT-\*"'):
        FilterRows(max_share={"mt-*": 0.1}).fit(frame)
    with pytest.raises(DimpipeError, match=r"leaves no row.*3 by min_sum"):
        FilterRows(min_sum=11).fit(frame)
    with pytest.raises(DimpipeError, match=r'no column fits "RP\*".*or remove it'):
        FilterRows(max_share={"RP*": 0.1}).fit(frame)
    with pytest.raises(DimpipeError, match=r"leaves no row.*held to the model's limits"):
        step.transform(frame[:1])


def kept_by_pandas(frame, window):
    mean, top = frame.mean(), frame.apply(lambda one: one.value_counts(normalize=True).max())
    passes = ((frame.fillna(0) != 0).sum() >= 3) & (frame.isna().mean() <= 0.2)
    passes &= (np.minimum(mean, 2 - mean) / 2 >= 0.031) & (top <= 0.8)
    left, kept = frame.columns[passes], []
    sizes = frame[left].corr().abs()
    for at, column in enumerate(left):
        near = [one for one in left[max(at - window, 0) : at] if one in kept]
        kept += [] if (sizes.loc[column, near] > 0.61).any() else [column]
    return kept


@given(
    st.integers(0, 99),
    LAYOUTS,
    st.sampled_from([0, 0.3]),
    st.sampled_from([(60, 12), (40, 150)]),
    st.sampled_from([1, 7, None]),
    st.booleans(),
)
def test_columns_are_those_that_pandas_keeps(seed, layout, gaps, shape, window, weighted):
    x = counts(seed, *shape, gaps)
    repeats = np.random.default_rng(seed).integers(0, 4, len(x)) if weighted else None
    step = FilterColumns(None, 3, 0.2, 0.031, 0.8, 0.61, window)
    rows = as_dense(step.fit_transform(layout(x), sample_weight=repeats))
    frame = pd.DataFrame(np.repeat(x, repeats, axis=0) if weighted else x)
    expected = kept_by_pandas(frame, window or shape[1])
    assert step.get_support(indices=True).tolist() == expected
    assert_array_equal(rows, x[:, expected])


def test_constant_columns_correlate_with_nothing():
    x = np.full((50, 3), [0.1, 0.7, 1e9 / 3])
    assert FilterColumns(max_correlation=0.5).fit(x).get_support().all()


def test_a_window_reads_a_wide_store_twice_whatever_its_width(tmp_path):
    x = counts(0, 40, 600)
    with dimpipe.settings() as session:
        step = FilterColumns(max_correlation=0.61, window=5)
        step.fit(store(tmp_path / "x.zarr", x, (40, 50)))
    assert len(session.passes) == 2
    assert_array_equal(step.support_, step.unfitted().fit(scipy.sparse.csr_array(x)).support_)


def test_a_category_stays_or_goes_whole():
    frame = pd.DataFrame(
        {
            "size": np.arange(20.0),
            "usual": ["a"] * 19 + ["b"],
            "patchy": ["a", None, "b", None] * 5,
            "mixed": ["a"] * 10 + ["b"] * 9 + ["c"],
        }
    )
    data = dimpipe.read(frame, categorical="auto")
    step = FilterColumns(min_nonzero=2, max_missing=0.4, max_constant=0.9, max_correlation=0.5)
    assert step.fit_transform(data).variable_names().tolist() == ["size", "mixed"]
    assert step.findings() == ["2 of 4 columns dropped: 1 by max_missing, 1 by max_constant"]
    assert FilterRows(max_missing=0.2).fit(data).get_mask(data).tolist() == [True, False] * 10


@pytest.fixture
def cells(tmp_path):
    """A table whose target is linear in the full rows, and noise in the nearly empty ones."""
    random = np.random.default_rng(0)
    x, empty = random.random((200, 4)) + 0.1, random.random(200) < 0.3
    x[empty, 1:] = 0
    frame = pd.DataFrame(x, columns=list("abcd")).assign(id=np.arange(200), batch=["p", "q"] * 100)
    frame["y"] = np.where(empty, 50 * random.normal(size=200), x @ [1, 2, 3, 4])
    frame.to_csv(tmp_path / "cells.csv", index=False)
    source = {"path": tmp_path / "cells.csv", "target": "y", "keep": "batch"}
    return frame[~empty], {"input": source, "output": tmp_path / "result"}


@pytest.mark.parametrize(
    "evaluate", [{"learner": "linear"}, {"scoring": "neg_reconstruction_error"}]
)
def test_labels_follow_their_rows_in_evaluation_too(cells, tmp_path, evaluate):
    kept, job = cells
    steps = [{"filter_rows": {"min_nonzero": 2}}, "standardize", {"pca": {"n_components": 4}}]
    result = dimpipe.run(job | {"steps": steps, "evaluate": evaluate})
    with (result.path / "evaluation.csv").open() as file:
        scores = [float(row["score"]) for row in csv.DictReader(file)]
    assert_allclose(scores, 1 if "learner" in evaluate else 0, atol=1e-9)
    applied = dimpipe.apply(result, job["input"]["path"], tmp_path / "new.parquet")
    assert f"{200 - len(kept)} of 200 rows dropped" in str(applied)
    written = pd.read_parquet(tmp_path / "new.parquet")
    assert written.id.tolist() == kept.id.tolist() and written.batch.tolist() == kept.batch.tolist()
    scores = written.filter(like="pca")
    assert LinearRegression().fit(scores, kept.y).score(scores, kept.y) == pytest.approx(1)


def test_scores_on_different_rows_are_not_compared(cells):
    job = cells[1] | {"steps": [{"filter_rows": {"min_nonzero": 1}}, "pca"]}
    with pytest.raises(DimpipeError, match="different rows"):
        dimpipe.run(job | {"sweep": {"filter_rows.min_nonzero": [1, 2]}})
