"""Past twenty repeating whole values, the features say whether a target is classes or numbers."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import dimpipe


def planted(kind, values=30, rows=900, seed=0):
    random = np.random.default_rng(seed)
    y, x = random.integers(0, values, rows), random.standard_t(3, (rows, 8))
    means = {
        "codes": 2 * random.normal(size=values),
        "line": np.linspace(0, 6, values),
        "wave": 3 * np.sin(np.linspace(0, 9, values)),
        "nothing": np.zeros(values),
    }
    x[:, 2] += means[kind][y]
    return x, y


def classes_of(x, y, **more):
    return dimpipe.FilterSelector(n_features=1).fit(x, y, **more).n_classes_


@pytest.mark.parametrize("start", [0, 1, 1990, -7])
@pytest.mark.parametrize("values", [21, 101])
@pytest.mark.parametrize("kind", ["codes", "line", "wave", "nothing"])
def test_the_features_decide_from_any_start(kind, values, start):
    x, y = planted(kind, values)
    assert classes_of(x, y + start) == (values if kind == "codes" else 0)


def test_prices_that_heap_on_round_values_are_numbers_though_the_features_jump():
    x, y = planted("codes", 101, 3000)
    assert classes_of(x, y) == 101
    rounded = np.arange(3000) % 2 == 0
    y[rounded] = 5 * (y[rounded] // 5)
    assert classes_of(x, y) == 0


@settings(max_examples=15)
@given(st.sampled_from(["codes", "line"]), st.integers(50, 900), st.integers(-40, 40))
def test_chunks_units_and_sparsity_do_not_matter(kind, chunk, power):
    x, y = planted(kind)
    x[:, 2] *= 10.0**power
    shifted = da.from_array(x + 1e8 * x.std(axis=0), chunks=(chunk, 3))
    for rows in (shifted, scipy.sparse.csr_array(np.maximum(x, 0))):
        assert classes_of(rows, y) == (30 if kind == "codes" else 0)


@pytest.mark.parametrize("sizes", [np.full(38, 5), np.arange(300, 0, -10), 900 // np.arange(1, 61)])
def test_codes_are_classes_whatever_their_frequencies_and_gaps(sizes):
    random, y = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x = random.normal(size=(len(y), 6)) + 2 * random.normal(size=(len(sizes), 6))[y]
    assert classes_of(x, y**2) == len(sizes)


def test_many_columns_that_each_say_little_show_classes():
    random = np.random.default_rng(0)
    y = np.repeat(np.arange(40), 6)
    assert (
        classes_of(random.normal(size=(240, 500)) + 0.3 * random.normal(size=(40, 500))[y], y) == 40
    )


@pytest.mark.filterwarnings("ignore:p-values are withheld")
def test_repeated_subjects_and_copies_do_not_make_ages_into_classes():
    x, ages = planted("nothing", values=40, rows=150)
    subjects = np.repeat(np.arange(150), 10)
    visits = x[subjects] + 0.1 * np.random.default_rng(1).normal(size=(1500, 8))
    assert classes_of(visits, ages[subjects], groups=subjects) == 0
    assert classes_of(x[subjects], ages[subjects]) == 0


@pytest.mark.parametrize(("kind", "read"), [("codes", "30 classes"), ("line", "numbers")])
def test_a_job_decides_once_despite_gaps_and_says_which(tmp_path, kind, read):
    x, y = planted(kind)
    x[::5, 2] = np.nan
    np.savez(tmp_path / "rows.npz", x=x, y=y + 101)
    # The first selection drops the only column that shows what the target is.
    x_alone = {"criterion": "variance", "n_features": 1, "include": [0]}
    job = {
        "input": {"path": tmp_path / "rows.npz", "target": "y"},
        "steps": ["impute", {"select_filter": x_alone}, {"select_filter": {"n_features": 1}}],
        "evaluate": {},
        "output": tmp_path / "out",
    }
    with dimpipe.settings() as session:
        assert dimpipe.plan(job).prescan.passes == 2
    assert session.passes == []
    result = dimpipe.run(job)
    assert f"the target is read as {read}" in result.manifest["evaluation"]["findings"]
    assert dimpipe.load(tmp_path / "out")[-1].n_classes_ == (30 if kind == "codes" else 0)


def test_a_step_that_needs_classes_decides_for_the_others():
    x, y = planted("line")
    steps = [
        dimpipe.FilterSelector(n_features=4),
        dimpipe.FilterSelector("euclidean", n_features=1),
    ]
    assert dimpipe.Pipeline(steps).fit(x, y)[0].n_classes_ == 30
