"""Every selector, learner and `evaluate`, at its defaults, on null and on planted data."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import scipy.sparse

import dimpipe
from dimpipe.learners.choices import LEARNERS
from dimpipe.selection.embedded.step import EMBEDDED_LEARNERS
from dimpipe.selection.filter.step import FILTERS

pytestmark = pytest.mark.filterwarnings("ignore")

PLANTED = [7, 15, 22]
SHAPES = {"tall": (1500, 25), "wide": (320, 330)}


@dataclass(frozen=True)
class Case:
    columns: str
    target: str
    shape: str
    mixed_units: bool

    def __str__(self):
        return f"{self.columns}-{self.target}-{self.shape}{'-mixed' * self.mixed_units}"


# Each kind of column meets each kind of target, and is once wide, and twice in mixed units.
CASES = [
    Case("gaussian", "equal", "wide", True),
    Case("gaussian", "rare", "tall", True),
    Case("gaussian", "numeric", "tall", False),
    Case("heavy", "equal", "tall", True),
    Case("heavy", "rare", "tall", False),
    Case("heavy", "numeric", "wide", True),
    Case("sparse", "equal", "tall", True),
    Case("sparse", "rare", "wide", False),
    Case("sparse", "numeric", "tall", True),
    Case("binary", "equal", "wide", False),
    Case("binary", "rare", "tall", True),
    Case("binary", "numeric", "tall", True),
]


def columns_of(kind, shift, random):
    """Not negative. `shift` is from 0 to 1, for each cell."""
    if kind == "gaussian":
        return 10 + random.normal(1.5 * shift)
    if kind == "heavy":
        return random.lognormal(size=shift.shape) + 4 * shift
    if kind == "sparse":
        return random.poisson(0.03 + shift).astype(float)
    return (random.random(shift.shape) < 0.1 + 0.6 * shift).astype(float)


@cache
def generated(case, planted):
    random, (rows, width) = np.random.default_rng(CASES.index(case)), SHAPES[case.shape]
    # Wide data has few rows, and its rare class still needs enough of them to be learned.
    share = 0.5 if case.target != "rare" else 0.04 if case.shape == "tall" else 0.125
    y = random.permutation(np.arange(rows) < share * rows).astype(int)
    shift = np.zeros((rows, width))
    shift[:, PLANTED] = planted * y[:, None]
    x = columns_of(case.columns, shift, random)
    if case.target == "numeric":
        y = y + 0.1 * random.lognormal(size=rows)
    if case.mixed_units:
        x *= 10.0 ** random.permutation(np.resize([-4, 0, 4], width))
        x[:, PLANTED] *= 10.0 ** np.array([-4, 0, 4]) / x[:, PLANTED].max(axis=0)
    return scipy.sparse.csr_array(x) if case.columns == "sparse" else x, y


def suits(kind, case):
    if kind.name == "kernel_ridge" and case.shape == "tall" and CASES.index(case) % 3 != 1:
        return False  # its time grows with the cube of the rows, so it has the rare classes alone
    return kind.supervised and (kind.only != "classification" or case.target != "numeric")


def pairs(kinds):
    found = [(kind.name, case) for kind in kinds for case in CASES if suits(kind, case)]
    return pytest.mark.parametrize(("name", "case"), found, ids=str)


WRAPPED = [kind for kind in LEARNERS if kind.name != "estimator"]
# A distance is in the columns' units by definition, so these are given comparable ones.
IN_UNITS = ("knn", "euclidean")


# Where one of the three planted columns, which all show the same thing, is not found.
MISSES = {
    ("qda", "heavy-rare-tall"),
    ("gaussian_nb", "heavy-rare-tall"),
    ("knn", "sparse-rare-wide"),
    ("kernel_ridge", "sparse-rare-wide"),
    ("kernel_ridge", "heavy-numeric-wide-mixed"),
    ("mrmr", "heavy-numeric-wide-mixed"),
    ("relief", "heavy-numeric-wide-mixed"),
    ("tree", "heavy-numeric-wide-mixed"),
}


def assert_found(found, name, case):
    assert len(set(PLANTED) - set(found)) <= ((name, str(case)) in MISSES), found


def kept(selector, name, case, planted):
    leading = [dimpipe.Standardize()] if name in IN_UNITS else []
    fitted = dimpipe.Pipeline([*leading, selector]).fit(*generated(case, planted))
    return fitted[-1].get_support(indices=True).tolist()


def assert_calibrated(make, name, case):
    assert len(kept(make(), name, case, planted=False)) <= 5
    found = kept(make(), name, case, planted=True)
    assert_found(found, name, case)
    assert len(found) <= len(PLANTED) + 5


@pairs(WRAPPED)
def test_wrappers_keep_what_was_planted_and_little_noise(name, case):
    assert_calibrated(lambda: dimpipe.WrapperSelector(name), name, case)


@pairs(EMBEDDED_LEARNERS)
def test_embedded_learners_keep_what_was_planted_and_little_noise(name, case):
    assert_calibrated(lambda: dimpipe.EmbeddedSelector(name), name, case)


@pairs(
    [
        kind
        for kind in FILTERS
        if kind.has_pvalues or (kind.has_best_size and not kind.scores_columns)
    ]
)
def test_filters_that_find_a_size_keep_what_was_planted_and_little_noise(name, case):
    assert_calibrated(lambda: dimpipe.FilterSelector(name), name, case)


@pairs([kind for kind in FILTERS if kind.has_best_size and kind.scores_columns])
def test_searches_on_information_keep_little_noise(name, case):
    assert len(kept(dimpipe.FilterSelector(name, "forward"), name, case, planted=False)) <= 5
    found = set(kept(dimpipe.FilterSelector(name, "forward"), name, case, planted=True))
    assert found & set(PLANTED) and len(found - set(PLANTED)) <= 1


@pairs(FILTERS)
def test_filters_put_what_was_planted_first(name, case):
    assert_found(kept(dimpipe.FilterSelector(name, n_features=3), name, case, True), name, case)


def evaluated(name, case, planted, folder):
    x, y = generated(case, planted)
    np.savez(folder / "data.npz", X=x.toarray() if case.columns == "sparse" else x, y=y)
    job = {
        "input": {"path": folder / "data.npz", "array": "X", "target": "y"},
        "steps": ["standardize"] * (name in IN_UNITS) + [{"select_filter": {"n_features": 3}}],
        "evaluate": {"learner": name},
        "output": {"path": folder / "result", "rows": False},
    }
    return dimpipe.run(job, overwrite=True).manifest["evaluation"]["rows"][0]


@pairs(WRAPPED)
def test_held_out_scores_beat_the_baseline_only_on_planted_data(name, case, tmp_path):
    null, planted = (evaluated(name, case, planted, tmp_path) for planted in (False, True))
    assert null["score"] <= null["baseline"] + 3 * null["standard_error"]
    assert planted["score"] > planted["baseline"] + 3 * planted["standard_error"]


@pytest.mark.parametrize("learner", ["auto", "ridge", "logistic", "gaussian_nb"])
def test_a_search_finds_planted_columns_at_two_percent_positives(learner):
    random = np.random.default_rng(0)
    y, x = random.random(4000) < 0.02, random.normal(size=(4000, 30))
    x[:, PLANTED] += 0.9 * y[:, None]
    assert dimpipe.WrapperSelector(learner).fit(x, y).get_support(indices=True).tolist() == PLANTED


def test_the_default_learner_masks_no_class():
    y = np.repeat(np.arange(10), 200)
    x = np.random.default_rng(0).normal(size=(2000, 10)) + 6 * np.outer(y, np.arange(10) == 4)
    assert dimpipe.WrapperSelector().fit(x, y).get_support(indices=True).tolist() == [4]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("step", "kind"),
    [
        *((dimpipe.FilterSelector, kind) for kind in FILTERS if kind.supervised),
        *((dimpipe.WrapperSelector, kind) for kind in WRAPPED if kind.supervised),
        *((dimpipe.EmbeddedSelector, kind) for kind in EMBEDDED_LEARNERS),
    ],
)
def test_a_column_of_tiny_values_is_found_or_refused(step, kind, sparse):
    y = np.arange(200) % 2
    x = (np.random.default_rng(0).random((200, 4)) + np.outer(y, [0, 0, 1, 0])) * [1, 1, 1e-170, 1]
    try:
        fitted = step(kind.name, n_features=1).fit(scipy.sparse.csr_array(x) if sparse else x, y)
    except dimpipe.DimpipeError as refusal:
        assert "column 2: the values are too small" in str(refusal)
    else:
        assert fitted.get_support(indices=True).tolist() == [2]
