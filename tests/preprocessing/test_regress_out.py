"""`regress_out` against least squares in NumPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import PCA, Pipeline, RegressOut, Standardize
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, JobError
from dimpipe.storage.source import MemorySource
from tests.oracles import store
from tests.test_chains import LAST, assert_chain_holds, needs, rows_and_targets

pytestmark = pytest.mark.filterwarnings("ignore")
BOTH = ["batch", "depth"]


def covariates(rows, seed=0):
    """Unequal batches, and a skewed number in large units that goes with them."""
    random = np.random.default_rng(seed)
    batch = random.choice(list("abc"), rows, p=[0.7, 0.2, 0.1]).astype(object)
    return {"batch": batch, "depth": 1e6 + 1e3 * random.lognormal(size=rows) * (1 + (batch == "b"))}


def annotated(x, obs):
    data = x if isinstance(x, Dataset) else Dataset(MemorySource(x))
    table = Annotations({name: Annotation.of(values) for name, values in obs.items()})
    return Dataset(data.source, source_obs=table)


def counts(obs, width, density, seed=0):
    random = np.random.default_rng(seed)
    rates = random.lognormal(size=(3, width))[np.unique(obs["batch"], return_inverse=True)[1]]
    return (1.0 + random.poisson(rates)) * (random.random(rates.shape) < density * np.sqrt(rates))


def residuals(x, obs, train=slice(None), weights=None):
    design = np.column_stack([obs["batch"][:, None] == list("abc"), (obs["depth"] - 1e6) / 1e3])
    roots = np.sqrt(np.ones(len(x)) if weights is None else weights)[train, None]
    return x - design @ np.linalg.lstsq(roots * design[train], roots * x[train])[0]


@pytest.mark.usefixtures("small_blocks")
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.booleans(), st.booleans(), st.booleans())
def test_new_rows_lose_the_least_squares_fit_of_training(seed, sparse, weighted, scaled):
    obs, train = covariates(150, seed), np.arange(150) % 4 > 0
    x = counts(obs, 9, 0.4, seed) + (0 if sparse else 1e5)
    weights = np.random.default_rng(seed).lognormal(size=150) if weighted else None
    data = annotated(scipy.sparse.csr_array(x) if sparse else x, obs)
    if scaled:
        data, x = data.rescaled(x[0], np.arange(1, 10.0)), (x - x[0]) / np.arange(1, 10)
    with dimpipe.settings() as session:
        step = RegressOut(BOTH).fit(
            data.select_rows(train), sample_weight=weights[train] if weighted else None
        )
    assert len(session.passes) == 1
    left = step.transform(data)
    assert_allclose(left.to_numpy(), residuals(x, obs, train, weights), atol=1e-8)
    assert_allclose(step.inverse_transform(left).to_numpy(), x, atol=1e-8)


@pytest.mark.parametrize("chunks", [(70, 400), (600, 50)])
def test_chunks_and_workers_change_nothing(chunks, cluster, tmp_path):
    obs = covariates(600)
    x = counts(obs, 400, 0.3)
    store(tmp_path / "x.zarr", x, chunks)
    data = annotated(dimpipe.read(tmp_path / "x.zarr"), obs)
    with cluster.as_current():
        found = RegressOut(BOTH).fit_transform(data).to_numpy()
    assert_allclose(found, residuals(x, obs), atol=1e-9)


def test_float32_far_from_zero_keeps_its_digits():
    obs = covariates(500)
    x = (counts(obs, 5, 1) + 1e6).astype(np.float32)
    found = RegressOut(BOTH).fit_transform(annotated(x, obs)).to_numpy()
    assert found.dtype == np.float32
    assert_allclose(found, residuals(x.astype(float), obs), atol=1e-5)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", ["covariance", "randomized", "gram", "tsqr"])
@pytest.mark.parametrize("density", [0.03, 0.3])
def test_sparse_rows_give_the_components_of_dense_residuals(solver, density, monkeypatch):
    obs, weights = covariates(200), np.resize([1.0, 3, 2], 200)
    x = counts(obs, 40, density)
    if solver == "randomized" or (solver == "covariance" and density < 0.05):
        monkeypatch.setattr(
            Block, "filled", lambda block: pytest.fail("filled") if block.sparse else block
        )
    chosen = np.flatnonzero(x.any(axis=0))[::-1][:35]
    data = annotated(scipy.sparse.csr_array(x), obs).rescaled(None, np.full(40, 3.0))
    left = RegressOut(BOTH).fit(data, sample_weight=weights).transform(data).select_columns(chosen)
    left = left.rescaled(np.ones(35), np.linspace(1, 2, 35))
    dense = (residuals(x / 3, obs, weights=weights)[:, chosen] - 1) / np.linspace(1, 2, 35)
    pca = PCA(3, solver=solver, save_moments=False).fit(left, sample_weight=weights)
    variances = np.linalg.eigvalsh(np.cov(dense.T, fweights=weights.astype(int)))[::-1]
    assert_allclose(pca.explained_variance_, variances[:3], rtol=1e-4)
    assert_allclose(pca.total_variance_, variances.sum())
    expected = (dense - np.average(dense, 0, weights)) @ pca.components_.T
    assert_allclose(pca.transform(left).to_numpy(), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "parameters"), [one for one in LAST[1::3] if not needs(*one)[0]], ids=str
)
def test_later_steps_see_the_residuals(name, parameters):
    (x, classes, _), leading = rows_and_targets(1), [("regress_out", {"covariates": BOTH})]
    x = scipy.sparse.csr_array(x) if LAST.index((name, parameters)) % 3 else x
    assert_chain_holds(leading, name, parameters, annotated(x, covariates(120)), classes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_standardize_does_not_magnify_what_is_left_of_an_explained_column(dtype):
    obs = covariates(300)
    x = np.column_stack([0.1 + 0.7 * (obs["batch"] == "b"), np.full(300, 0.3), counts(obs, 2, 1)])
    chain = Pipeline([RegressOut(BOTH), Standardize()])
    found = chain.fit_transform(annotated(x.astype(dtype), obs)).to_numpy()
    assert_allclose(found.std(axis=0, ddof=1), [0, 0, 1, 1], atol=1e-5)
    assert "next to nothing of 1 column" in chain.notices()[0]


def test_covariates_that_repeat_each_other_change_nothing():
    obs = covariates(100)
    obs |= {"site": obs["batch"] == "a", "twice": 2 * obs["depth"], "same": np.full(100, 0.1)}
    x = counts(obs, 4, 1)
    found = RegressOut(list(obs)).fit_transform(annotated(x, obs)).to_numpy()
    assert_allclose(found, residuals(x, obs), atol=1e-8)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_trend_is_in_years_and_days_have_means(calendar):
    time = xarray.date_range("2001", periods=1500, calendar=calendar)
    days = xarray.DataArray(time, {"time": time}).dt.dayofyear.values
    years = np.arange(1500) / (360 if calendar == "360_day" else 365.2425)
    field = xarray.DataArray(
        np.column_stack([np.sin(days) + 2 * years, -years]), {"time": time, "x": [1, 2]}
    )
    step = RegressOut(["time.dayofyear", "time"]).fit(field)
    assert_allclose(step.coefficients_[-1], [2, -1])
    assert not step.transform(field).any()


def test_many_levels_take_more_passes_in_less_memory():
    day = np.arange(900) % 300
    x = np.random.default_rng(0).normal(size=(900, 12_000)).astype(np.float32)
    data, step = annotated(x, {"day": day}), RegressOut("day", categorical="day")
    with dimpipe.settings(memory="8GB") as session:
        assert step.plan(data).passes == 1
    with dimpipe.settings(memory=session.reserved + 90_000_000) as session:
        assert step.plan(data).passes == len(step.fit(data) and session.passes) > 1
    means = x.reshape(3, 300, -1).mean(axis=0)
    assert_allclose(step.intercept_ + step.coefficients_, means, atol=1e-5)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    obs = covariates(160)
    x = counts(obs, 5, 1)
    frame = pd.DataFrame(x, columns=list("vwxyz")).assign(**obs)
    frame[:120].to_csv("old.csv", index=False)
    frame[120:].to_parquet("new.parquet")
    return frame, residuals(x, obs, slice(120))


def job(*steps, **sections):
    return {"input": "old.csv", "steps": [*steps], "output": "result"} | sections


def test_a_job_sets_covariates_apart_and_applies_the_training_fit(table):
    dimpipe.run(job({"regress_out": BOTH}))
    dimpipe.apply("result", "new.parquet", "new.csv")
    assert_allclose(pd.read_csv("new.csv")[list("vwxyz")], table[1][120:], atol=1e-8)
    assert list(dimpipe.load("result")[0].feature_names_in_) == list("vwxyz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(batch="d"), '"batch" is "d", for which regress_out has no mean'),
        (lambda rows: rows.assign(depth=rows.depth.shift()), '"depth" is missing'),
        (lambda rows: rows.assign(depth="deep"), '"depth" was a number in training'),
        (lambda rows: rows.drop(columns="batch"), 'no column "batch" for "regress_out"'),
    ],
)
def test_new_rows_need_known_covariates(table, change, message):
    dimpipe.run(job({"regress_out": BOTH}))
    change(table[0]).to_csv("new.csv", index=False)
    with pytest.raises(DataError, match=message):
        dimpipe.apply("result", "new.csv", "applied")


def test_a_column_of_an_array_may_be_a_covariate(table):
    x = table[0][list("vwxyz")].to_numpy()
    np.save("x.npy", x)
    dimpipe.run(job({"regress_out": "0"}, input="x.npy"))
    dimpipe.apply("result", "x.npy", "new.npy")
    slopes, intercepts = np.polyfit(x[:, 0], x[:, 1:], 1)
    assert_allclose(np.load("new.npy"), x[:, 1:] - intercepts - x[:, :1] * slopes, atol=1e-9)


def test_mistakes_are_named(table):
    with pytest.raises(DataError, match='Did you mean "batch"'):
        dimpipe.run(job({"regress_out": "btach"}))
    with pytest.raises(DataError, match="would fit all 120 rows exactly"):
        dimpipe.run(job({"regress_out": {"covariates": "depth", "categorical": "depth"}}))
    with pytest.raises(JobError, match='List "depth" under "covariates"'):
        dimpipe.run(job({"regress_out": {"covariates": "batch", "categorical": "depth"}}))
    step = RegressOut("batch").fit(dimpipe.read("old.csv", keep=BOTH))
    with pytest.raises(DataError, match="which undoing regress_out needs"):
        step.inverse_transform(np.zeros((2, 5)))


def test_held_out_rows_are_rebuilt_with_their_own_covariates(table):
    frame, left = table
    pca, test = {"pca": {"n_components": 2}}, {"path": "new.parquet"}
    compare = {"raw": [pca], "adjusted": [{"regress_out": BOTH}, pca]}
    evaluate = {"test": test, "scoring": "neg_reconstruction_error"}
    dimpipe.run({"input": "old.csv", "compare": compare, "evaluate": evaluate, "output": "result"})
    axes = np.linalg.svd(left[:120])[2][:2]
    errors = (left[120:] - left[120:] @ axes.T @ axes) / frame[120:][list("vwxyz")].std().values
    found = pd.read_csv("result/evaluation.csv").set_index("candidate").score["adjusted"]
    assert -found == pytest.approx(np.sum(errors**2, axis=1).mean(), rel=1e-4)
