import pickle

import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import PCA
from dimpipe.base.inputs import as_dataset
from dimpipe.engine.access import Access
from dimpipe.engine.nested import persist_if_small
from dimpipe.engine.persist import persist, persist_source, plan_persist
from dimpipe.engine.session import LIBRARY_BYTES
from dimpipe.storage.source import Axis
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.units import MB
from tests.oracles import with_spectrum

X = np.random.default_rng(0).random((40_000, 30))


@pytest.fixture
def decoded(monkeypatch):
    """The position of each Zarr chunk that is decoded."""
    positions, read = [], Chunks.read
    monkeypatch.setattr(Chunks, "read", lambda *call: positions.append(call[1]) or read(*call))
    return positions


@pytest.mark.parametrize(("shape", "chunks"), [(X.shape, (40_000, 2)), ((40, 30_000), (7, 30_000))])
def test_threads_share_one_decoding_of_chunks_that_span_the_source(shape, chunks, decoded):
    x = X.reshape(shape)
    stored = zarr.create_array({}, data=x, chunks=chunks, compressors=None)
    pca = PCA(3, solver="covariance" if shape[0] > shape[1] else "gram")
    with dimpipe.settings(threads=3):
        scores = pca.fit_transform(as_dataset(stored)).to_numpy()
    assert len(decoded) == len(set(decoded))
    expected = np.linalg.svd(x - x.mean(axis=0), compute_uv=False)[:3]
    assert_allclose(np.linalg.norm(scores, axis=0), expected)


@pytest.mark.parametrize("chunks", [(20_000, 2), (500, 30)], ids=["columns", "rows"])
def test_lazy_rows_can_travel_though_their_source_was_kept_decoded(chunks, tmp_path):
    stored = zarr.create_array(tmp_path, data=with_spectrum(20_000, 30), chunks=chunks)
    with dimpipe.settings(threads=2):
        scores = PCA(3, solver="randomized").fit_transform(stored)
    assert_array_equal(pickle.loads(pickle.dumps(scores)).compute(), scores.compute())


@pytest.mark.parametrize(("free", "read_again"), [(20 * MB, 0), (15 * MB, 1), (7 * MB, 2)])
def test_a_source_stays_decoded_as_far_as_it_fits(free, read_again, decoded):
    data = as_dataset(zarr.create_array({}, data=X, chunks=(20_000, 30), compressors=None))
    with dimpipe.settings(memory="1GB", threads=1):
        kept = persist_source(data, Access(Axis.ROWS, peak=1000 * MB - free))
        assert_array_equal(kept.to_numpy(), X)
        decoded.clear()
        assert_array_equal(kept.to_numpy(), X)
        assert persist_if_small(data, Access(Axis.ROWS, 1000 * MB - free)).source.in_memory == (
            not read_again
        )
    assert len(decoded) == read_again


@pytest.mark.parametrize(("spare", "where"), [(200, "in memory"), (100, "on scratch disk")])
def test_rows_go_where_the_plan_says(spare, where, tmp_path):
    x = np.tile(X, (5, 1))
    data = as_dataset(x).rescaled(np.ones(30))
    with dimpipe.settings(memory=LIBRARY_BYTES + spare * MB, threads=1, scratch=tmp_path):
        plan, rows = plan_persist(data), persist(data, label="keeping")
    assert plan.where == f"48 MB {where}"
    assert rows.source.in_memory == (where == "in memory") == (not any(tmp_path.iterdir()))
    assert_array_equal(rows.to_numpy(), x - 1)


def test_sparse_rows_stay_sparse():
    x = scipy.sparse.csr_array(X[:100] * (X[:100] > 0.9))
    rows = persist(as_dataset(x).rescaled(None, np.full(30, 2.0)), label="keeping")
    assert rows.sparse
    assert_array_equal(rows.to_numpy(), x.toarray() / 2)
