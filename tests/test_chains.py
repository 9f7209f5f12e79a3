"""A chain gives what its last step gives on the rows written out."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.arrays.points import as_dense
from dimpipe.base.estimators import estimator_class
from dimpipe.data.dataset import Dataset
from dimpipe.learners.choices import LEARNERS
from dimpipe.learners.linear.solving import JITTER
from dimpipe.registry import STEPS
from dimpipe.selection.embedded.step import EMBEDDED_LEARNERS
from dimpipe.selection.filter.step import FILTERS
from tests.oracles import with_categories

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_blocks")]

WEIGHT = "weight", {"weights": {"0": 7, "3": 0.2}}
SCALE = "standardize", {"with_mean": False}
# Each kind of edit that a step leaves pending, and whether its rows can be negative.
LEADING = [
    ([("standardize", {})], True),
    ([SCALE], False),
    ([WEIGHT], False),
    ([("log1p", {}), ("standardize", {})], True),
    ([WEIGHT, ("normalize", {})], False),
    ([("impute", {}), SCALE, ("select_filter", {"n_features": 7}), WEIGHT], False),
    ([("standardize", {"with_std": False}), WEIGHT], True),
    ([("standardize", {}), ("pca", {"n_components": 7})], True),
]

SOME = {"n_features": 3}
# Every step at its defaults; then every criterion and learner.
LAST = [
    *((name, WEIGHT[1] if name == "weight" else {}) for name in STEPS),
    *(("select_filter", {"criterion": kind.name, **SOME}) for kind in FILTERS),
    *(
        ("select_filter", {"criterion": kind.name, "search": "forward", **SOME})
        for kind in FILTERS
        if kind.scores_subsets and kind.scores_columns
    ),
    *(
        ("select_wrapper", {"learner": kind.name, **SOME})
        for kind in LEARNERS
        if kind.name != "estimator"
    ),
    ("select_wrapper", {"learner": {"ridge": {"alpha": 50, "standardize": False}}, **SOME}),
    ("select_wrapper", {"learner": "gaussian_nb", "scoring": "roc_auc_ovr", **SOME}),
    *(("select_embedded", {"learner": kind.name, **SOME}) for kind in EMBEDDED_LEARNERS),
    ("pca", {"whiten": True, "n_components": 3}),
    ("lle", {"method": "ltsa"}),
    ("laplacian_eigenmaps", {"weights": "heat"}),
    ("impute", {"strategy": "median"}),
    ("filter_columns", {"min_nonzero": 60, "max_constant": 0.9, "max_correlation": 0.8}),
    ("filter_rows", {"max_sum": 50, "min_nonzero": 5}),
]
# Iteration stops within its tolerance of the answer, from a start that differs by rounding.
TOLERANCES = {"nmf": 1e-3, "ica": 1e-3, "factor_analysis": 1e-4, "select_embedded": 5e-3}


def rows_and_targets(seed):
    """Not negative, a third zeros, in mixed units, with three factors behind the columns."""
    random = np.random.default_rng(seed)
    factors, mixing = random.exponential(size=(120, 3)), random.random((3, 8)) ** 2
    x = np.maximum(
        factors @ (mixing * [[3], [2], [1]]) + 0.3 * random.normal(size=(120, 8)) - 0.5, 0
    )
    # No two rows are alike, even normalized: copies are found in the input, before any step.
    x[:, :2] += 0.02 * random.random((120, 2))
    return x * np.geomspace(0.2, 30, 8), factors.argmax(axis=1), factors @ [1, -1, 0.5]


def built(name, parameters):
    return estimator_class(name)(**parameters)


def needs(name, parameters):
    """Whether it takes only values that are not negative, and whether only classes."""
    step = built(name, parameters)
    scorer = getattr(step.checked(), getattr(step, "scored_by", ""), None)
    positive = not step.takes_negative or parameters.get("criterion") == "chi2"
    return positive, name == "lda" or getattr(scorer, "only", "") == "classification"


def values(rows):
    return rows.to_numpy() if isinstance(rows, Dataset) else as_dense(rows)


def written_out(rows):
    """With no pending edits. A table's categories are still known."""
    if isinstance(rows, Dataset):
        return rows.with_values(rows.to_numpy(), rows.columns)
    return as_dense(rows)


def assert_chain_holds(leading, name, parameters, x, y, weights=None, tolerance=1e-6):
    steps = [built(*step) for step in leading]
    chain = dimpipe.Pipeline([*steps, built(name, parameters)]).fit(x, y, sample_weight=weights)
    written = written_out(dimpipe.Pipeline(steps).transform(x))
    alone = built(name, parameters).fit(written, y, sample_weight=weights)
    tolerance = TOLERANCES.get(name, tolerance)
    expected = values(alone.transform(written))
    slack = tolerance * np.abs(expected).max()
    assert_allclose(values(chain.transform(x)), expected, rtol=tolerance, atol=slack)
    for attribute in ("scores", "pvalues", "covariance", "explained_variance"):
        if (value := alone.learned().get(attribute)) is not None:
            slack = tolerance * np.nanmax(np.abs(value))
            assert_allclose(chain[-1].learned()[attribute], value, rtol=tolerance, atol=slack)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(("name", "parameters"), LAST, ids=str)
def test_after_columns_are_scaled(name, parameters, sparse):
    (x, classes, numbers), (positive, only_classes) = rows_and_targets(0), needs(name, parameters)
    x, leading = scipy.sparse.csr_array(x) if sparse else x, [SCALE] if positive else LEADING[0][0]
    supervised = built(name, parameters).needs_target()
    for y in [classes, numbers][: 2 if supervised and not only_classes else 1]:
        assert_chain_holds([*leading, WEIGHT], name, parameters, x, y)


@pytest.mark.parametrize(("name", "parameters"), LAST, ids=str)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(data=st.data())
def test_after_any_leading_steps(name, parameters, data):
    positive, only_classes = needs(name, parameters)
    allowed = [steps for steps, negative in LEADING[1:] if not (negative and positive)]
    if name == "factor_analysis":  # component scores are uncorrelated, and determine no factor
        allowed = [steps for steps in allowed if steps[-1][0] != "pca"]
    if parameters.get("criterion") == "variance":  # standardized columns tie, and are refused
        allowed = [steps for steps in allowed if steps[-1][0] != "standardize"]
    # Turned by the step's place, so that few examples for each step cover every list between them.
    turn = LAST.index((name, parameters)) + data.draw(st.integers(0, len(allowed) - 1))
    x, classes, numbers = rows_and_targets(data.draw(st.integers(1, 20)))
    x = scipy.sparse.csr_array(x) if data.draw(st.booleans()) else x
    y = classes if only_classes or data.draw(st.booleans()) else numbers
    assert_chain_holds(allowed[turn % len(allowed)], name, parameters, x, y)


@pytest.mark.parametrize(
    ("name", "parameters"), [one for one in LAST if built(*one).honours_weights()], ids=str
)
def test_with_weighted_rows(name, parameters):
    (positive, only_classes), turn = needs(name, parameters), LAST.index((name, parameters))
    allowed = [steps for steps, negative in LEADING[:-1] if not (negative and positive)]
    if parameters.get("criterion") == "variance":
        allowed = [steps for steps in allowed if steps[-1][0] != "standardize"]
    (x, classes, numbers), random = rows_and_targets(turn), np.random.default_rng(turn)
    weights = random.lognormal(size=len(x)) * (random.random(len(x)) < 0.9)
    x = scipy.sparse.csr_array(x) if turn % 3 == 0 else x
    y = classes if only_classes or turn % 2 else numbers
    assert_chain_holds(allowed[turn % len(allowed)], name, parameters, x, y, weights)


@pytest.mark.parametrize(
    ("name", "parameters"), [step for step in LAST if step[0] != "factor_analysis"], ids=str
)
def test_with_categories(name, parameters):
    positive, only_classes = needs(name, parameters)
    # Once centred indicators are written out, nothing tells `standardize` of their shares.
    positive |= name == "standardize"
    allowed = [steps for steps, negative in LEADING[1:7] if not (negative and positive)]
    turn = LAST.index((name, parameters))
    x, classes, numbers = rows_and_targets(turn)
    grade = np.digitize(numbers + x[:, 7] / 30, [-0.5, 0.5, 1.5]).astype(str)
    columns = {str(at): column for at, column in enumerate(x.T)}
    data = with_categories(columns | {"5": grade, "6": (np.arange(120) % 7).astype(str)})
    # An earlier selection keeps the columns that later steps name.
    leading = [
        (step, given | {"include": ["0", "3"]} if step == "select_filter" else given)
        for step, given in allowed[turn % len(allowed)]
    ]
    # With no penalty, the prediction for a level that a fold's training rows lack is determined
    # only by the solver's jitter, and so to rounding over that.
    unpenalized = parameters.get("learner") == "linear" and min(Counter(grade).values()) == 1
    tolerance = np.finfo(float).eps / JITTER if unpenalized else 1e-6
    y = classes if only_classes or turn % 2 else numbers
    assert_chain_holds(leading, name, parameters, data, y, tolerance=tolerance)


@pytest.mark.parametrize(("name", "parameters"), LAST, ids=str)
def test_after_rows_and_columns_are_dropped(name, parameters):
    turn = LAST.index((name, parameters))
    x, classes, numbers = rows_and_targets(turn)
    y = classes if needs(name, parameters)[1] or turn % 2 else numbers
    table = pd.DataFrame(x).assign(copy=2 * x[:, 1], y=y, batch=np.resize(list("abcdefgh"), 120))
    data = dimpipe.read(table, target="y", where={"batch": {"not": "c"}})
    filters = [dimpipe.FilterRows(min_nonzero=6), dimpipe.FilterColumns(max_correlation=0.9999)]
    chain = dimpipe.Pipeline([*filters, built(name, parameters)]).fit(data)
    kept = (table.batch != "c") & (np.count_nonzero(x, axis=1) >= 5)
    expected = values(built(name, parameters).fit(x[kept], y[kept]).transform(x[kept]))
    tolerance = TOLERANCES.get(name, 1e-6)
    slack = tolerance * np.abs(expected).max()
    assert_allclose(values(chain.transform(data)), expected, rtol=tolerance, atol=slack)
