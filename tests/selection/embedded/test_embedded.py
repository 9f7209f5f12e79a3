import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso, MultiTaskLasso, lars_path
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dimpipe
from dimpipe import EmbeddedSelector

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((400, 20))
NUMBERS = X[:, [3, 8, 15]] @ [2, -1.5, 1] + RANDOM.standard_normal(400)
CLASSES = np.digitize(NUMBERS, [-1, 1])
UNITS = np.geomspace(1e-3, 1e3, 20)


@pytest.mark.parametrize(
    ("learner", "y"),
    [
        ("ridge", NUMBERS),
        ("ridge", CLASSES),
        ("logistic", NUMBERS > 0),
        ("logistic", CLASSES),
        ("kernel_ridge", NUMBERS),
    ],
)
def test_the_gates_find_the_true_columns(learner, y):
    for size in (3, "auto"):
        fitted = EmbeddedSelector(learner, size).fit(X * UNITS + 5, y)
        assert fitted.get_support(indices=True).tolist() == [3, 8, 15]
        assert fitted.scores_.min() >= 0 and fitted.scores_.max() <= 1


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_gates_find_an_exclusive_or_among_twenty(seed):
    x = np.random.default_rng(seed).standard_normal((400, 20))
    fitted = EmbeddedSelector("kernel_ridge", 2).fit(x, (x[:, 5] > 0) ^ (x[:, 12] > 0))
    assert fitted.get_support(indices=True).tolist() == [5, 12]


@pytest.mark.parametrize("rows", [15, 400])
def test_the_lasso_without_standardizing_equals_scikit_learns_in_one_pass(rows):
    x, y = X[:rows] + 100, NUMBERS[:rows]
    with dimpipe.settings() as session:
        fitted = EmbeddedSelector({"lasso": {"alpha": 0.05, "standardize": False}}).fit(x, y)
    weights = np.abs(Lasso(0.05, tol=1e-12, max_iter=10**6).fit(x, y).coef_)
    assert len(session.passes) == 1
    assert_allclose(fitted.scores_, weights * x.std(axis=0), atol=1e-5)
    assert_array_equal(fitted.support_, weights > 0)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("rows", [30, 400], ids=["from rows", "from moments"])
def test_the_lasso_equals_scikit_learns_on_standardized_columns(rows, kind):
    x, y = np.where(np.abs(X) > 0.5, X, 0)[:rows] * UNITS, NUMBERS[:rows]
    fitted = EmbeddedSelector({"lasso": {"alpha": 0.05}}).fit(kind(x), y)
    weights = Lasso(0.05, tol=1e-12, max_iter=10**6).fit(x / x.std(axis=0), y).coef_
    assert_allclose(fitted.scores_, np.abs(weights), atol=1e-5)


def test_the_lasso_of_several_classes_keeps_or_drops_a_column_for_all():
    weights = MultiTaskLasso(0.03, tol=1e-12).fit(X / X.std(axis=0), np.eye(3)[CLASSES]).coef_
    fitted = EmbeddedSelector({"lasso": {"alpha": 0.03}}).fit(X * UNITS, CLASSES)
    assert_allclose(fitted.scores_, np.linalg.norm(weights, axis=0), atol=1e-6)


@pytest.mark.parametrize("size", [1, 5, 9])
def test_a_count_takes_the_first_columns_on_the_lassos_path(size):
    _, entered, _ = lars_path(
        StandardScaler().fit_transform(X), NUMBERS - NUMBERS.mean(), method="lasso"
    )
    fitted = EmbeddedSelector("lasso", size).fit(X * UNITS, NUMBERS)
    assert fitted.get_support(indices=True).tolist() == sorted(entered[:size])


@pytest.mark.parametrize("learner", ["lasso", "ridge"])
def test_forced_columns_count_towards_the_size(learner):
    fitted = EmbeddedSelector(learner, 3, include=[0]).fit(X, NUMBERS)
    assert fitted.get_support(indices=True).tolist() == [0, 3, 8]


@pytest.mark.parametrize("learner", ["lasso", "ridge", "kernel_ridge"])
def test_the_other_columns_are_chosen_to_go_with_a_forced_one(learner):
    x = X.copy()
    x[:, 0] = x[:, 3] + 0.3 * x[:, 0]
    fitted = EmbeddedSelector(learner, 3, include=[0]).fit(x, NUMBERS)
    assert fitted.get_support(indices=True).tolist() == [0, 8, 15]
    assert EmbeddedSelector(learner, 1, include=[0]).fit(x, NUMBERS).support_.argmax() == 0


def test_the_lasso_puts_no_penalty_on_a_forced_column():
    # A column in huge units needs next to no weight, and so bears next to no penalty.
    x = X / X.std(axis=0) * np.where(np.arange(20) == 3, 1e7, 1)
    weights = np.abs(Lasso(0.05, tol=1e-14).fit(x, NUMBERS).coef_)
    fitted = EmbeddedSelector({"lasso": {"alpha": 0.05}}, include=[3]).fit(X, NUMBERS)
    assert_allclose(fitted.scores_, weights * x.std(axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("learner", "y"), [("lasso", NUMBERS), ("lasso", CLASSES), ("ridge", NUMBERS)]
)
def test_wide_sparse_rows_give_the_path_of_dense_ones(learner, y):
    noise = scipy.sparse.random_array((400, 200), density=0.02, rng=0).toarray()
    x = np.hstack([np.where(np.abs(X) > 0.8, X, 0) + 1e6 * (np.arange(20) == 3), noise])
    dense, sparse = (
        EmbeddedSelector(learner, 3).fit(one, y) for one in (x, scipy.sparse.csr_array(x))
    )
    assert sparse.get_support(indices=True).tolist() == [3, 8, 15]
    assert_allclose(sparse.path_losses_, dense.path_losses_, rtol=1e-3)


def test_the_lassos_held_out_loss_is_that_of_refitting():
    folds = KFold(3)
    fitted = EmbeddedSelector({"lasso": {"alpha": 0.05}}, cv=folds).fit(X * UNITS + 3, NUMBERS)
    refitted = make_pipeline(StandardScaler(), Lasso(0.05))
    errors = cross_val_score(refitted, X, NUMBERS, cv=folds, scoring="neg_mean_squared_error")
    assert_allclose(fitted.path_losses_, [-errors.mean() / 2], rtol=1e-4)


@pytest.mark.parametrize("layout", ["by rows", "by columns", "far from zero"])
def test_a_long_lasso_path_over_many_values_is_scikit_learns(layout):
    random = np.random.default_rng(0)
    x = random.standard_normal((300, 2000))
    y = x[:, :10] @ np.linspace(1, 2, 10) + random.standard_normal(300)
    given = x * np.geomspace(1e-30, 1e30, 2000)
    given = {"by rows": given, "by columns": np.asfortranarray(given), "far from zero": x + 1e4}
    fitted = EmbeddedSelector("lasso", n_features=40).fit(given[layout], y)
    oracle = Lasso(fitted.penalty_, tol=1e-10).fit((x - x.mean(axis=0)) / x.std(axis=0), y)
    assert_allclose(fitted.scores_, np.abs(oracle.coef_), atol=1e-5)


def test_gates_over_many_dense_values_agree_with_sparse_ones():
    random = np.random.default_rng(0)
    x = random.standard_normal((400, 1400)) * (random.random((400, 1400)) < 0.3)
    y = x[:, :6] @ np.linspace(2, 3, 6) + random.standard_normal(400)
    x *= np.geomspace(1e-60, 1e60, 1400)
    dense, sparse = (EmbeddedSelector().fit(one, y) for one in (x, scipy.sparse.csr_array(x)))
    assert dense.selected_.tolist() == sparse.selected_.tolist() == [f"x{at}" for at in range(6)]
    assert dense.held_out_loss_ == pytest.approx(sparse.held_out_loss_, rel=1e-3)


def tall_rows():
    """Column 1 cancels the noise in column 0, and by itself says nothing of the target."""
    random = np.random.default_rng(0)
    x = random.standard_normal((6003, 640))
    y = 2 * x[:, 0] + x[:, 5] + random.standard_normal(len(x))
    x[:, 0] += x[:, 1]
    x[:, 9] = 7
    return x * random.uniform(0.8, 1.25, 640) + 3, y


@pytest.mark.filterwarnings("ignore:the learner gives weight to only")
@pytest.mark.parametrize("alpha", [5, 0.15, 0.02], ids=["no column", "a few", "many"])
@pytest.mark.parametrize("standardize", [True, False])
def test_the_lasso_at_one_penalty_on_tall_rows_is_scikit_learns(alpha, standardize):
    (x, y), folds = tall_rows(), KFold(3)
    lasso = {"lasso": {"alpha": alpha, "standardize": standardize}}
    fitted = EmbeddedSelector(lasso, cv=folds).fit(x, y)
    oracle = make_pipeline(StandardScaler(with_std=standardize), Lasso(alpha, tol=1e-12))
    weights = np.abs(oracle.fit(x, y)[-1].coef_) * (1 if standardize else x.std(axis=0))
    assert_allclose(fitted.scores_, weights, atol=1e-7)
    errors = cross_val_score(oracle, x, y, cv=folds, scoring="neg_mean_squared_error")
    assert_allclose(fitted.held_out_loss_, -errors.mean() / 2, rtol=1e-4)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_screening_classes_gives_the_answer_of_all_the_moments(layout):
    x, y = tall_rows()
    x, classes = layout(x), np.digitize(y, [-1, 1])
    step = EmbeddedSelector({"lasso": {"alpha": 0.04}}, include=[20])
    with dimpipe.settings() as session:
        scores, loss = step.fit(x, classes).scores_, step.held_out_loss_
    assert not session.passes  # the moments of every column would take one
    step.fit(x + 1e4, classes)  # too far from zero to be read in place
    assert scores[[0, 1, 5, 20]].all()
    assert_allclose(scores, step.scores_, atol=1e-7)
    assert loss == pytest.approx(step.held_out_loss_, rel=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_screening_overlooks_no_bad_value(bad):
    x, y = tall_rows()
    x[6002, 300] = bad
    with pytest.raises(dimpipe.errors.DataError, match="300"):
        EmbeddedSelector({"lasso": {"alpha": 0.15}}).fit(x, y)


def test_the_lasso_from_moments_is_exact_on_nearly_equal_columns():
    x = np.column_stack([X[:, 0], X[:, 0] + 0.01 * X[:, 1]])
    y = X[:, 1] + 0.1 * X[:, 2]
    fitted = EmbeddedSelector({"lasso": {"alpha": 1e-4}}, include=[0, 1]).fit(x, y)
    weights = np.linalg.lstsq(x - x.mean(axis=0), y - y.mean())[0]
    assert_allclose(fitted.scores_, np.abs(weights) * x.std(axis=0), rtol=1e-5)
