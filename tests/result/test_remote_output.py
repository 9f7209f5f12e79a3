"""Outputs at URLs: nothing is copied, and nothing half-written passes for whole."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io import writing
from dimpipe.job import apply
from dimpipe.result import lock
from tests.oracles import with_spectrum

X = with_spectrum(400, 6)
OUT = "s3://lab/out"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_SETTLING_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("y.npy", X[:50] + 1)


def run(count, output=OUT, data="x.npy"):
    job = {"input": data, "steps": [{"pca": {"n_components": count}}], "output": output}
    return dimpipe.run(job, overwrite=True)


def assert_result(count):
    expected = dimpipe.PCA(count).fit_transform(X)
    assert_allclose(zarr.open(f"{OUT}/data.zarr", mode="r")["X"][:], expected, atol=1e-10)
    assert_allclose(dimpipe.load(OUT).transform(X), expected, atol=1e-10)


def test_the_digits_take_few_requests_and_no_copy(s3):
    for _ in range(2):
        s3.log.clear()
        run(3, data="example:digits")
        assert len(s3.log) < 150
        assert "COPY" not in {one.method for one in s3.log}


def test_a_replaced_result_leaves_nothing_behind_and_spares_other_files(s3):
    run(2)
    s3.put("out/notes/c/0", b"mine")
    first = set(s3.objects)
    run(3)
    assert_result(3)
    assert len(s3.objects) == len(first) and not any("unfinished" in key for key in s3.objects)
    run(2)
    assert set(s3.objects) == first


@pytest.mark.parametrize("ending", ["X/c.0.0", "whole.zip"])
def test_the_old_result_stays_until_the_new_one_is_whole(ending, s3):
    run(2)
    s3.refuses = lambda request: request.method == "PUT" and request.key.endswith(ending)
    with pytest.raises(PermissionError):
        run(3)
    assert_result(2)
    s3.refuses = lambda request: False
    run(4)
    assert_result(4)


@pytest.mark.parametrize("ending", ["out/data.zarr/X/zarr.json", "out/run.json"])
def test_a_publication_that_is_cut_off_is_no_result_and_is_finished_later(ending, s3):
    s3.refuses = lambda request: request.method == "PUT" and request.key == ending
    with pytest.raises(PermissionError):
        run(3)
    with pytest.raises(DimpipeError, match="was cut off"):
        dimpipe.load(OUT)
    s3.refuses = lambda request: False
    job = {"input": "x.npy", "steps": [{"pca": {"n_components": 3}}], "output": OUT}
    assert dimpipe.run(job).reused
    assert_result(3)


def test_a_resumed_run_keeps_its_chunks_and_another_job_does_not(s3):
    for count, writes in ((3, False), (4, True)):
        s3.objects.clear()
        s3.refuses = lambda request: request.method == "PUT" and "whole.zip" in request.key
        with pytest.raises(PermissionError):
            run(3)
        assert not any(key.startswith("out/data") and "zarr.json" in key for key in s3.objects)
        s3.refuses, s3.log = lambda request: False, []
        run(count)
        assert any(one.method == "PUT" and "/X/c/" in one.key for one in s3.log) == writes
        assert_result(count)


def test_someone_elses_store_in_a_result_is_not_written_to(s3):
    job = {"input": "x.npy", "steps": ["covariance"], "output": {"path": OUT, "rows": False}}
    dimpipe.run(job)
    zarr.create_array(f"{OUT}/data.zarr/X", data=X)
    with pytest.raises(DimpipeError, match="was not written by dimpipe"):
        run(2)
    assert_array_equal(zarr.open(f"{OUT}/data.zarr/X", mode="r")[:], X)


def test_convert_writes_and_replaces_a_store(s3):
    url = "s3://lab/x.zarr"
    dimpipe.convert("x.npy", url)
    with pytest.raises(DimpipeError, match="exists already"):
        dimpipe.convert("y.npy", url)
    s3.refuses = lambda request: request.method == "PUT" and "/X/c" in request.key
    with pytest.raises(PermissionError):
        dimpipe.convert("y.npy", url, overwrite=True)
    assert_array_equal(dimpipe.read(url).to_numpy(), X)
    s3.refuses = lambda request: False
    dimpipe.convert("y.npy", url, overwrite=True)
    assert_array_equal(zarr.open(url, mode="r")["X"][:], X[:50] + 1)
    assert [key for key in s3.objects if not key.endswith("zarr.json")] == ["x.zarr/X/c.0.0"]


def test_export_and_apply_write_a_file(s3):
    rows = dimpipe.read(str(run(2, "local").path)).to_numpy()
    dimpipe.export("local", "s3://lab/rows.npy")
    with pytest.raises(DimpipeError, match="exists already"):
        dimpipe.export("local", "s3://lab/rows.npy")
    dimpipe.apply("local", "x.npy", "s3://lab/new.npy")
    assert set(s3.objects) == {"rows.npy", "new.npy"}
    for contents in s3.objects.values():
        assert_allclose(np.load(io.BytesIO(contents)), rows, atol=1e-12)


def read_shards(s3):
    names = sorted(key for key in s3.objects if key.endswith(".parquet"))
    return pa.concat_tables(pq.read_table(pa.BufferReader(s3.objects[key])) for key in names)


def test_shards_cannot_be_read_until_all_are_there_and_the_old_outlast_a_failure(s3, monkeypatch):
    monkeypatch.setattr(writing, "MOST_BAND_ROWS", 100)
    url, seen = "s3://lab/rows.parquet/", []
    run(2, "two"), run(3, "three")
    dimpipe.export("two", url)
    old = read_shards(s3)

    def last_step(request):
        if request.method == "PUT" and request.key.endswith("shards"):
            seen.append(dict(s3.objects))
            return True
        return False

    s3.refuses = last_step
    with pytest.raises(PermissionError):
        dimpipe.export("three", url, overwrite=True)
    assert read_shards(s3) == old
    s3.refuses = lambda request: False
    s3.objects = {key: value for key, value in seen[0].items() if not key.endswith("lock")}
    with pytest.raises(pa.ArrowInvalid):  # as a killed run leaves it
        read_shards(s3)
    dimpipe.export("three", url, overwrite=True)
    assert read_shards(s3).shape == (400, old.num_columns + 1)


def test_workers_convert_and_export(s3, command):
    Path("site.yaml").write_text("local: {workers: 1}")
    assert command("convert", "x.npy", "s3://lab/x.zarr", "--cluster", "site.yaml").status == 0
    rows = dimpipe.read(str(run(2, data="s3://lab/x.zarr").path)).to_numpy()
    assert command("export", OUT, "s3://lab/r.parquet/", "--cluster", "site.yaml").status == 0
    assert_allclose(read_shards(s3).to_pandas().iloc[:, -2:], rows)


def test_columns_too_many_for_parquet_are_refused_before_any_pass(monkeypatch):
    np.save("wide.npy", np.random.default_rng(0).random((3, 100_000), np.float32))
    dimpipe.run({"input": "wide.npy", "steps": ["standardize"], "output": "wide"})
    monkeypatch.setattr(apply, "_transformed", lambda *_: pytest.fail("a pass was begun"))
    with pytest.raises(DimpipeError, match=r"100,000 Parquet columns needs .* --vector NAME"):
        dimpipe.apply("wide", "wide.npy", "a.parquet", {"memory": "400MB"})
