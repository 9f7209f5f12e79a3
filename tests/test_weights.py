"""Whole weights equal repeated rows, fractional ones keep tests honest, and none is ignored."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.arrays.points import as_dense
from dimpipe.base.inputs import as_dataset
from dimpipe.errors import JobError
from dimpipe.storage.labels import StoredLabels
from tests.oracles import store
from tests.test_chains import LAST, TOLERANCES, built, needs, rows_and_targets

pytestmark = pytest.mark.filterwarnings("ignore")

REFUSING = {
    *("kernel_pca", "isomap", "lle", "laplacian_eigenmaps", "umap", "nmf", "ica"),
    *("entropy", "conditional_entropy", "mutual_information", "mrmr", "cfs"),
    *("consistency", "relief", "tree", "knn", "kmeans", "kernel_ridge"),
}
# These count or trace the rows as they were read, not what was learned from them.
OF_THE_ROWS = {
    "row_totals",
    "n_outside",
    "n_dropped",
    "n_missing",
    "n_iter",
    "gradient",
    "error_estimate",
    "n_samples_used",
}


def counts(rows, seed=0):
    """Whole weights, a fifth of them zero."""
    return np.random.default_rng(seed).integers(0, 5, rows)


def skewed(rows, seed=0, sigma=1.5):
    return np.random.default_rng(seed).lognormal(0, sigma, rows)


def splits_of(fold):
    return [(np.flatnonzero(fold != one), np.flatnonzero(fold == one)) for one in range(3)]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("name", "parameters"), LAST, ids=str)
def test_whole_weights_equal_repeated_rows_or_are_refused(name, parameters):
    (x, classes, numbers), weights = rows_and_targets(0), counts(120)
    repeats, fold = np.arange(120).repeat(weights), np.arange(120) % 3

    def step(folds):
        own = {"cv": splits_of(folds)} if hasattr(built(name, parameters), "cv") else {}
        return built(name, parameters | own)

    if named := REFUSING & {name, *map(str, parameters.values())}:
        with pytest.raises(JobError, match=f"{named.pop()} cannot honour row weights"):
            step(fold).fit(as_dataset(x).labelled("weights", weights), classes)
        return
    cases = [
        (x, classes),
        (scipy.sparse.csr_array(x), classes if needs(name, parameters)[1] else numbers),
    ]
    for rows, y in cases:
        weighted, tolerance = step(fold), TOLERANCES.get(name, 1e-6)
        output = weighted.fit_transform(rows, y, sample_weight=weights)
        repeated = step(fold[repeats]).fit(x[repeats], y[repeats])
        assert_allclose(as_dense(output), repeated.transform(x), rtol=tolerance, atol=tolerance)
        for key, value in repeated.learned().items():
            counts_rows = key in OF_THE_ROWS or (key.startswith("n_samples") and name != "pca")
            if np.asarray(value).dtype.kind in "fi" and not counts_rows:
                slack = tolerance * np.nanmax(np.abs(value), initial=1e-3)
                assert_allclose(weighted.learned()[key], value, tolerance, slack, err_msg=key)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", ["pca", "svd"])
@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized", "tsqr"])
@pytest.mark.parametrize("shape", [(90, 12), (14, 70)], ids=["tall", "wide"])
@pytest.mark.parametrize("density", [None, 0.05, 0.5])
def test_every_solver_finds_the_weighted_spectrum(name, solver, shape, density):
    random, weights = np.random.default_rng(1), skewed(shape[0])
    x = (random.normal(size=shape) + 2) * (random.random(shape) < (density or 1))
    weights[3] = 0
    scaled = weights / weights[weights > 0].mean()
    mean = np.average(x, 0, weights)
    _, singular, axes = np.linalg.svd((x - mean * (name == "pca")) * np.sqrt(scaled)[:, None])
    step = built(name, {"n_components": 3, "solver": solver})
    rows = step.fit_transform(scipy.sparse.csr_array(x) if density else x, sample_weight=weights)
    assert_allclose(step.singular_values_, singular[:3], rtol=1e-4)
    assert_allclose(np.abs(step.components_ @ axes[:3].T), np.eye(3), atol=1e-2)
    assert_allclose(rows, (x - mean * (name == "pca")) @ step.components_.T, atol=1e-9)
    squares = scaled @ (rows - np.average(rows, 0, weights)) ** 2
    assert_allclose(step.explained_variance_, squares / (shape[0] - 2), rtol=1e-4)


@given(
    st.integers(0, 99),
    st.sampled_from([1e-200, 0.3, 1e200]),
    st.sampled_from([0, 1e9]),
    st.sampled_from([None, 0.04, 0.6]),
)
def test_fractional_weights_have_no_unit_and_lose_no_digits(seed, unit, offset, density):
    random, weights = np.random.default_rng(seed), skewed(200, seed, sigma=3)
    x = random.normal(size=(200, 60)) * (random.random((200, 60)) < (density or 1))
    x[:, 0], x[:, 1] = offset + random.normal(size=200), 0.1
    rows = scipy.sparse.csr_array(x) if density else x
    expected = np.cov(x - x[0], rowvar=False, aweights=weights, ddof=0) * 200 / 199
    found = dimpipe.Covariance().fit(rows, sample_weight=weights * unit).covariance_
    assert_allclose(found, expected, rtol=1e-8, atol=1e-11)
    variances = dimpipe.Standardize().fit(rows, sample_weight=weights * unit).var_
    assert_allclose(variances, expected.diagonal(), rtol=1e-8)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("strategy", ["mean", "median"])
@pytest.mark.parametrize("unit", [1, 0.1])
def test_gaps_are_filled_as_among_repeated_rows(kind, strategy, unit):
    random, weights = np.random.default_rng(2), counts(40)
    x = random.normal(size=(40, 30)) * (random.random((40, 30)) < np.linspace(0.2, 1.2, 30))
    x[random.random(x.shape) < 0.2] = np.nan
    expected = getattr(np, f"nan{strategy}")(x.repeat(weights, axis=0), axis=0)
    step = dimpipe.Impute(strategy=strategy).fit(kind(x), sample_weight=weights * unit)
    assert_allclose(step.statistics_, expected, atol=1e-12)


def test_moments_found_under_other_weights_are_not_reused():
    x, weights = rows_and_targets(0)[0], skewed(120)
    known = dimpipe.Covariance().fit_transform(as_dataset(x))
    assert known.moments is not None
    found = dimpipe.Standardize().fit(known, sample_weight=weights).mean_
    assert_allclose(found, np.average(x, 0, weights))


@pytest.mark.usefixtures("small_blocks")
def test_weights_on_disk_follow_their_rows_to_a_cluster(cluster, tmp_path):
    x, weights, kept = rows_and_targets(0)[0], counts(120), np.arange(120) % 7 > 0
    lazy = StoredLabels(lambda start, stop: weights[start:stop], 120)
    data = as_dataset(store(tmp_path / "x.zarr", x, (16, 8))).labelled("weights", lazy)
    with cluster.as_current():
        found = dimpipe.Covariance().fit(data.select_rows(kept)).covariance_
    assert_allclose(found, np.cov(x[kept], rowvar=False, fweights=weights[kept]))


def test_zero_weights_cost_no_pass():
    chain = dimpipe.Pipeline([dimpipe.Standardize(), dimpipe.PCA(n_components=2)])
    with dimpipe.settings() as session:
        chain.fit(rows_and_targets(0)[0], sample_weight=counts(120))
    assert len(session.passes) == 1


def test_a_sample_keeps_its_weights():
    x = np.random.default_rng(0).normal(size=(2000, 2))
    weights = np.where(np.arange(2000) % 2, 1.0, 0.001)
    x[::2, 0] *= 5  # only rows that hardly count vary more
    step = built("select_filter", {"criterion": "variance", "n_features": 1, "max_rows": 500})
    assert_allclose(step.fit(x, sample_weight=weights).scores_, 1, atol=0.3)


def null_columns(kind, shape, random):
    if kind == "sparse":
        return 1.0 * (random.random(shape) < 0.02)
    return random.normal(size=shape) if kind == "gaussian" else random.lognormal(0, 1.5, shape)


@pytest.mark.parametrize("kind", ["gaussian", "skewed", "sparse"])
@pytest.mark.parametrize("target", ["classes", "numbers"])
@pytest.mark.parametrize("design", ["at random", "by target"])
def test_p_values_hold_under_skewed_weights(kind, target, design):
    random, weights = np.random.default_rng(3), skewed(600)
    y = (
        random.choice(3, 600, p=[0.8, 0.15, 0.05])
        if target == "classes"
        else random.normal(size=600)
    )
    if design == "by target":
        weights = np.array([0.3, 7, 1])[y] if target == "classes" else np.exp(y)
    x = null_columns(kind, (600, 4000), random)
    pvalues = built("select_filter", {}).fit(x, y, sample_weight=weights).pvalues_
    assert np.mean(pvalues < 0.05) < 0.065
    assert np.mean(pvalues < 0.002) < 0.005
    if kind == "gaussian":  # nor are they needlessly large
        assert np.mean(pvalues < 0.05) > 0.02


def test_an_outlier_on_a_heavy_row_is_not_significant():
    random, y = np.random.default_rng(0), np.arange(500) < 20
    x, weights = null_columns("skewed", (500, 4000), random), np.where(y, 0.5, skewed(500, 1, 2))
    pvalues = built("select_filter", {}).fit(x, y, sample_weight=weights).pvalues_
    assert np.count_nonzero(pvalues < 1e-3) <= 8  # 4 are expected


@pytest.mark.parametrize("shape", [(600, 12), (40, 90)], ids=["tall", "wide"])
def test_factors_are_counted_under_skewed_weights(shape):
    noise, planted = [], []
    for seed in range(6):
        random, weights = np.random.default_rng(seed), skewed(shape[0], seed, sigma=1)
        x = random.normal(size=shape)
        noise.append(dimpipe.FactorAnalysis().fit(x, sample_weight=weights).n_supported_)
        x += 1.5 * random.normal(size=(shape[0], 2)).repeat(shape[1] // 2, axis=1)
        planted.append(dimpipe.FactorAnalysis().fit(x, sample_weight=weights).n_supported_)
    assert sum(noise) <= 1
    assert planted.count(2) >= 5


def test_wide_factors_equal_those_of_repeated_rows():
    random, weights = np.random.default_rng(0), counts(20)
    x = random.normal(size=(20, 100)) + random.normal(size=(20, 2)).repeat(50, axis=1)
    repeated = dimpipe.FactorAnalysis().fit(x.repeat(weights, axis=0))
    weighted = dimpipe.FactorAnalysis().fit(x, sample_weight=weights)
    assert weighted.n_supported_ == repeated.n_supported_
    assert_allclose(weighted.uniquenesses_, repeated.uniquenesses_, atol=1e-3)


def test_the_test_of_fit_counts_kishs_effective_size():
    x, weights = rows_and_targets(0)[0], 1 + counts(120)
    whole, halves = (
        dimpipe.FactorAnalysis(n_components=1).fit(x, sample_weight=one)
        for one in (weights, weights / 2)
    )
    kish, bartlett = weights.sum() ** 2 / (weights @ weights), 1 + 21 / 6 + 2 / 3
    ratio = (kish - bartlett) / (weights.sum() - bartlett)
    assert halves.chi_square_ == pytest.approx(ratio * whole.chi_square_)


@pytest.fixture
def survey(command):
    x, classes, _ = rows_and_targets(0)
    table = pd.DataFrame(x, columns=list("abcdefgh")).assign(y=classes, w=counts(120))
    table.to_csv("survey.csv", index=False)
    return table


def write_job(steps, more=""):
    with open("job.yaml", "w") as file:
        file.write(f"input: {{path: survey.csv, target: y, weights: w}}\nsteps: {steps}\n{more}\n")
        file.write("output: result\n")


def test_a_job_writes_every_row_whatever_its_weight(command, survey):
    write_job("[standardize, {pca: {n_components: 2}}]", "evaluate: {cv: 3}")
    assert command("run", "job.yaml").status == 0
    assert command("export", "result", "rows.csv").status == 0
    x = survey[list("abcdefgh")].to_numpy()
    chain = dimpipe.Pipeline([dimpipe.Standardize(), dimpipe.PCA(n_components=2)])
    expected = chain.fit(x.repeat(survey.w, axis=0)).transform(x)
    assert_allclose(pd.read_csv("rows.csv")[["pca0", "pca1"]], expected, atol=1e-8)
    assert pd.read_csv("result/evaluation.csv").total[0] == survey.w.sum()


@pytest.mark.parametrize(
    ("steps", "more", "culprit"),
    [
        ("[standardize, ica]", "", "ica"),
        ("[{select_filter: {criterion: mrmr, n_features: 2}}]", "", "mrmr"),
        ("[{select_wrapper: {learner: knn}}]", "", "knn"),
        ("[pca]", "evaluate: {learner: knn}", "knn"),
        ("[pca]", "evaluate: {scoring: rand_score}", "rand_score"),
    ],
)
def test_a_plan_refuses_what_would_ignore_the_weights(command, survey, steps, more, culprit):
    write_job(steps, more)
    printed = command("plan", "job.yaml")
    assert printed.status != 0
    assert culprit in printed.err and "cannot honour row weights" in printed.err
