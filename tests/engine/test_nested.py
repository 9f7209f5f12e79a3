import numpy as np
import pytest
import scipy.sparse

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.engine.memory import NUMBA_BYTES, standing_bytes
from dimpipe.engine.nested import map_fits
from dimpipe.engine.session import current, holding, reserving
from dimpipe.errors import BudgetError

X = np.random.default_rng(0).random((60, 4))


def _column_mean(data, column):
    return dimpipe.Standardize().fit(data).mean_[column % 4], current().in_share


@pytest.mark.parametrize(("calls", "side_by_side"), [(3, 0), (4, 4), (6, 4), (7, 7)])
def test_small_fits_run_side_by_side_unless_half_the_threads_would_idle(calls, side_by_side):
    data = as_dataset(X)
    with dimpipe.settings(threads=4) as session:
        results = map_fits(_column_mean, data, range(calls), data=[data], label="{count} fits")
    means, in_share = zip(*results, strict=True)
    np.testing.assert_allclose(means, X.mean(axis=0)[np.arange(calls) % 4])
    assert sum(in_share) == side_by_side and len(session.passes) == calls


def _budget(needed, item):
    if current().memory < needed:
        raise BudgetError("too little")
    return current().memory


def test_fits_that_outgrow_their_share_get_the_whole_budget():
    options = {"data": [as_dataset(X)], "label": "fits"}
    with dimpipe.settings(threads=2, memory="1GB") as session:
        share = (10**9 + session.reserved) // 2
        assert map_fits(_budget, share, range(2), **options) == [share] * 2
        assert map_fits(_budget, share + 1, range(2), **options) == [10**9] * 2


def test_numba_counts_once_however_many_ask():
    dense, sparse = as_dataset(X), as_dataset(scipy.sparse.csr_array(X))
    expected = standing_bytes(dense) + NUMBA_BYTES
    with reserving(numba=True), reserving(numba=True):
        assert standing_bytes(dense) == standing_bytes(sparse, numba=True) == expected


def test_a_source_that_datasets_share_counts_once():
    data = as_dataset(X).with_values(X.copy())
    train, test = (data.select_rows(np.arange(60) % 2 == side) for side in (0, 1))
    with holding(train, test):
        assert standing_bytes(test) == current().reserved + X.nbytes + 2 * 60
