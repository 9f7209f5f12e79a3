"""Sparse rows are written, spilled and read back as CSR."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.engine import memory, persist, sparse_rows
from dimpipe.engine.rows import collect, write_rows

COUNTS = scipy.sparse.csr_array(np.random.default_rng(0).poisson(0.3, (300, 40)))


def stored(group):
    parts = tuple(group[part][:] for part in ("data", "indices", "indptr"))
    return scipy.sparse.csr_array(parts, shape=group.attrs["shape"])


@given(st.integers(0, 10_000), st.sampled_from([3, 16, 500]), st.booleans())
def test_written_and_collected_rows_do_not_depend_on_chunks_or_blocks(seed, entries, chooses):
    random = np.random.default_rng(seed)
    x = random.poisson(random.choice([0, 0, 0.3, 3], (14, 1)), (14, 7))
    rows, scale = np.append(random.random(13) < 0.7, True), random.random(7) + 1
    columns = random.permutation(7)[:4] if chooses else np.arange(7)
    data = as_dataset(scipy.sparse.csr_array(x)).rescaled(None, scale)
    with pytest.MonkeyPatch.context() as patch, dimpipe.settings(threads=2):
        patch.setattr(sparse_rows, "CHUNK_ENTRIES", entries)
        patch.setattr(memory, "_LONGEST_BLOCK", 3)
        data = data.select_rows(rows).select_columns(columns)
        write_rows(data, root := zarr.group({}), "X")
        assert_allclose(collect(data).toarray(), (x / scale)[rows][:, columns])
    found = stored(root["X"])
    assert found.has_canonical_format
    assert_allclose(found.toarray(), (x / scale)[rows][:, columns])


@pytest.mark.parametrize(
    ("steps", "passes"),
    [(["log1p"], 1), (["log1p", {"select_filter": {"criterion": "variance", "n_features": 5}}], 3)],
)
def test_a_sparse_result_is_anndatas_csr_and_an_input(command, steps, passes):
    read_elem = pytest.importorskip("anndata.io").read_elem
    scipy.sparse.save_npz("x.npz", COUNTS)
    job = {"input": "x.npz", "steps": steps, "output": "out", "evaluate": False}
    assert dimpipe.plan(job).passes == dimpipe.run(job).manifest["passes"] == passes
    expected = np.log1p(COUNTS.toarray())
    if len(steps) > 1:
        expected = expected[:, dimpipe.load("out")[-1].get_support()]
        assert "The reduced rows" in Path("out/report.html").read_text()
    assert_allclose(read_elem(zarr.open_group("out/data.zarr")["X"]).toarray(), expected)
    assert dimpipe.read("out").sparse
    assert_allclose(dimpipe.read("out").to_numpy(), expected)
    dimpipe.export("out", "rows.npy")
    assert_allclose(np.load("rows.npy"), expected)


def test_entries_that_repeat_in_the_file_are_counted_before_they_are_written(command):
    repeats = scipy.sparse.csr_array(([1.0, 2, 4, 8], [1, 1, 2, 0], [0, 3, 4]), shape=(2, 3))
    scipy.sparse.save_npz("x.npz", repeats)
    dimpipe.convert("x.npz", "x.zarr")
    assert_array_equal(stored(zarr.open_group("x.zarr")["X"]).toarray(), [[0, 3, 4], [8, 0, 0]])
    assert_array_equal(dimpipe.read("x.npz").to_numpy(), [[0, 3, 4], [8, 0, 0]])


def test_collected_rows_share_no_memory_with_the_input():
    rows = dimpipe.Log1p().fit_transform(COUNTS)
    for part in ("data", "indices", "indptr"):
        assert not np.shares_memory(getattr(rows, part), getattr(COUNTS, part))


def test_a_resumed_run_writes_only_the_missing_chunks(command, monkeypatch):
    scipy.sparse.save_npz("x.npz", COUNTS)
    job = {"input": "x.npz", "steps": ["log1p"], "output": "out"}
    monkeypatch.setattr(sparse_rows, "CHUNK_ENTRIES", 200)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sparse_rows, "save_array", _interrupt)
        dimpipe.run(job)
    draft = Path("out/.dimpipe-unfinished/result/data.zarr/X")
    (draft / "data/c/3").unlink()
    shutil.copy(draft / "data/zarr.json", draft / "indices/c/9")
    starts, write = set(), sparse_rows.write_region
    monkeypatch.setattr(
        sparse_rows, "write_region", lambda *call: starts.add(call[1][0].start) or write(*call)
    )
    dimpipe.run(job)
    assert starts == {600, 1800}
    assert_allclose(dimpipe.read("out").to_numpy(), np.log1p(COUNTS.toarray()))


def _interrupt(*arguments):
    raise KeyboardInterrupt


def test_sparse_rows_that_do_not_fit_go_to_scratch_as_csr(tmp_path, monkeypatch):
    monkeypatch.setattr(persist, "persist_room", lambda data: 0)
    data = dimpipe.Log1p().fit_transform(as_dataset(COUNTS))
    with dimpipe.settings(scratch=tmp_path):
        assert persist.plan_persist(data).where.endswith("on scratch disk")
        rows = persist.persist(data, label="keeping")
    assert rows.sparse and not rows.stages and any(tmp_path.iterdir())
    assert_allclose(rows.to_numpy(), np.log1p(COUNTS.toarray()))
    del rows
    assert not any(tmp_path.iterdir())
