from functools import partial

import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import procrustes
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from sklearn import manifold
from sklearn.datasets import load_digits, make_blobs, make_moons, make_s_curve, make_swiss_roll
from sklearn.neighbors import kneighbors_graph

import dimpipe
from dimpipe import LLE, DimpipeError, Isomap, LaplacianEigenmaps
from dimpipe.manifold import eigensolver, eigensolver_loops
from dimpipe.neighbors import search
from dimpipe.result.model import load_model, save_model
from tests.oracles import matrices, store
from tests.processes import assert_inside_budget

METHODS = {
    "isomap": Isomap,
    "lle": LLE,
    "ltsa": partial(LLE, method="ltsa"),
    "eigenmaps": LaplacianEigenmaps,
    "heat": partial(LaplacianEigenmaps, weights="heat"),
}
PEERS = {
    "isomap": manifold.Isomap,
    "lle": partial(manifold.LocallyLinearEmbedding, eigen_solver="dense"),
    "ltsa": partial(manifold.LocallyLinearEmbedding, eigen_solver="dense", method="ltsa"),
    "eigenmaps": partial(manifold.SpectralEmbedding, random_state=0),
}
ROLL, POSITION = make_swiss_roll(1500, random_state=0)
NEW, NEW_POSITION = make_swiss_roll(500, random_state=1)

every_method = pytest.mark.parametrize("method", METHODS)
pytestmark = pytest.mark.filterwarnings("ignore:trustworthiness is only")


def agreement(left, right):
    return abs(spearmanr(left, right).statistic)


def distinct_points(embedded):
    return len(np.unique(np.round(embedded / embedded.std(axis=0) / 0.001), axis=0))


@pytest.mark.parametrize("method", PEERS)
@pytest.mark.parametrize("x", [ROLL, make_s_curve(300, noise=0.02, random_state=0)[0]], ids=len)
def test_small_data_matches_scikit_learn(method, x):
    expected = PEERS[method](n_neighbors=12).fit_transform(x)
    assert procrustes(METHODS[method]().fit_transform(x), expected)[2] < 1e-8


@pytest.mark.parametrize("method", ["lle", "eigenmaps"])
def test_a_graph_of_many_dimensions_matches_scikit_learn(method):
    x = np.random.default_rng(0).standard_normal((1000, 8)) * np.linspace(2, 1, 8)
    expected = PEERS[method](n_neighbors=12).fit_transform(x)
    assert procrustes(METHODS[method]().fit_transform(x), expected)[2] < 1e-6


@pytest.mark.parametrize("method", ["isomap", "lle"])
def test_new_rows_land_where_scikit_learn_puts_them(method):
    ours, theirs = METHODS[method]().fit(ROLL[:700]), PEERS[method](n_neighbors=12).fit(ROLL[:700])
    turn = scipy.linalg.orthogonal_procrustes(ours.embedding_, theirs.embedding_)[0]
    assert_allclose(ours.transform(NEW) @ turn, theirs.transform(NEW), atol=1e-5)


def test_heat_weights_solve_the_generalized_eigenproblem():
    step = LaplacianEigenmaps(weights="heat", gamma=0.1).fit(ROLL[:600])
    weights = kneighbors_graph(ROLL[:600], 11, mode="distance")
    weights.data = np.exp(-0.1 * weights.data**2)
    weights = (weights + weights.T).toarray() / 2
    degrees = np.diag(weights.sum(axis=1))
    values, vectors = scipy.linalg.eigh(degrees - weights, degrees, subset_by_index=(1, 2))
    assert_allclose(step.eigenvalues_, values, rtol=1e-8)
    assert_allclose(np.abs(step.embedding_), np.abs(vectors), atol=1e-9)


def test_ltsa_places_new_rows_of_a_plane_exactly():
    random = np.random.default_rng(0)
    flat, axes = random.random((700, 2)), random.standard_normal((2, 5))
    embedded = LLE(method="ltsa").fit(flat[:600] @ axes).transform(flat @ axes)
    affine = np.column_stack([flat, np.ones(700)])
    assert_allclose(affine @ np.linalg.lstsq(affine, embedded)[0], embedded, atol=1e-8)


@every_method
@pytest.mark.parametrize(("rows", "max_rows"), [(1500, 20_000), (12_000, 4000)])
def test_the_swiss_roll_unrolls_for_training_rows_and_new_ones(method, rows, max_rows):
    x, position = make_swiss_roll(rows, random_state=0)
    x, position = x[np.argsort(position)], np.sort(position)
    step = METHODS[method](max_rows=max_rows)
    for embedded, points, truth in [
        (step.fit_transform(x), x, position),
        (step.transform(NEW), NEW, NEW_POSITION),
    ]:
        assert agreement(embedded[:, 0], truth) > 0.99
        if method in ("isomap", "ltsa"):
            assert agreement(embedded[:, 1], points[:, 1]) > 0.98
    assert ("a sample of 4,000 of the 12,000" in step.findings()[1]) == (rows > max_rows)


def test_residual_variance_shows_the_dimension():
    x = ROLL[:500]
    step = Isomap(3, n_neighbors=7).fit(x)
    geodesics = squareform(manifold.Isomap(n_neighbors=7).fit(x).dist_matrix_, checks=False)
    fits = [np.corrcoef(geodesics, pdist(step.embedding_[:, :count]))[0, 1] for count in (1, 2, 3)]
    assert_allclose(step.residual_variance_, 1 - np.square(fits), rtol=1e-6)


def test_trustworthiness_is_scikit_learns():
    x = np.random.default_rng(0).standard_normal((500, 5))
    step = Isomap().fit(x)
    assert step.trustworthiness_ == pytest.approx(manifold.trustworthiness(x, step.embedding_))


@every_method
def test_repeated_rows_change_nothing(method):
    which = np.r_[:500, np.repeat(np.arange(20), 30)]
    expected = METHODS[method]().fit_transform(ROLL[:500])[which]
    assert_array_equal(METHODS[method]().fit_transform(ROLL[which]), expected)


@every_method
@pytest.mark.parametrize(("dtype", "jitter"), [("f8", 1e-15), ("f4", 2e-7)])
def test_rows_that_differ_only_by_rounding_are_repeats(method, dtype, jitter):
    which = np.r_[:500, np.repeat(np.arange(10), 30)]
    x = ROLL[which]
    x[500:] *= 1 + jitter * np.random.default_rng(0).standard_normal((300, 3))
    x = x.astype(dtype)
    expected, step = METHODS[method]().fit_transform(x[:500])[which], METHODS[method]()
    assert_array_equal(step.fit_transform(x), expected)
    assert_array_equal(step.transform(x), expected)


@pytest.mark.filterwarnings("ignore:the neighbours fall")
def test_rows_that_share_a_huge_value_are_not_repeats():
    x = np.column_stack([ROLL[:300], 1e9 * (np.arange(300) % 5)])
    assert len(LaplacianEigenmaps().fit(x).points_) == 300


@every_method
@pytest.mark.parametrize("rows", [7, 12])
def test_no_more_rows_than_neighbours_keep_their_order(method, rows):
    line = np.arange(rows)[:, None] ** 1.1 * [1, 2]
    step = METHODS[method](1).fit(line)
    assert agreement(step.embedding_[:, 0], line[:, 0]) > 0.95
    assert agreement(step.transform(line + 0.3)[:, 0], line[:, 0]) > 0.95


@every_method
def test_wide_sparse_rows_stay_sparse_and_can_be_saved(method, tmp_path):
    # Each row has bumps at a place along a line, and one column has a large mean.
    place = np.random.default_rng(0).uniform(20, 980, (500, 1))
    x = np.maximum(20 - np.abs(np.arange(1000) - place), 0)
    x[:, 0] += 1e6
    x, new = x[:400], x[400:]
    dense, step = METHODS[method](1).fit(x), METHODS[method](1).fit(scipy.sparse.csr_array(x))
    assert scipy.sparse.issparse(step.points_)
    assert step.trustworthiness_ == pytest.approx(dense.trustworthiness_, abs=1e-3)
    save_model(dimpipe.Pipeline([step]), tmp_path / "model.zarr")
    loaded, tolerance = load_model(tmp_path / "model.zarr"), 1e-6 * dense.embedding_.std()
    for rows in (new, scipy.sparse.csr_array(new)):
        assert_allclose(loaded.transform(rows), dense.transform(new), atol=tolerance)
    assert_array_equal(loaded.transform(x), step.embedding_)


@every_method
@pytest.mark.filterwarnings("ignore:the neighbours fall")
@pytest.mark.parametrize(
    "x",
    [
        make_blobs(400, 10, centers=8, random_state=0)[0],
        make_moons(400, noise=0.03, random_state=0)[0],
    ],
    ids=["blobs", "moons"],
)
def test_data_in_pieces_does_not_collapse(method, x):
    step = METHODS[method]().fit(x)
    assert len(step.piece_sizes_) > 1
    assert manifold.trustworthiness(x, step.embedding_) > 0.9
    assert distinct_points(step.embedding_) >= 200


@every_method
def test_pieces_are_joined_and_reported(method):
    sheet = np.random.default_rng(0).random((900, 3)) * [1, 1, 0.02]
    x = sheet + np.repeat([[0, 0, 0], [3, 0, 0], [0, 50, 0]], [400, 300, 200], axis=0)
    with pytest.warns(UserWarning, match=r"3 pieces \(of 400, 300, 200 rows\)"):
        embedded = METHODS[method]().fit_transform(x)
    assert np.isfinite(embedded).all()
    assert distinct_points(embedded) > 200


@every_method
@pytest.mark.filterwarnings("ignore:the neighbours fall")
def test_coil20_does_not_collapse(method, reference_data):
    x = scipy.io.loadmat(reference_data / "COIL20.mat")["X"]
    step = METHODS[method](n_neighbors=10)
    embedded = step.fit_transform(x)
    assert len(step.piece_sizes_) > 1
    assert manifold.trustworthiness(x, embedded) > 0.91
    assert distinct_points(embedded) >= 200


@every_method
@pytest.mark.filterwarnings("ignore:the neighbours fall")
def test_an_outlier_does_not_take_over_an_axis(method):
    embedded = METHODS[method]().fit_transform(np.vstack([ROLL[:1000], [[0, 60, 12]]]))
    assert agreement(embedded[:1000, 0], POSITION[:1000]) > 0.95


@every_method
def test_a_ring_with_equal_eigenvalues_stays_a_ring(method):
    angles = np.linspace(0, 2 * np.pi, 600, endpoint=False)
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    count = 13 if method in ("eigenmaps", "heat") else 12
    assert procrustes(METHODS[method](n_neighbors=count).fit_transform(ring), ring)[2] < 1e-6


@every_method
@pytest.mark.parametrize(("scale", "mean"), [(1e-25, 0), (1e25, 0), (1, 1e3)])
def test_scale_and_mean_do_not_matter(method, scale, mean):
    step = METHODS[method]().fit((ROLL[:1000] * scale + mean).astype(np.float32))
    embedded = step.transform((NEW * scale + mean).astype(np.float32))
    assert embedded.dtype == np.float32
    assert agreement(embedded[:, 0], NEW_POSITION) > 0.99


@pytest.mark.filterwarnings("ignore:the neighbours fall")
@given(matrices(), st.integers(1, 20), st.sampled_from(list(METHODS)), st.integers(1, 3))
def test_chunks_threads_and_sparsity_do_not_change_the_result(x, height, method, threads):
    x = np.vstack([x, np.arange(4)[:, None] * np.ones(x.shape[1])])
    step = METHODS[method](1, max_rows=30)
    expected = step.fit_transform(x)
    with dimpipe.settings(threads=threads):
        assert_allclose(step.fit_transform(da.from_array(x, (height, -1))), expected, atol=1e-9)
    assert_allclose(step.fit_transform(scipy.sparse.csr_array(x)), expected, atol=1e-9)


@pytest.mark.parametrize(("rows", "n_neighbors"), [(65, 9), (1500, 7)])
def test_isomaps_paths_are_dijkstras(rows, n_neighbors):
    isomap = Isomap(n_neighbors=n_neighbors).fit(ROLL[:rows])
    expected = dijkstra(kneighbors_graph(ROLL[:rows], n_neighbors, mode="distance"), directed=False)
    assert_allclose(isomap.geodesics_ * isomap.unit_, expected, rtol=1e-12)


def test_an_approximate_search_reports_its_recall(monkeypatch):
    monkeypatch.setattr(search, "_MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(search, "_MAX_SCANNED_SHARE", 1)
    x = load_digits().data
    step = LaplacianEigenmaps().fit(x)
    assert "approximate neighbours (recall 9" in step.findings()[1]
    assert step.trustworthiness_ > 0.9
    assert_array_equal(step.transform(x), step.embedding_)


@pytest.mark.parametrize(
    ("step", "x", "message"),
    [
        (Isomap(), np.ones((50, 3)), "needs 4 distinct rows"),
        (Isomap(3, n_landmarks=3), ROLL, "more than n_components"),
        (Isomap(max_rows=3), ROLL, "Raise max_rows"),
        (LLE(5, n_neighbors=5, method="ltsa"), ROLL, "n_neighbors=7"),
        (LaplacianEigenmaps(gamma=1), ROLL, 'weights="heat"'),
        (LLE(), ROLL * 1e200, "too large to square"),
        (Isomap(), ROLL * 1e-170, "too small to square"),
    ],
)
def test_what_cannot_work_is_explained(step, x, message):
    with pytest.raises(DimpipeError, match=message):
        step.fit(x)


@every_method
def test_a_new_row_too_remote_to_measure_is_refused(method):
    with pytest.raises(DimpipeError, match="row 1: its values are too large"):
        METHODS[method]().fit(ROLL[:100]).transform(NEW[:2] * [[1], [1e200]])


def test_a_sample_too_large_for_the_budget_is_refused_before_reading():
    x = da.zeros((20_000, 100_000), chunks=(20, -1))
    with dimpipe.settings(memory="1GB") as session, pytest.raises(DimpipeError, match="svd"):
        Isomap().fit(x)
    assert session.passes == []


@pytest.mark.parametrize("method", ["lle", "ltsa", "eigenmaps"])
def test_factors_too_large_for_the_budget_are_done_without(method, monkeypatch):
    x = np.random.default_rng(0).random((600, 3)) * [2, 1.5, 1]
    expected = METHODS[method]().fit_transform(x)
    monkeypatch.setattr(eigensolver_loops, "factor_entries", lambda *pattern: 10**12)
    for name, value in {"_BLOCK_STEPS": 1, "_FEW_STEPS": 1}.items():
        monkeypatch.setattr(eigensolver, name, value)
    assert_allclose(METHODS[method]().fit_transform(x), expected, atol=1e-4 * expected.std())
    monkeypatch.setattr(eigensolver, "_MANY_STEPS", 5)
    with pytest.raises(DimpipeError, match=r"Factorizing .* lower max_rows"):
        METHODS[method]().fit(x)


@pytest.mark.parametrize("step", ["isomap", "lle", "laplacian_eigenmaps"])
def test_a_job_stays_inside_its_budget(step, tmp_path):
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((50, 3)))[0]
    x = (make_swiss_roll(100_000, random_state=0)[0] @ axes.T).astype(np.float32)
    store(tmp_path / "x.zarr", x, (10_000, 50))
    steps = [{step: {"max_rows": 5000}}]
    assert_inside_budget(tmp_path, {"input": "x.zarr", "steps": steps, "memory": "650MB"})


def test_a_job_on_wide_sparse_rows_stays_inside_its_budget(tmp_path):
    x = scipy.sparse.random_array((4000, 200_000), density=5e-4, rng=0, format="csr")
    scipy.sparse.save_npz(tmp_path / "x.npz", x, compressed=False)
    job = {"input": "x.npz", "steps": [{"isomap": {"max_rows": 3000}}], "memory": "900MB"}
    assert_inside_budget(tmp_path, job)


def test_a_lowered_neighbourhood_is_saved(tmp_path):
    step = LaplacianEigenmaps().fit(ROLL[:9])
    save_model(dimpipe.Pipeline([step]), tmp_path / "model.zarr")
    [loaded] = load_model(tmp_path / "model.zarr")
    assert "neighbourhoods of 4 rows" in loaded.findings()[-1]
    assert_array_equal(loaded.transform(NEW), step.transform(NEW))
