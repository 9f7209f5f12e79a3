"""Row maps that work column by column leave a dataset readable by columns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import PCA, DimpipeError, Impute, Log1p, Normalize
from dimpipe.base.inputs import as_dataset
from dimpipe.engine.memory import Footprint
from dimpipe.stats.column_stats import by_columns
from dimpipe.storage.source import Axis


def gappy(seed, shape):
    random = np.random.default_rng(seed)
    return np.where(random.random(shape) < 0.1, np.nan, random.lognormal(size=shape))


def values_of(block):
    return block.dense().copy()


@given(st.integers(0, 99), st.sampled_from("CF"), st.booleans())
def test_blocks_of_columns_pass_through_stages_and_choices(small_blocks, seed, order, chooses):
    random, x = np.random.default_rng(seed), np.asarray(gappy(seed, (20, 60)), order=order)
    rows = random.random(20) < (0.8 if chooses else 1)
    data, x = as_dataset(x).select_rows(rows), x[rows]
    for step in (Impute(), Log1p()):
        if chooses:
            columns = random.integers(x.shape[1], size=x.shape[1] - 9)
            data, x = data.select_columns(columns), x[:, columns]
        scale = random.uniform(1, 2, x.shape[1])
        data, x = data.rescaled(-scale, scale), x / scale + 1
        step.fit_dataset(data)
        data = step.transform_dataset(data)
        x = (
            np.where(np.isnan(x), np.nanmean(x, axis=0), x)
            if step.name == "impute"
            else np.log1p(x)
        )
    assert Axis.COLUMNS in data.axes
    assert_allclose(by_columns(data, values_of, Footprint(), "reading"), x)


def test_wide_rows_take_the_gram_solver_unless_a_step_needs_whole_rows():
    x = gappy(0, (30, 3000))
    logs = np.log1p(np.where(np.isnan(x), np.nanmean(x, axis=0), x))
    fitted = dimpipe.Pipeline([Impute(), Log1p(), PCA(3)]).fit(x)[-1]
    assert fitted.solver_ == "gram"
    assert_allclose(fitted.singular_values_, np.linalg.svdvals(logs - logs.mean(axis=0))[:3])
    assert dimpipe.Pipeline([Impute(), Normalize(), PCA(3)]).fit(x)[-1].solver_ != "gram"


def test_a_bad_value_is_named_by_columns_too():
    x = gappy(0, (30, 3000))
    x[7, 2000] = -3
    with pytest.raises(DimpipeError, match="row 7: an earlier step turned this row into NaN"):
        dimpipe.Pipeline([Impute(), Log1p(), PCA(3, solver="gram")]).fit(x)
