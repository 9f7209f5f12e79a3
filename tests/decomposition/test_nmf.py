import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import sklearn.decomposition
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.arrays.core import FLOAT64
from dimpipe.base.inputs import as_dataset
from dimpipe.decomposition.nmf import planning, solver
from dimpipe.decomposition.nmf.nnls import nonnegative_solutions
from dimpipe.decomposition.nmf.objective import NMFObjective, Penalty
from dimpipe.decomposition.nmf.sampling import draw_sample
from dimpipe.decomposition.nmf.solver import descend
from dimpipe.engine.memory import Footprint
from tests.oracles import store

DIGITS = dimpipe.read("example:digits").to_numpy()[:500]


def planted(rows, columns, count, noise=0.01, seed=0):
    """Both factors are 30% filled."""
    random = np.random.default_rng(seed)
    weights, parts = (
        random.random(shape) * (random.random(shape) < 0.3)
        for shape in ((rows, count), (count, columns))
    )
    return weights @ parts + noise * random.random((rows, columns)), weights, parts


def worst_match(found, truth):
    """The lowest correlation, once rows are paired one to one."""
    correlations = np.corrcoef(found, truth)[: len(found), len(found) :]
    return correlations[scipy.optimize.linear_sum_assignment(-correlations)].min()


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(planning, "_FEWEST_ROWS", 100)
    monkeypatch.setattr(planning, "_ROWS_PER_COMPONENT", 0)
    monkeypatch.setattr(planning, "_ROWS_PER_COLUMN", 0)


@given(st.integers(1, 24), st.integers(1, 30), st.floats(0, 20), st.integers(0, 999))
def test_the_row_solver_is_as_good_as_scipys_even_for_dependent_parts(count, width, offset, seed):
    random = np.random.default_rng(seed)
    parts = (random.random((count, width)) + offset) * random.lognormal(0, 3, (count, 1))
    parts[random.random(count) < 0.1] = 0
    parts[-1] = parts[0]
    rows = random.random((70, width)) + offset
    weights = nonnegative_solutions(parts @ parts.T, rows @ parts.T)
    # SciPy 1.15 can report a smaller residual than its solution has.
    theirs = np.array([scipy.optimize.nnls(parts.T, row)[0] for row in rows])
    best = np.linalg.norm(rows - theirs @ parts, axis=1)
    assert weights.min() >= 0
    found = np.sum((rows - weights @ parts) ** 2, axis=1)
    assert (found <= best**2 + 1e-11 * np.sum(rows**2, axis=1)).all()


@pytest.mark.parametrize("noise", [0.3, 30], ids=["few zeros", "many zeros"])
def test_the_row_solver_gives_scipys_weights_and_zeros(noise):
    random = np.random.default_rng(0)
    parts = random.random((30, 200)) * random.lognormal(0, 0.3, (30, 1))
    rows = random.exponential(size=(200, 30)) @ parts + random.normal(0, noise, (200, 200))
    expected = np.array([scipy.optimize.nnls(parts.T, row)[0] for row in rows])
    weights = nonnegative_solutions(parts @ parts.T, rows @ parts.T)
    assert_allclose(weights, expected, atol=1e-8)
    assert np.array_equal(weights == 0, expected == 0) and (expected == 0).any()


@pytest.mark.parametrize(("rows", "noise"), [(1000, 0), (1000, 0.05), (20_000, 0.05)])
def test_planted_factors_are_recovered_and_the_error_never_rises(rows, noise):
    x, weights, parts = planted(rows, 100, 8, noise)
    nmf = dimpipe.NMF(8)
    found = nmf.fit_transform(x)
    assert worst_match(nmf.components_, parts) > 0.99
    assert worst_match(found.T, weights.T) > 0.99
    assert nmf.converged_ and (np.diff(nmf.objective_curve_) <= 0).all()


@pytest.mark.filterwarnings("ignore:stopped after")
def test_the_curve_is_the_true_error_after_each_iteration():
    curve = dimpipe.NMF(6).fit(DIGITS).objective_curve_
    for iterations in (1, 2, 5, 12, 13, 14):
        nmf = dimpipe.NMF(6, max_iter=iterations).fit(DIGITS)
        error = np.linalg.norm(DIGITS - nmf.inverse_transform(nmf.transform(DIGITS)))
        assert_allclose([np.sqrt(2 * curve[iterations]), nmf.reconstruction_err_], error)


def test_new_rows_are_solved_by_non_negative_least_squares():
    nmf = dimpipe.NMF(10).fit(DIGITS[:400])
    expected = [scipy.optimize.nnls(nmf.components_.T, row)[0] for row in DIGITS[400:]]
    assert_allclose(nmf.transform(DIGITS[400:]), expected, atol=1e-8)


def test_components_have_unit_length_and_the_largest_comes_first():
    nmf = dimpipe.NMF(6)
    sizes = np.linalg.norm(nmf.fit_transform(DIGITS), axis=0)
    assert_allclose(np.linalg.norm(nmf.components_, axis=1), 1)
    assert (np.diff(sizes) < 0).all()


@pytest.mark.parametrize(("l1_ratio", "alpha_h"), [(0, "same"), (1, "same"), (0.5, 0.002)])
def test_penalties_mean_what_they_do_in_scikit_learn(l1_ratio, alpha_h):
    x, options = planted(200, 40, 4)[0], {"alpha_W": 0.005, "alpha_H": alpha_h}

    def objective(model):
        weights, parts = model.fit_transform(x), model.components_
        total = np.sum((x - weights @ parts) ** 2) / 2
        on_parts = 200 * (0.005 if alpha_h == "same" else alpha_h)
        for factor, alpha in ((weights, 40 * 0.005), (parts, on_parts)):
            total += alpha * (l1_ratio * factor.sum() + (1 - l1_ratio) * np.sum(factor**2) / 2)
        return total

    ours = dimpipe.NMF(4, l1_ratio=l1_ratio, **options)
    peer = sklearn.decomposition.NMF(4, l1_ratio=l1_ratio, tol=1e-7, max_iter=9999, **options)
    assert_allclose(objective(ours), objective(peer), rtol=1e-4)
    assert_allclose(ours.objective_curve_[-1], objective(ours))


def test_the_best_start_is_kept():
    errors = [dimpipe.NMF(12, n_init=n).fit(DIGITS).reconstruction_err_ for n in (1, 2, 5)]
    assert errors[0] >= errors[1] >= errors[2] and errors[2] < errors[0]


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_dead_components_are_re_seeded(kind):
    x, _, parts = planted(300, 60, 5)
    start = parts * [[1], [1], [1], [0], [0]]
    objective = NMFObjective(as_dataset(kind(x)), np.sum(x**2), Penalty(), Penalty())
    found = descend(objective, objective.evaluate(start), 1e-5, 200)
    assert worst_match(found.best.components, parts) > 0.99
    assert (np.diff(found.objectives) <= 0).all()


@pytest.mark.parametrize(
    ("x", "options", "rank"),
    [
        (np.outer(np.arange(30.0), np.arange(8)), {}, 1),
        (np.zeros((30, 8)), {}, 0),
        (DIGITS, {"alpha_W": 100, "l1_ratio": 1}, 0),
    ],
)
def test_a_rank_that_falls_short_is_reported(x, options, rank):
    with pytest.warns(UserWarning, match=f"the factors have rank {rank}, not 3"):
        assert np.isfinite(dimpipe.NMF(3, **options).fit_transform(x)).all()


def test_reaching_the_limit_is_reported_with_the_error():
    with pytest.warns(UserWarning, match=r"after 2 iterations .* the error is \d+.*Raise max_iter"):
        dimpipe.NMF(6, max_iter=2).fit(DIGITS)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, da.from_array])
def test_a_negative_value_is_named_by_row_and_column(kind, small_blocks):
    x = DIGITS.copy()
    x[317, 9] = -2.5
    with pytest.raises(dimpipe.DimpipeError, match=r"row 317, column 9: the value is -2\.5"):
        dimpipe.NMF(3).fit(kind(x))


def test_a_negative_value_in_new_rows_is_named_as_in_their_table():
    frame = pd.DataFrame(planted(50, 4, 2)[0], columns=list("abcd"))
    nmf = dimpipe.NMF(2).fit(frame)
    frame.loc[7, "b"] = -1
    with pytest.raises(dimpipe.DimpipeError, match='row 7, column "b": the value is -1'):
        nmf.transform(frame[list("dcba")])


def test_centring_is_blamed_for_the_negative_values_that_it_makes():
    with pytest.raises(dimpipe.DimpipeError, match=r"earlier steps leave -.*with_mean=False"):
        dimpipe.Pipeline([dimpipe.Standardize(), dimpipe.NMF(3)]).fit(DIGITS)


def test_the_sample_keeps_a_few_large_rows(small_samples):
    x = np.pad(planted(3000, 30, 3)[0], ((0, 0), (0, 5)))
    x[[11, 2500], 30:] = 10
    assert dimpipe.NMF(4).fit(x).components_[:, 30:].sum(axis=1).max() > 0.99 * np.sqrt(5)


@pytest.mark.parametrize("alpha", [0, 1e-4])
def test_the_samples_proposals_do_as_well_as_plain_iterations_in_fewer_reads(alpha, monkeypatch):
    x, options = planted(20_000, 40, 6, noise=0.3)[0], {"alpha_W": alpha, "tol": 1e-7}
    guided = dimpipe.NMF(6, **options).fit(x)
    monkeypatch.setattr(solver, "_proposal", lambda sample, best, steps: (best.components, 0.0))
    plain = dimpipe.NMF(6, **options).fit(x)
    assert guided.converged_ and guided.n_iter_ < plain.n_iter_ / 2
    assert guided.objective_curve_[-1] < plain.objective_curve_[-1] * (1 + 1e-6)


def test_a_misleading_sample_is_given_up(small_samples, monkeypatch):
    x = planted(2000, 30, 4, noise=0.3)[0]
    expected = dimpipe.NMF(4, tol=1e-8).fit(x).reconstruction_err_
    monkeypatch.setattr(solver, "_proposal", lambda sample, best, steps: (best.components + 1, 1.0))
    nmf = dimpipe.NMF(4, tol=1e-8).fit(x)
    assert nmf.converged_ and (np.diff(nmf.objective_curve_) <= 0).all()
    assert_allclose(nmf.reconstruction_err_, expected, rtol=1e-6)
    with pytest.warns(UserWarning, match="stopped after 3 iterations"):
        dimpipe.NMF(4, tol=1e-8, max_iter=3).fit(x)


def test_the_sample_estimates_the_whole_scatter():
    x = planted(20_000, 6, 3)[0] * np.random.default_rng(1).lognormal(size=(20_000, 1))
    data = as_dataset(x)
    sample, squares = draw_sample(data, 4000, 0, Footprint()).weighted_rows(data, FLOAT64)
    rows = sample.to_numpy()
    assert_allclose(squares, np.sum(rows**2))
    assert np.linalg.norm(rows.T @ rows - x.T @ x) < 0.02 * np.linalg.norm(x.T @ x)


@pytest.mark.usefixtures("small_samples")
@given(st.integers(40, 500), st.integers(1, 3), st.booleans())
def test_chunks_threads_and_sparsity_do_not_change_a_sampled_fit(height, threads, sparse):
    x = planted(500, 20, 3)[0]
    x[x < 0.008] = 0
    expected = dimpipe.NMF(3, tol=1e-2).fit(x).components_
    given_rows = scipy.sparse.csr_array(x) if sparse else da.from_array(x, (height, 20))
    with dimpipe.settings(threads=threads):
        assert_allclose(dimpipe.NMF(3, tol=1e-2).fit(given_rows).components_, expected, atol=1e-6)


def test_a_cluster_draws_the_same_sample(cluster, small_samples, tmp_path):
    x = planted(500, 20, 3)[0]
    expected = dimpipe.NMF(3, tol=1e-2).fit(x).components_
    with cluster.as_current():
        found = dimpipe.NMF(3, tol=1e-2).fit(store(tmp_path / "x.zarr", x, (130, 20)))
    assert_allclose(found.components_, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:stopped after")
def test_a_cluster_does_not_read_sparse_input_again_for_the_sample(cluster, small_samples):
    x = scipy.sparse.csr_array(planted(500, 20, 3, noise=0)[0])
    with cluster.as_current(), dimpipe.settings() as session:
        found = dimpipe.NMF(3, tol=1e-2, max_iter=8).fit(x).components_
    assert session.passes.count("drawing a sample") == 1
    assert_allclose(found, dimpipe.NMF(3, tol=1e-2, max_iter=8).fit(x).components_, atol=1e-6)


@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("f4", 1e-25), ("f4", 1e25), ("f8", 1e99)])
def test_the_type_and_unit_of_the_values_do_not_matter(dtype, scale, small_samples):
    expected = dimpipe.NMF(4).fit(DIGITS).components_
    found = dimpipe.NMF(4).fit((DIGITS * scale).astype(dtype)).components_
    assert_allclose(found, expected, atol=1e-4)
