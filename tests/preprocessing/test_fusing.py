"""Large sparse data takes compiled shortcuts, which must give what dense NumPy does."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.arrays import strips
from dimpipe.base.inputs import as_dataset
from dimpipe.data import fusing
from dimpipe.data.density import with_measured_density
from dimpipe.stats import moments
from dimpipe.storage import stacked
from dimpipe.storage.source import MemorySource

STEPS = {
    "sum": lambda: dimpipe.Normalize(target_sum=100),
    **{norm: lambda norm=norm: dimpipe.Normalize(norm) for norm in ("l1", "l2", "max")},
    "log": dimpipe.Log1p,
    "weight": lambda: dimpipe.Weight({"1": 3}),
    "choose": lambda: dimpipe.FilterSelector("variance", n_features=6),
    "filter": lambda: dimpipe.FilterColumns(min_nonzero=3),
    "clip": lambda: dimpipe.Standardize(clip=2),
    "cap": lambda: dimpipe.Standardize(with_mean=False, clip=2),
}


@pytest.fixture(autouse=True)
def all_data_is_large(monkeypatch):
    monkeypatch.setattr(fusing, "LEAST_FUSED_BYTES", 0)
    monkeypatch.setattr(moments, "_STRIP_FLOPS", 0)


def counts(rows, width):
    x = np.random.default_rng(0).poisson(np.geomspace(0.01, 2, width), (rows, width)) ** 3.0
    x[:, -1] += 50
    x[3] = 0
    return x


@settings(max_examples=60)
@given(
    names=st.lists(st.sampled_from([name for name in STEPS if name != "clip"]), max_size=4),
    last=st.sampled_from(list(STEPS)),
    order=st.permutations(range(14)),
)
def test_fused_edits_give_the_values_of_dense_ones(names, last, order, small_blocks):
    x, rows = counts(40, 14), np.arange(40) % 5 > 0
    chain = dimpipe.Pipeline([STEPS[name]() for name in [*names, last]]).fit(x[:, order[:12]])
    data = as_dataset(scipy.sparse.csr_array(x)).select_columns(order[:12]).select_rows(rows)
    edited = chain.transform(data)
    assert fusing.fused(edited) is not edited
    assert_allclose(edited.to_numpy(), chain.transform(x[rows][:, order[:12]]), atol=1e-10)


def test_the_usual_edits_of_counts_are_one_loop():
    steps = [STEPS[name]() for name in ("filter", "sum", "log", "choose", "clip")]
    edited = dimpipe.Pipeline(steps).fit_transform(
        as_dataset(scipy.sparse.csr_array(counts(40, 14)))
    )
    assert (len(edited.stages), len(fusing.fused(edited).stages)) == (3, 1)


def test_values_that_need_care_get_it():
    x = scipy.sparse.csr_array([[3e-200, 4e-200, 0], [1, -2, np.nan]])
    left = as_dataset(x).select_columns([0, 1])
    assert_allclose(dimpipe.Normalize().fit_transform(left).to_numpy()[0], [0.6, 0.8])
    with pytest.raises(dimpipe.DimpipeError, match="row 1: an earlier step"):
        dimpipe.Log1p().fit_transform(left).to_numpy()
    with pytest.raises(dimpipe.DimpipeError, match="row 1, column 2: the value is NaN"):
        dimpipe.Normalize().fit_transform(as_dataset(x).select_columns([2, 0])).to_numpy()


def test_stacked_files_have_their_columns_lined_up(monkeypatch):
    monkeypatch.setattr(stacked, "_MANY_ENTRIES", 0)
    x, orders = counts(20, 6), np.array([[5, 3, -1, 4], [2, 3, 4, 5], [5, 5, 3, 4]])
    parts = [stacked.StackedPart(MemorySource(scipy.sparse.csr_array(x)), one) for one in orders]
    found = dimpipe.Dataset(stacked.StackedSource(parts, "x", 4)).to_numpy()
    assert_allclose(found, np.vstack([x[:, one] * (one >= 0) for one in orders]))


def test_the_density_of_chosen_columns_is_their_own():
    x = counts(256, 50)
    data = as_dataset(scipy.sparse.csr_array(x)).select_columns(range(40, 50))
    assert with_measured_density(data).density == pytest.approx(np.mean(x[:, 40:] != 0), rel=0.01)


@pytest.mark.parametrize("count", [1, 16, 33, 50, 112])
def test_products_by_strips_are_numpys(count, monkeypatch):
    monkeypatch.setattr(strips, "_PANEL_ROWS", 70)
    x, random = counts(90, 300).astype(np.float32), np.random.default_rng(0)
    unsorted = scipy.sparse.csr_array(x[:, ::-1])[:, np.arange(300)[::-1]]
    for rows in (scipy.sparse.csr_array(x), unsorted):
        for dense, transposed in ((x, False), (x.T, True)):
            factor = random.random((dense.shape[1], count), np.float32)
            assert_allclose(strips.product(rows, factor, transposed), dense @ factor, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_the_scatter_matrix_by_strips_is_numpys(dtype, tolerance):
    x, weights = counts(500, 301), np.arange(500) % 3 + 1
    x[:, 7] += 1e6
    data = as_dataset(scipy.sparse.csr_array(x.astype(np.float32))).labelled("weights", weights)
    assert moments.scatters_by_strips(data)
    found = moments.scatter_moments(data, np.dtype(dtype))
    expected = np.cov(x.T, fweights=weights) * (weights.sum() - 1)
    units = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    assert found.precision == dtype
    assert_allclose(found.scatter / units, expected / units, atol=tolerance)


def test_products_by_strips_take_entries_that_lie_apart_in_memory():
    x, factor = counts(30, 20), np.random.default_rng(0).random((20, 16))
    rows = scipy.sparse.csr_array(x)
    rows.data, rows.indices = (np.repeat(part, 2)[::2] for part in (rows.data, rows.indices))
    assert_allclose(strips.product(rows, factor, transposed=False), x @ factor)


def test_read_only_rows_are_edited():
    x = counts(30, 20)
    rows = scipy.sparse.csr_array(x)
    rows.data.flags.writeable = rows.indices.flags.writeable = False
    assert_allclose(dimpipe.Log1p().fit_transform(as_dataset(rows)).to_numpy(), np.log1p(x))


@pytest.mark.parametrize(("value", "fault"), [(-7, "an earlier step"), (np.nan, "NaN or missing")])
def test_a_later_imputation_hides_no_bad_value(value, fault):
    x = counts(30, 8)
    steps = dimpipe.Log1p(), STEPS["cap"](), dimpipe.Impute()
    chain = dimpipe.Pipeline(list(steps)).fit(scipy.sparse.csr_array(x[:, 1:]))
    x[5, 4] = value
    data = as_dataset(scipy.sparse.csr_array(x)).select_columns(range(1, 8))
    with pytest.raises(dimpipe.DimpipeError, match=f"row 5.*{fault}"):
        chain.transform(data).to_numpy()
