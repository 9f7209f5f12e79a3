"""What every step promises. A new step needs an entry in `EXAMPLES`."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

import dimpipe
from dimpipe.base.estimators import estimator_class
from dimpipe.base.inputs import as_dataset, with_labels
from dimpipe.registry import STEPS
from dimpipe.result.model import load_model, save_model
from tests.oracles import store

# Parameters for the contract.
EXAMPLES = {
    "filter_rows": {"min_nonzero": 3, "max_sum": 40},
    "filter_columns": {"max_constant": 0.6, "max_correlation": 0.9},
    "standardize": {},
    "impute": {"strategy": "median"},
    "normalize": {},
    "log1p": {},
    "weight": {"weights": {"0": 2, "3": 0.5}},
    "regress_out": {},  # arrays have no covariates; its own tests give it some
    "covariance": {},
    "pca": {"n_components": 3, "whiten": True},
    "svd": {"n_components": 3},
    "kernel_pca": {"n_components": 3, "n_landmarks": 40},
    "isomap": {"n_landmarks": 40},
    "lle": {},
    "laplacian_eigenmaps": {"max_rows": 80},
    "umap": {"max_rows": 80},
    "nmf": {"n_components": 3, "tol": 1e-3},
    "factor_analysis": {"n_components": 2, "rotation": "promax"},
    "ica": {"n_components": 3},
    "lda": {},
    "pls": {"n_components": 3},
    "select_filter": {"criterion": "mrmr", "n_features": 3},
    "select_wrapper": {"learner": {"knn": {"n_neighbors": 3}}, "n_features": 3, "cv": 3},
    "select_embedded": {"learner": "logistic", "n_features": 3},
}

# Parameters for scikit-learn's checks, whose data is tiny, where the defaults do not suit it.
FOR_TINY_DATA = {"weight": {"weights": {"0": 2}}}

# scikit-learn's checks that a step is not meant to pass, with the reason.
EXPECTED_FAILURES = {
    **dict.fromkeys(
        ["normalize", "log1p", "weight"],
        dict.fromkeys(
            [
                "check_estimators_nan_inf",
                "check_fit_non_negative",
                "check_positive_only_tag_during_fit",
            ],
            "its fit reads no values; bad ones are refused when rows are transformed",
        ),
    ),
    "factor_analysis": dict.fromkeys(
        [
            "check_estimators_fit_returns_self",
            "check_estimators_overwrite_params",
            "check_fit_check_is_fitted",
            "check_fit_idempotent",
            "check_n_features_in",
            "check_readonly_memmap_input",
        ],
        "its data has two columns, which determine no factor",
    ),
}
for selector in ("select_filter", "select_wrapper", "select_embedded"):
    EXPECTED_FAILURES[selector] = {"check_estimators_nan_inf": "dropped columns are never read"}

WEIGHTS_EQUAL_REPEATS = [
    f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")
]
WEIGHTED_FITS = [
    *WEIGHTS_EQUAL_REPEATS,
    *(f"check_sample_weights_{kind}" for kind in ("list", "pandas_series", "not_an_array")),
    *("check_sample_weights_shape", "check_sample_weights_not_overwritten"),
]
EXPECTED_FAILURES["pca"] = dict.fromkeys(
    WEIGHTS_EQUAL_REPEATS, "it keeps a component for each row, and repeats add empty ones"
)
EXPECTED_FAILURES["select_wrapper"] |= dict.fromkeys(
    WEIGHTS_EQUAL_REPEATS, "repeats pass for more evidence, so it may choose another size"
)
EXPECTED_FAILURES["factor_analysis"] |= dict.fromkeys(
    WEIGHTED_FITS[3:], "its data has two columns, which determine no factor"
)

# For iterative steps, whose answers agree only to their stopping tolerance.
TOLERANCES = {}

pytestmark = [pytest.mark.parametrize("name", STEPS), pytest.mark.usefixtures("small_blocks")]
pytestmark.append(pytest.mark.filterwarnings("ignore:a Heywood case"))


def rows_and_classes(seed):
    """Not negative, a third zeros, with three factors behind the columns."""
    mixing = np.random.default_rng(0).random((3, 8)) ** 2 * [[3], [2], [1]]
    random = np.random.default_rng(seed)
    factors = random.exponential(size=(120, 3))
    x = np.maximum(factors @ mixing + 0.3 * random.standard_normal((120, 8)) - 0.5, 0)
    return x, (factors[:, 0] > factors[:, 1]).astype(int)


X, Y = rows_and_classes(1)
NEW, _ = rows_and_classes(2)


def make(name):
    return estimator_class(name)(**EXAMPLES[name])


def dense(rows):
    rows = rows.compute() if isinstance(rows, da.Array) else rows
    return rows.toarray() if scipy.sparse.issparse(rows) else rows


def assert_same(name, found, expected):
    tolerance = TOLERANCES.get(name, 1e-8)
    assert_allclose(dense(found), dense(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore")
def test_passes_scikit_learns_checks(name, monkeypatch):
    monkeypatch.undo()
    step = estimator_class(name)(**FOR_TINY_DATA.get(name, {}))
    refused = dict.fromkeys([] if step.honours_weights() else WEIGHTED_FITS, "it refuses weights")
    check_estimator(step, expected_failed_checks=EXPECTED_FAILURES.get(name, {}) | refused)


def test_fit_transform_agrees_with_fit_then_transform(name):
    assert_same(name, make(name).fit_transform(X, Y), make(name).fit(X, Y).transform(X))


def test_saved_and_loaded_agrees_with_fitted(name, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    fitted = make(name).fit(frame, Y)
    save_model(dimpipe.Pipeline([fitted]), tmp_path / "model.zarr")
    [loaded] = load_model(tmp_path / "model.zarr", estimator_class)
    assert loaded.checked() == fitted.checked()
    assert loaded.learned().keys() == fitted.learned().keys()
    for attribute, value in fitted.learned().items():
        assert_array_equal(loaded.learned()[attribute], value)
    assert loaded.findings() == fitted.findings()
    assert_allclose(dense(loaded.transform(NEW)), dense(fitted.transform(NEW)), atol=1e-12)


def test_sparse_agrees_with_dense(name):
    found = make(name).fit(scipy.sparse.csr_array(X), Y).transform(scipy.sparse.csc_matrix(NEW))
    assert_same(name, found, make(name).fit(X, Y).transform(NEW))


@pytest.mark.parametrize("chunks", [(7, 8), (120, 3), (50, 5)])
def test_one_chunking_agrees_with_another(name, chunks, tmp_path):
    expected = make(name).fit(X, Y).transform(NEW)
    stored = make(name).fit(store(tmp_path / "x.zarr", X, chunks), Y)
    assert_same(name, stored.transform(store(tmp_path / "new.zarr", NEW, chunks)), expected)
    lazy = make(name).fit(da.from_array(X, chunks), Y)
    assert_same(name, lazy.transform(da.from_array(NEW, chunks)), expected)


def test_a_cluster_agrees_with_threads(name, cluster, tmp_path):
    expected = make(name).fit(X, Y).transform(NEW)
    with cluster.as_current():
        before = len(cluster.get_task_stream())
        found = make(name).fit(store(tmp_path / "x.zarr", X, (16, 8)), Y).transform(NEW)
        assert len(cluster.get_task_stream()) > before
    assert_same(name, found, expected)


def test_the_same_plan_repeats_bit_for_bit(name):
    assert_array_equal(dense(make(name).fit_transform(X, Y)), dense(make(name).fit_transform(X, Y)))


def test_pending_edits_agree_with_edited_values(name):
    rows, columns, scale = np.arange(120) % 5 > 0, [7, 0, 2, 3, 5, 4, 1], np.linspace(1, 2, 7)
    edited = as_dataset(X).select_rows(rows).select_columns(columns).rescaled(-scale, scale)
    found = make(name).fit(edited, Y[rows]).transform(edited).to_numpy()
    values = (X[rows][:, columns] + scale) / scale
    assert_same(name, found, make(name).fit(values, Y[rows]).transform(values))


def test_columns_are_matched_by_name(name):
    fitted = make(name).fit(pd.DataFrame(X, columns=list("abcdefgh")), Y)
    shuffled = pd.DataFrame(NEW, columns=list("abcdefgh")).assign(extra=np.nan).iloc[:, ::-1]
    rows = fitted.transform(shuffled)
    assert_same(name, rows, fitted.transform(NEW))
    assert len(fitted.get_feature_names_out()) == rows.shape[1]
    written = fitted.transform_dataset(as_dataset(shuffled.drop(columns="extra"))).columns
    assert_array_equal(written, fitted.get_feature_names_out())


def test_planning_reads_nothing_and_leaves_the_step_unfitted(name):
    step = make(name)
    with dimpipe.settings() as session:
        plan = step.plan(with_labels(as_dataset(X), Y))
    assert session.passes == []
    assert step.learned() == {}
    assert plan.output.shape[0] == len(X)


def test_input_is_left_as_it_was(name):
    frozen = X.copy()
    frozen.flags.writeable = False
    clone(make(name)).fit_transform(frozen, Y)
    assert_array_equal(frozen, X)
