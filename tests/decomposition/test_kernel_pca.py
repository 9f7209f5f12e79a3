import re
from fractions import Fraction
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import decomposition
from sklearn.datasets import load_digits, make_circles
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel
from sklearn.svm import LinearSVC

import dimpipe
from dimpipe import DimpipeError, KernelPCA
from dimpipe.decomposition.kernel_pca import nystrom
from dimpipe.decomposition.kernel_pca.planning import IN_FLOAT32, WHITENING_BLOCKS
from dimpipe.result.model import load_model, save_model
from tests.oracles import matrices, store
from tests.processes import assert_inside_budget

pytestmark = pytest.mark.filterwarnings("ignore:the landmarks miss")

POSITIVE = ["rbf", "poly", "linear", "cosine", "laplacian"]
X, NEW = np.split(np.random.default_rng(0).normal(0.5, np.linspace(1, 2, 6), (340, 6)), [300])


def assert_same_scores(found, expected, tolerance):
    signs = np.sign(np.sum(found * expected, axis=0))
    spread = np.abs(expected).max(axis=0)
    assert_allclose(found * signs / spread, expected / spread, atol=tolerance, rtol=0)


def kernel_of(step, left, right):
    options = {"gamma": getattr(step, "gamma_", None), "degree": step.degree, "coef0": step.coef0}
    return pairwise_kernels(left, right, step.kernel, filter_params=True, **options)


def centred_eigenpairs(matrix, count):
    matrix = matrix - matrix.mean(axis=0)
    values, vectors = np.linalg.eigh(matrix - matrix.mean(axis=1, keepdims=True))
    return values[::-1][:count], vectors[:, ::-1][:, :count] * np.sqrt(values[::-1][:count])


def nystrom_matrix(step, x):
    to_landmarks = kernel_of(step, x, step.landmarks_)
    among = kernel_of(step, step.landmarks_, step.landmarks_)
    return to_landmarks @ np.linalg.pinv(among, 1e-13, hermitian=True) @ to_landmarks.T


@pytest.mark.parametrize("kernel", POSITIVE)
def test_with_all_rows_as_landmarks_it_matches_scikit_learn(kernel):
    ours = KernelPCA(5, kernel=kernel, gamma=0.1)
    theirs = decomposition.KernelPCA(5, kernel="precomputed", eigen_solver="dense")
    assert_same_scores(ours.fit_transform(X), theirs.fit_transform(kernel_of(ours, X, X)), 1e-9)
    assert_same_scores(ours.transform(NEW), theirs.transform(kernel_of(ours, NEW, X)), 1e-9)
    assert_allclose(ours.eigenvalues_, theirs.eigenvalues_, rtol=1e-9)
    assert ours.approximation_error_ == 0


def test_sigmoid_matches_the_positive_part_of_the_centred_matrix():
    step = KernelPCA(8, kernel="sigmoid", gamma=0.2, coef0=-1)
    scores = step.fit_transform(X)
    assert np.linalg.eigvalsh(kernel_of(step, X, X))[0] < -step.eigenvalues_[-1]
    values, expected = centred_eigenpairs(kernel_of(step, X, X), 8)
    assert_allclose(step.eigenvalues_, values, rtol=1e-9)
    assert_same_scores(scores, expected, 1e-8)


@pytest.mark.parametrize("n_landmarks", [30, 300])
@pytest.mark.parametrize("mean", [0, 1e7])
def test_the_linear_kernel_matches_pca(n_landmarks, mean):
    ours = KernelPCA(4, kernel="linear", n_landmarks=n_landmarks).fit(X + mean)
    pca = dimpipe.PCA(4).fit(X + mean)
    assert_allclose(ours.explained_variance_, pca.explained_variance_, rtol=1e-8)
    assert_same_scores(ours.transform(NEW + mean), pca.transform(NEW + mean), 1e-7)


@pytest.mark.parametrize("landmarks", ["kmeans", "uniform"])
@pytest.mark.parametrize("kernel", [*POSITIVE, "sigmoid"])
def test_it_matches_the_dense_approximation_on_the_same_landmarks(kernel, landmarks, small_blocks):
    step = KernelPCA(5, kernel=kernel, n_landmarks=40, landmarks=landmarks)
    scores = step.fit_transform(X)
    values, expected = centred_eigenpairs(nystrom_matrix(step, X), 5)
    assert_allclose(step.eigenvalues_, values, rtol=1e-7)
    assert_same_scores(scores, expected, 1e-6)
    assert_allclose(scores.var(axis=0, ddof=1), step.explained_variance_, rtol=1e-7)


def float64_eigenvalues(step, x):
    landmarks = step.landmarks_.astype(float)
    values, vectors = np.linalg.eigh(kernel_of(step, landmarks, landmarks))
    real = values > 1e-15 * values[-1]
    whitener = vectors[:, real] / np.sqrt(values[real])
    features = kernel_of(step, x.astype(float), landmarks) @ whitener
    features -= features.mean(axis=0)
    return np.linalg.eigvalsh(features.T @ features)[::-1][: step.n_components]


@pytest.mark.parametrize("gamma", [None, 30])
def test_float32_circles_keep_their_small_eigenvalues(gamma):
    x = make_circles(6000, factor=0.3, noise=0.05, random_state=0)[0].astype(np.float32)
    step = KernelPCA(32, gamma=gamma, n_landmarks=2000)
    scores = step.fit_transform(x)
    assert scores.dtype == np.float32
    assert_allclose(step.eigenvalues_, float64_eigenvalues(step, x), rtol=1e-6)
    assert_allclose(scores.var(axis=0, ddof=1, dtype=float), step.explained_variance_, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("columns", [3, 10, 60])
def test_float32_is_used_only_where_it_is_enough(kernel, columns):
    x = np.random.default_rng(0).normal(1000, np.arange(1, columns + 1) ** -0.5, (3000, columns))
    x = x.astype(np.float32)
    with dimpipe.settings() as session:
        step = KernelPCA(8, kernel=kernel, n_landmarks=500).fit(x)
    assert len(session.passes) == 2
    scores = step.transform(x)
    assert_allclose(scores.var(axis=0, ddof=1, dtype=float), step.explained_variance_, rtol=1e-4)
    step.landmarks_ = step.landmarks_ - 1000
    assert_allclose(step.eigenvalues_, float64_eigenvalues(step, x - 1000), rtol=1e-5)


def test_a_pass_that_proves_too_rough_is_made_again(monkeypatch):
    monkeypatch.setattr(nystrom, "_arithmetic_to_try", lambda *_: [IN_FLOAT32, WHITENING_BLOCKS])
    x = make_circles(1000, factor=0.3, noise=0.05, random_state=0)[0].astype(np.float32)
    step = KernelPCA(16, n_landmarks=300).fit(x)
    assert_allclose(step.eigenvalues_, float64_eigenvalues(step, x), rtol=1e-6)


@pytest.mark.parametrize("kernel", [*POSITIVE, "sigmoid"])
def test_repeated_rows_cost_no_accuracy(kernel):
    x = np.repeat(X[:12], 25, axis=0)
    step = KernelPCA(4, kernel=kernel, n_landmarks=150).fit(x)
    assert_allclose(step.eigenvalues_, centred_eigenpairs(kernel_of(step, x, x), 4)[0], rtol=1e-8)


@pytest.mark.parametrize("n_landmarks", [30, 40])
def test_a_polynomial_of_rows_far_from_zero_matches_exact_arithmetic(n_landmarks):
    x = X[:40, :3] + 1e7
    rational = np.vectorize(Fraction)(x)
    matrix = (rational @ rational.T + 1) ** 4
    matrix = matrix - matrix.sum(axis=0) / 40
    matrix = (matrix - matrix.sum(axis=1, keepdims=True) / 40).astype(float)
    step = KernelPCA(3, kernel="poly", gamma=1, degree=4, n_landmarks=n_landmarks)
    assert_same_scores(step.fit_transform(x), centred_eigenpairs(matrix, 3)[1], 1e-8)


def test_a_sigmoid_of_rows_far_from_zero_matches_long_arithmetic():
    x = X[:60] + 1e4
    step = KernelPCA(3, kernel="sigmoid").fit(x)
    long = x.astype(np.longdouble)
    matrix = np.tanh(step.gamma_ * long @ long.T + 1)
    matrix -= matrix.mean(axis=0)
    matrix -= matrix.mean(axis=1, keepdims=True)
    assert_allclose(step.eigenvalues_, centred_eigenpairs(matrix.astype(float), 3)[0], rtol=1e-7)


@pytest.mark.parametrize("n_landmarks", [200, 300])
def test_a_high_degree_does_not_overflow(n_landmarks):
    x = (X[:, :2] * 40).astype(np.float32)
    step = KernelPCA(3, kernel="poly", gamma=1, degree=20, n_landmarks=n_landmarks)
    scores = step.fit_transform(x)
    wide = x.astype(float)
    values, expected = centred_eigenpairs(kernel_of(step, wide, wide), 3)
    assert_allclose(step.eigenvalues_, values, rtol=1e-6)
    assert_same_scores(scores, expected, 1e-6)
    with pytest.raises(DimpipeError, match="Lower gamma or degree"):
        step.set_params(degree=90).fit(x)


def test_a_remote_outlier_does_not_disturb_the_other_rows():
    x = np.vstack([X[:100], np.full((2, 6), 1e9 / 7)])
    step = KernelPCA(4).fit(x)
    values = centred_eigenpairs(np.exp(-step.gamma_ * cdist(x, x, "sqeuclidean")), 4)[0]
    assert_allclose(step.eigenvalues_, values, rtol=1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly", "sigmoid"])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_default_width_follows_the_scale_of_the_data(kernel, scale):
    step = KernelPCA(3, kernel=kernel, n_landmarks=50)
    expected = step.fit_transform(X)
    assert_same_scores(step.fit_transform((X * scale).astype(np.float32)), expected, 1e-3)
    assert "from the data" in step.findings()[1]


def test_sigma_is_the_standard_deviation():
    assert KernelPCA(2, sigma=2).fit(X).gamma_ == 1 / 8


@pytest.mark.parametrize("landmarks", ["kmeans", "uniform"])
def test_landmarks_come_from_the_whole_of_sorted_data(landmarks, small_blocks):
    x = np.arange(5000.0)[:, None]
    step = KernelPCA(2, n_landmarks=100, landmarks=landmarks).fit(da.from_array(x, (500, 1)))
    assert np.histogram(step.landmarks_, 5, (0, 5000))[0].min() >= 10


def test_kmeans_landmarks_beat_uniform_ones_and_the_reported_error_is_true():
    x, errors = load_digits().data, {}
    for landmarks in ("kmeans", "uniform"):
        step = KernelPCA(5, n_landmarks=100, landmarks=landmarks).fit(x)
        exact, centring = kernel_of(step, x, x), np.eye(len(x)) - 1 / len(x)
        missed = np.linalg.norm(exact - nystrom_matrix(step, x))
        errors[landmarks] = missed / np.linalg.norm(centring @ exact @ centring)
        assert step.approximation_error_ == pytest.approx(errors[landmarks], rel=0.25)
    assert errors["kmeans"] < 0.7 * errors["uniform"]


def test_too_narrow_a_kernel_gets_a_notice():
    with pytest.warns(UserWarning, match="Raise n_landmarks"):
        KernelPCA(2, gamma=50, n_landmarks=30).fit(X)


@pytest.mark.parametrize("n_landmarks", [30, 300])
@pytest.mark.parametrize("x", [X[:, :2], np.ones((300, 2))], ids=["rank two", "constant"])
def test_components_that_do_not_exist_are_zero(x, n_landmarks):
    with pytest.warns(UserWarning, match="no positive eigenvalue"):
        scores = KernelPCA(4, kernel="linear", n_landmarks=n_landmarks).fit_transform(x)
    assert_array_equal(scores[:, 2:], 0)


@pytest.mark.parametrize("kernel", [*POSITIVE, "sigmoid"])
def test_wide_sparse_rows_stay_sparse_and_can_be_saved(kernel, tmp_path):
    x = scipy.sparse.random_array((200, 400), density=0.02, rng=0, format="lil")
    x[:, 0] = 50 + X[:200, :1] / 10
    x = x.tocsr()
    step = KernelPCA(3, kernel=kernel, n_landmarks=60)
    expected = step.fit_transform(x.toarray())
    assert_same_scores(step.fit_transform(x), expected, 1e-6)
    assert scipy.sparse.issparse(step.landmarks_)
    save_model(dimpipe.Pipeline([step]), tmp_path / "model.zarr")
    assert_same_scores(load_model(tmp_path / "model.zarr").transform(x.toarray()), expected, 1e-6)


@given(matrices(), st.integers(1, 20), st.sampled_from(POSITIVE), st.integers(1, 3))
def test_chunks_threads_and_sparsity_do_not_change_the_result(x, height, kernel, threads):
    step = KernelPCA(1, kernel=kernel, n_landmarks=10)
    expected = step.fit(x).eigenvalues_
    with dimpipe.settings(threads=threads):
        assert_allclose(step.fit(da.from_array(x, (height, -1))).eigenvalues_, expected, rtol=1e-8)
    assert_allclose(step.fit(scipy.sparse.csr_array(x)).eigenvalues_, expected, rtol=1e-8)


@pytest.mark.parametrize(
    "function",
    [lambda a, b: rbf_kernel(a, b, 0.1), lambda a, b: np.exp(-0.1 * np.sum((a - b) ** 2))],
    ids=["of matrices", "of rows"],
)
def test_a_function_serves_as_kernel_but_cannot_be_saved(function, tmp_path):
    step = KernelPCA(3, kernel=function, n_landmarks=20)
    named = KernelPCA(3, gamma=0.1, n_landmarks=20)
    assert_same_scores(step.fit_transform(X[:80]), named.fit_transform(X[:80]), 1e-9)
    with pytest.raises(DimpipeError, match="a function cannot be saved"):
        save_model(dimpipe.Pipeline([step]), tmp_path / "model.zarr")
    job = {"input": "example:circles", "steps": [{"kernel_pca": {"kernel": function}}]}
    with pytest.raises(DimpipeError, match="a function cannot be saved"):
        dimpipe.run(job | {"output": tmp_path / "out"})


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"gamma": 1, "sigma": 1}, "or remove gamma"),
        ({"kernel": "poly", "sigma": 1}, "Remove it"),
        ({"kernel": "rfb"}, 'Did you mean "rbf"'),
        ({"n_components": 20, "n_landmarks": 10}, "10 landmarks can give at most 10"),
        ({"kernel": lambda a, b: a - b}, "should take two matrices"),
    ],
)
def test_bad_parameters_are_explained(parameters, message):
    with pytest.raises(DimpipeError, match=message):
        KernelPCA(**parameters).fit(X)


def test_the_circles_job_separates_what_pca_cannot(command):
    job = Path(__file__).parents[2] / "configs/circles.yaml"
    assert command("run", job, "--set", "output=out").status == 0
    circles = dimpipe.read("example:circles")
    first = zarr.open_array("out/data.zarr/X")[:, 0]
    assert roc_auc_score(circles.target, first) in (0, 1)
    linear = dimpipe.PCA(2).fit_transform(circles.to_numpy())
    assert LinearSVC().fit(linear, circles.target).score(linear, circles.target) < 0.7


@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
def test_too_many_landmarks_are_refused_with_the_most_that_fit(kernel, tmp_path):
    x = np.random.default_rng(0).standard_normal((30_000, 20), np.float32)
    path = str(tmp_path / "x.zarr")
    store(path, x, (5000, 20))

    def job(count):
        step = {"kernel_pca": {"n_components": 8, "kernel": kernel, "n_landmarks": count}}
        return {"input": path, "steps": [step], "memory": "400MB", "output": tmp_path / "out"}

    with pytest.raises(DimpipeError, match="the most that fit") as refusal:
        dimpipe.run(job(20_000))
    most = int(re.search(r"n_landmarks: (\d+)", str(refusal.value))[1])
    with pytest.raises(DimpipeError, match=f"n_landmarks: {most}"):
        dimpipe.plan(job(most + 1))
    assert_inside_budget(tmp_path, job(most))
