"""The gates' mathematics, and that their held-out rows are held out."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.preprocessing import StandardScaler

from dimpipe import EmbeddedSelector
from dimpipe.selection.embedded.design import FOLDS, Design
from dimpipe.selection.embedded.gated_fits import KernelFits, LinearFits
from dimpipe.selection.variables import Variables

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((120, 5))
NUMBERS = X[:, :3] @ [2, -1.5, 1] + RANDOM.standard_normal(120)
CLASSES = np.digitize(NUMBERS, [-1, 1])
TRAIN = np.array([np.arange(120) < 80, np.arange(120) >= 30])
GATES = np.array([np.linspace(0.3, 0.9, 5), np.linspace(1, 0.2, 5)])
LEARNERS = ["ridge", "logistic", "kernel_ridge", "lasso"]


def design_of(y):
    x = np.asfortranarray(X * np.geomspace(1e-3, 1e3, 5))
    return Design(
        x,
        np.ones(120),
        y.reshape(120, -1).astype(float),
        TRAIN,
        ~TRAIN,
        Variables(np.arange(x.shape[1] + 1)),
    )


def assert_is_gradient_of(objective, fits):
    for rows, gates, found in zip(TRAIN, GATES, fits.gradient(GATES), strict=True):
        x = StandardScaler().fit_transform(X[rows])
        rises = [
            objective(x, gates + step, rows) - objective(x, gates - step, rows)
            for step in 1e-4 * np.eye(5)
        ]
        assert_allclose(found, np.array(rises) / 2e-4 / rows.sum(), rtol=1e-3, atol=1e-7)


def test_the_ridge_gradient_is_that_of_scikit_learns_objective():
    def objective(x, gates, rows):
        fitted = Ridge(8).fit(x * gates, NUMBERS[rows])
        errors = fitted.predict(x * gates) - NUMBERS[rows]
        return (errors @ errors + 8 * fitted.coef_ @ fitted.coef_) / 2

    assert_is_gradient_of(
        objective, LinearFits(design_of(NUMBERS), FOLDS, np.full(2, 8), False, tol=1e-9)
    )


@pytest.mark.parametrize("y", [NUMBERS > 0, CLASSES], ids=["two", "three"])
def test_the_logistic_gradient_is_that_of_scikit_learns_objective(y):
    def objective(x, gates, rows):
        fitted = LogisticRegression(C=0.5, tol=1e-12, solver="newton-cg").fit(x * gates, y[rows])
        loss = log_loss(y[rows], fitted.predict_proba(x * gates), normalize=False)
        return loss + (fitted.coef_**2).sum()

    design = design_of(y if y.dtype == bool else np.eye(3)[y])
    assert_is_gradient_of(objective, LinearFits(design, FOLDS, np.full(2, 2), True, tol=1e-9))


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_kernel_gradient_is_that_of_the_marginal_likelihood(blocks):
    def objective(x, gates, rows):
        total, order = 0, NUMBERS[rows].argsort()
        for start in range(blocks):
            block = order[start::blocks]
            y = NUMBERS[rows][block] - NUMBERS[rows][block].mean()
            shape = rbf_kernel(x[block] * gates, gamma=2 / (gates @ gates)) + 0.5 * np.eye(len(y))
            scale = y @ np.linalg.solve(shape, y) / len(y)
            total -= multivariate_normal(cov=scale * shape).logpdf(y)
        return total

    assert_is_gradient_of(
        objective, KernelFits(design_of(NUMBERS), FOLDS, 0.5, 2, block_rows=100 // blocks)
    )


@pytest.mark.parametrize("learner", ["ridge", "kernel_ridge"])
@pytest.mark.parametrize(
    ("cv", "splitter"),
    [
        (KFold(3), KFold(3)),
        (GroupKFold(3), GroupKFold(3)),
        (ShuffleSplit(1, test_size=0.3, random_state=0),) * 2,
        ({"ordered": {"n_splits": 2, "gap": 4}}, TimeSeriesSplit(2, gap=4)),
    ],
    ids=["folds", "groups", "holdout", "ordered"],
)
def test_a_loss_is_that_of_selecting_and_refitting_on_the_training_rows(learner, cv, splitter):
    random = np.random.default_rng(1)
    x, y = random.standard_normal((120, 12)), random.standard_normal(120)
    groups = np.arange(120) % 17 if isinstance(cv, GroupKFold) else None
    losses, baselines = [], []
    for train, test in splitter.split(x, y, groups):
        columns = EmbeddedSelector(learner, 3).fit(x[train], y[train]).support_
        scaled = StandardScaler().fit(x[train]).transform(x)[:, columns]
        model = Ridge(len(train) / 10)
        if learner == "kernel_ridge":
            model = KernelRidge(kernel="rbf", gamma=1 / 3)
        centred = y - y[train].mean()
        errors = model.fit(scaled[train], centred[train]).predict(scaled[test]) - centred[test]
        losses.append(np.mean(errors**2) / 2)
        baselines.append(np.mean(centred[test] ** 2) / 2)
    fitted = EmbeddedSelector(learner, 3, cv=cv).fit(x, y, groups)
    assert_allclose(fitted.held_out_loss_, np.mean(losses), rtol=1e-3)
    assert_allclose(fitted.baseline_loss_, np.mean(baselines), rtol=1e-3)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("cv", [3, {"holdout": {}}, {"ordered": {"n_splits": 3}}], ids=str)
def test_wide_noise_keeps_few_columns_and_shows_no_gain(learner, cv):
    random = np.random.default_rng(2)
    x, y = random.standard_normal((200, 300)), random.permutation(200) % 2
    fitted = EmbeddedSelector(learner, cv=cv).fit(x, y)
    assert fitted.n_features_ <= 5
    assert fitted.path_losses_.min() > 0.85 * fitted.baseline_loss_


@pytest.mark.parametrize("learner", LEARNERS)
def test_noise_adds_nothing_to_a_forced_column(learner):
    x = np.random.default_rng(3).standard_normal((200, 300))
    fitted = EmbeddedSelector(learner, include=[7]).fit(x, x[:, 7] > 0)
    assert fitted.get_support(indices=True).tolist() == [7]


@pytest.mark.parametrize("learner", LEARNERS)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(powers=st.lists(st.integers(-8, 8), min_size=5, max_size=5), sparse=st.booleans())
def test_units_and_sparsity_change_nothing(learner, powers, sparse):
    x = np.where(np.abs(X) > 0.5, X, 0)
    other = (scipy.sparse.csr_array if sparse else np.asarray)(x * 10.0 ** np.array(powers))
    first, second = (EmbeddedSelector(learner).fit(one, CLASSES) for one in (x, other))
    assert_array_equal(first.support_, second.support_)
    assert_allclose(first.held_out_loss_, second.held_out_loss_, rtol=1e-3)
