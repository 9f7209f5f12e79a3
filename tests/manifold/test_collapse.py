"""Heavy tails, outliers and repeated measurements leave an embedding spread out."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist, squareform
from scipy.stats import rankdata
from sklearn import manifold
from sklearn.datasets import load_digits, make_blobs, make_swiss_roll
from sklearn.neighbors import kneighbors_graph

import dimpipe
from dimpipe import LLE, DimpipeError, Isomap, LaplacianEigenmaps
from dimpipe.manifold import embedding
from dimpipe.manifold.trustworthiness import trustworthiness
from dimpipe.result.model import load_model, save_model
from tests.manifold.test_embeddings import METHODS, agreement, every_method

pytestmark = pytest.mark.filterwarnings("ignore:trustworthiness is only", "ignore:the neighbours")

ROLL, POSITION = make_swiss_roll(1000, random_state=0)
LOGNORMAL = np.random.default_rng(0).lognormal(size=(1200, 5))


def span(embedded):
    """Of the middle 90% of rows on the narrowest axis, in standard deviations."""
    low, high = np.percentile(embedded, [5, 95], axis=0)
    return ((high - low) / embedded.std(axis=0)).min()


def widened(x):
    """The same distances, in rows that stay sparse."""
    return scipy.sparse.hstack([x, scipy.sparse.csr_array((len(x), 200))], "csr")


@every_method
@pytest.mark.parametrize("form", [np.asarray, widened])
@pytest.mark.parametrize(
    "x", [LOGNORMAL, np.random.default_rng(0).standard_t(3, (1200, 4))], ids=["lognormal", "t"]
)
def test_heavy_tails_leave_fitted_and_new_rows_spread_out(method, form, x):
    step = METHODS[method]().fit(form(x[:800]))
    assert span(step.embedding_) > 1.5
    assert span(step.transform(form(x[800:]))) > 1.5
    assert_allclose(step.transform(form(x[:800])), step.embedding_, atol=1e-9)
    assert step.trustworthiness_ == pytest.approx(
        manifold.trustworthiness(x[:800], step.embedding_)
    )


@every_method
@pytest.mark.parametrize("size", [100, 1e5])
def test_outliers_leave_the_roll_unrolled(method, size):
    outliers = size * np.random.default_rng(0).standard_normal((8, 3))
    embedded = METHODS[method]().fit_transform(np.vstack([ROLL, outliers]))[:1000]
    assert max(agreement(axis, POSITION) for axis in embedded.T) > 0.95
    if method in ("isomap", "ltsa"):
        assert max(agreement(axis, ROLL[:, 1]) for axis in embedded.T) > 0.9


@every_method
@pytest.mark.parametrize(
    ("times", "noise"),
    [
        (2, 0.001),
        (3, 0.05),
        (30, 0.01),
        (1 + np.arange(1000) % 7, 0.01),
        ([20] * 4 + [1] * 996, 0.01),
    ],
    ids=["twice", "noisy", "30 times", "uneven", "a few"],
)
def test_repeated_measurements_lie_where_single_ones_do(method, times, noise):
    which = np.repeat(np.arange(1000), times)
    x = ROLL[which] + noise * np.random.default_rng(0).standard_normal((len(which), 3))
    step = METHODS[method](max_rows=len(x)).fit(x)
    assert len(step.points_) < 1060
    assert max(agreement(axis, POSITION[which]) for axis in step.embedding_.T) > 0.97
    if method in ("isomap", "ltsa"):
        assert agreement(step.embedding_[:, 1], ROLL[which, 1]) > 0.95
    assert_allclose(step.transform(x[::20]), step.embedding_[::20], atol=1e-5)


def test_sparse_clumps_are_merged_as_dense_ones_are_and_saved(tmp_path):
    x = np.repeat(ROLL, 3, axis=0) + 0.001 * np.random.default_rng(0).standard_normal((3000, 3))
    dense, step = LLE(method="ltsa").fit(x), LLE(method="ltsa").fit(widened(x))
    save_model(dimpipe.Pipeline([step]), tmp_path / "model.zarr")
    [loaded] = load_model(tmp_path / "model.zarr")
    assert_allclose(loaded.transform(widened(x)), dense.embedding_, atol=1e-6)
    assert f"{dense.n_merged_:,} rows in tight clumps" in loaded.findings()[2]


@pytest.mark.parametrize(
    "x",
    [
        np.random.default_rng(0).random((600, 1)) * [1, 2],
        np.arange(300.0)[:, None] * [1, 2],
        np.indices((20, 20)).reshape(2, -1).T,
        make_blobs(600, 10, centers=20, random_state=0)[0],
        load_digits().data,
    ],
    ids=["a line", "even steps", "a grid", "clusters", "digits"],
)
def test_chance_gaps_and_clusters_are_not_clumps(x):
    step = LaplacianEigenmaps().fit(x)
    assert (step.n_merged_, step.n_remote_) == (0, 0)


@pytest.mark.parametrize("method", ["isomap", "ltsa", "eigenmaps", "heat"])
def test_a_rare_cluster_stays_apart(method):
    x = np.random.default_rng(0).standard_normal((820, 5))
    x[800:] += 20
    embedded = METHODS[method]().fit_transform(x)
    nearest = kneighbors_graph(embedded, 1).indices
    assert np.mean(nearest[800:] >= 800) > 0.8


def test_a_fit_that_still_collapses_is_an_error(monkeypatch):
    monkeypatch.setattr(embedding, "_STIFFNESSES", (0, 0))
    with pytest.raises(DimpipeError, match=r"lle collapsed.* Raise n_neighbors"):
        LLE(method="ltsa").fit(LOGNORMAL)


def test_a_flat_sheet_with_heavy_tails_keeps_its_distances():
    x = np.random.default_rng(0).standard_cauchy((600, 2))
    step = Isomap().fit(x)
    assert step.n_remote_ > 0
    assert np.corrcoef(pdist(x), pdist(step.embedding_))[0, 1] > 0.99


def test_heat_weights_have_a_bandwidth_for_each_row():
    step = LaplacianEigenmaps(weights="heat").fit(ROLL[:500])
    distances = kneighbors_graph(ROLL[:500], 11, mode="distance").toarray()
    weights = (distances > 0) * np.exp(-((distances / distances.max(axis=1)[:, None]) ** 2))
    weights = (weights + weights.T) / 2
    degrees = np.diag(weights.sum(axis=1))
    vectors = scipy.linalg.eigh(degrees - weights, degrees, subset_by_index=(1, 2))[1]
    assert_allclose(np.abs(step.embedding_), np.abs(vectors), atol=1e-9)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, lambda x: x / 3 + 1000])
def test_tied_distances_take_their_mean_rank(form):
    random = np.random.default_rng(0)
    x = np.hstack([np.eye(60)[random.integers(60, size=300)] for _ in range(3)])
    embedded = random.standard_normal((300, 2))
    before, after = (squareform(pdist(rows)) + np.diag([np.inf] * 300) for rows in (x, embedded))
    ranks = np.take_along_axis(rankdata(before, axis=1), after.argsort(axis=1)[:, :5], axis=1)
    expected = 1 - 2 * np.maximum(ranks - 5, 0).sum() / (300 * 5 * (600 - 15 - 1))
    assert trustworthiness(form(x), embedded) == pytest.approx(expected)
    assert expected == pytest.approx(0.5, abs=0.03)
