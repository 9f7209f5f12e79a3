import gc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import PCA, Covariance, DimpipeError, Pipeline, Standardize
from dimpipe.base.inputs import as_dataset
from dimpipe.engine import operands
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import map_tasks, reduce_blocks
from dimpipe.engine.persist import persist
from dimpipe.engine.rows import write_rows
from dimpipe.engine.session import LIBRARY_BYTES, _cgroup_limits
from dimpipe.storage.source import Axis
from tests.oracles import centred, matrices, store, with_spectrum

pytestmark = pytest.mark.usefixtures("small_blocks")
X = with_spectrum(400, 6)


@given(matrices(), st.data())
def test_every_way_of_reading_an_edited_dataset_agrees(x, draws):
    rows = np.array(draws.draw(st.lists(st.booleans(), min_size=len(x), max_size=len(x))))
    rows[draws.draw(st.integers(0, len(x) - 1))] = True
    columns = draws.draw(st.lists(st.integers(0, x.shape[1] - 1), min_size=1, unique=True))
    chunks = draws.draw(st.tuples(st.integers(4, 30), st.integers(2, 12)))
    forms = [x, np.asfortranarray(x), scipy.sparse.csr_array(x), da.from_array(x, chunks)]
    form = draws.draw(st.sampled_from([*forms, store({}, x, chunks)]))
    edit = np.arange(1.0, x.shape[1] + 1)
    data = as_dataset(form).rescaled(edit, edit).select_rows(rows).select_columns(columns)
    expected = ((x - edit) / edit)[rows][:, columns]

    assert_allclose(data.to_numpy(), expected)
    assert_allclose(data.to_dask().compute(), expected)
    assert_allclose(persist(data, label="keeping").to_numpy(), expected)
    write_rows(data, group := zarr.create_group({}), "X")
    assert_allclose(group["X"][:], expected)
    for axis in Axis:
        found = np.full(expected.shape, np.nan)
        parts = reduce_blocks(data, _part, Footprint(densifies=True), label="test", axis=axis)
        for at, places, values, source_rows in parts:
            found[at, places] = values
            assert_array_equal(source_rows, np.flatnonzero(rows)[at])
        assert_allclose(found, expected)


def _part(block):
    return [(block.rows, block.columns, block.dense().copy(), block.source_rows)]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, da.from_array])
@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized", "tsqr"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_value_is_named_by_row_and_column(form, solver, value, word):
    x = X.copy()
    x[231, 4] = value
    with pytest.raises(DimpipeError, match=f"row 231, column 4: the value is {word}"):
        PCA(2, solver=solver).fit(form(x))


def test_a_pass_stops_at_the_first_block_with_a_bad_value():
    x, seen = with_spectrum(20_000, 6), []
    x[1300:, 2] = np.nan

    def note(block):
        seen.append(block.rows.start)
        return []

    with pytest.raises(DimpipeError, match="row 1,300, column 2"):
        reduce_blocks(as_dataset(x), note, Footprint(), label="test")
    assert max(seen) <= 1300


def test_a_bad_value_keeps_its_name_and_number_through_edits():
    frame = pd.DataFrame(X.copy(), columns=list("abcdef"))
    frame.loc[[3, 77], "e"] = np.nan
    data = as_dataset(frame).select_columns([4, 1]).select_rows(np.arange(400) > 10)
    with pytest.raises(DimpipeError, match='row 77, column "e"'):
        PCA().fit(data)


def test_masked_cells_are_not_taken_for_data():
    with pytest.raises(DimpipeError, match="row 5, column 1"):
        PCA().fit(np.ma.masked_equal(X, X[5, 1]))


def test_a_bad_value_on_a_worker_is_named_too(cluster):
    x = X.copy()
    x[231, 4] = np.nan
    with cluster.as_current(), pytest.raises(DimpipeError, match="row 231, column 4"):
        PCA(2).fit(x)


def test_new_rows_with_other_columns_say_what_was_expected_and_found():
    fitted = PCA(2).fit(pd.DataFrame(X.copy(), columns=list("abcdef")))
    with pytest.raises(DimpipeError, match="has 5 features, but PCA is expecting 6"):
        fitted.transform(X[:, :5])
    with pytest.raises(DimpipeError, match=r'lacks 1 of the 6 columns.*"f"\. It has .*"z"'):
        fitted.transform(pd.DataFrame(X, columns=list("abcdez")))


def test_lazy_input_gives_lazy_output(tmp_path):
    fitted = PCA(2).fit(X)
    for lazy in (da.from_array(X, (70, 4)), store(tmp_path, X, (70, 4))):
        with dimpipe.settings() as session:
            scores = fitted.transform(lazy)
        assert isinstance(scores, da.Array) and session.passes == []
        assert_allclose(scores.compute(), fitted.transform(X), atol=1e-12)


def test_standardize_covariance_and_pca_share_one_pass():
    pipeline = Pipeline([Standardize(), Covariance(), PCA(3)])
    with dimpipe.settings() as session:
        pipeline.fit(X)
    assert len(session.passes) == sum(plan.passes for plan in pipeline.plan(as_dataset(X))) == 1
    correlation = np.corrcoef(X, rowvar=False)
    assert_allclose(pipeline["covariance"].covariance_, correlation)
    assert_allclose(pipeline[-1].explained_variance_, np.linalg.eigvalsh(correlation)[:-4:-1])


def test_a_pipeline_asks_each_step_for_its_plan_once():
    asked = []

    class Counting(PCA):
        def plan(self, data):
            asked.append(data.shape)
            return super().plan(data)

    for first in (Standardize(), Standardize(with_std=False), Covariance()):
        Pipeline([first, Counting(2)]).fit(X)
        Pipeline([first, Counting(2)]).fit_dataset(as_dataset(X))
    assert asked == [X.shape] * 6


def test_a_layout_that_does_not_fit_goes_to_scratch_once(tmp_path):
    x = np.random.default_rng(0).standard_normal((200_000, 40)) * np.arange(1, 41)
    by_columns = store(tmp_path / "x.zarr", x, (200_000, 1), compressors=None)
    (tmp_path / "scratch").mkdir()
    budget = LIBRARY_BYTES + 70 * 10**6
    with dimpipe.settings(memory=budget, scratch=tmp_path / "scratch", threads=1) as session:
        data = as_dataset(by_columns)
        fitted = Covariance().fit(data)
        Covariance().fit(data)
    assert session.passes == ["copying to scratch", "covariance", "covariance"]
    assert_allclose(fitted.covariance_, np.cov(centred(x), rowvar=False), atol=1e-9)
    del data
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def test_tasks_come_back_in_order():
    assert map_tasks(pow, 2, range(20), label="powers") == [2**power for power in range(20)]


def test_limits_of_enclosing_control_groups_count(tmp_path):
    (tmp_path / "membership").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("4000000000\n")
    assert list(_cgroup_limits(tmp_path / "membership", tmp_path)) == [4 * 10**9]


def test_a_large_operand_is_sent_once_until_it_changes(cluster):
    table = np.arange(500_000.0)

    def keys_after_a_pass():
        assert map_tasks(np.take, table, [1, 7], label="looking up") == [table[1], table[7]]
        return {future.key for future in operands._ON_WORKERS[cluster].values()}

    with cluster.as_current():
        first = keys_after_a_pass()
        assert len(first) == 1 and keys_after_a_pass() == first
        table[7] = -1
        assert keys_after_a_pass().isdisjoint(first)


def test_dask_blocks_of_another_shape_than_declared_are_refused():
    doubled = da.from_array(X, (100, 6)).map_blocks(lambda b: np.hstack([b, b]), dtype=float)
    with pytest.raises(DimpipeError, match="declares blocks of shape"):
        PCA(2).fit(doubled)


def test_sparse_long_doubles_are_taken():
    fitted = Standardize().fit(scipy.sparse.csr_array(X.astype(np.longdouble)))
    assert_allclose(fitted.var_, X.var(axis=0, ddof=1))


@pytest.mark.parametrize("model", [PCA(2), Pipeline([PCA(2)])], ids=["step", "pipeline"])
def test_a_fit_passes_on_what_opening_a_store_found(model):
    x = np.random.default_rng(0).random((40, 6))
    x[:15, :3] = 0  # Zarr writes no chunk for the first ten rows of these
    with pytest.warns(UserWarning, match="chunk"):
        model.fit(zarr.create_array({}, data=x, chunks=(10, 3)))


def test_a_pass_never_gives_blas_more_threads_than_it_was_allowed():
    import sklearn.svm  # noqa: F401  (its OpenMP keeps its own, higher limit)
    from threadpoolctl import threadpool_info, threadpool_limits

    from dimpipe.engine import executor

    executor._thread_pools.cache_clear()
    with threadpool_limits(1, "blas"), executor.blas_threads(2):
        assert {one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"} == {1}
