"""Shards, types, sparse files and the budget, in `export` and `apply`."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe.io.writers import Writer

X = np.random.default_rng(0).random((50, 4))
SCORES = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)


@pytest.fixture
def result(command):
    pd.DataFrame(X, columns=list("abcd")).assign(id=range(50)).to_parquet("x.parquet")
    return dimpipe.run({"input": "x.parquet", "steps": ["standardize"], "output": "out"}).path


@pytest.mark.parametrize("verb", [["export", "out"], ["apply", "out", "x.parquet"]])
def test_shards_hold_the_rows_in_order(command, result, verb, monkeypatch):
    monkeypatch.setattr("dimpipe.io.writing.MOST_BAND_ROWS", 2)
    monkeypatch.setattr("dimpipe.io.parquet.writer.SHARD_BYTES", 520)
    assert command(*verb, "rows.parquet/", "--vector", "v", "--dtype", "float16").status == 0
    assert len(list(Path("rows.parquet").glob("part-*.parquet"))) == 13
    found = pq.read_table("rows.parquet")
    assert found.schema.field("v").type.value_type == "halffloat"
    assert found["id"].to_pylist() == list(range(50))
    assert_array_equal(np.stack(found["v"].to_numpy()), SCORES.astype(np.float16))
    assert command(*verb, "rows.parquet/", "--overwrite").status == 0
    assert_allclose(dimpipe.read("rows.parquet").to_numpy(), SCORES)
    assert sorted(os.listdir()) == ["out", "rows.parquet", "x.parquet"]


def test_a_folder_with_anything_but_our_shards_is_never_replaced(command, result):
    command("export", result, "rows.parquet/")
    Path("rows.parquet/part-00007.parquet").write_text("someone else's")
    assert "will not replace" in command("export", result, "rows.parquet/", "--overwrite").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["rows.csv", "--vector", "v"], "only for .parquet"),
        (["rows.npy", "--dtype", "int8"], "one of float16"),
        (["rows.npz"], "these are dense"),
        (["rows.csv", "--step", "pca"], 'no rows of "pca"'),
    ],
)
def test_what_a_format_cannot_do_is_refused(command, result, arguments, words):
    assert words in command("export", result, *arguments).err
    assert sorted(os.listdir()) == ["out", "x.parquet"]


def test_a_value_too_large_for_the_dtype_is_refused(command):
    np.save("x.npy", X * 1e6)
    dimpipe.run({"input": "x.npy", "steps": ["pca"], "output": "out"})
    assert "too large for float16" in command("export", "out", "x.csv", "--dtype", "float16").err


def test_sparse_rows_are_exported_as_scipy_saves_them(command, monkeypatch):
    monkeypatch.setattr("dimpipe.io.arrays.numpy_writer.BAND_BYTES", 100)
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(counts := np.floor(1.5 * X)))
    dimpipe.run({"input": "x.npz", "steps": ["log1p"], "output": "out"})
    assert dimpipe.export("out", "rows.npz") == X.shape
    found = scipy.sparse.load_npz("rows.npz")
    assert isinstance(found, scipy.sparse.csr_array)
    assert_allclose(found.toarray(), np.log1p(counts))


def test_more_parquet_columns_than_the_budget_can_describe_are_refused(command):
    np.save("x.npy", x := np.random.default_rng(0).random((3, 100_000)))
    dimpipe.run({"input": "x.npy", "steps": ["log1p"], "output": "out"})
    with dimpipe.settings(memory="400MB"):
        with pytest.raises(dimpipe.DimpipeError, match=r"100,000 Parquet columns.*--vector"):
            dimpipe.export("out", "rows.parquet")
        dimpipe.export("out", "rows.parquet", vector="v")
    assert_allclose(np.stack(pd.read_parquet("rows.parquet").v), np.log1p(x))


def test_apply_to_a_file_counts_the_export_in_its_memory(result, monkeypatch):
    written, write = [], Writer.write

    def noting(*call):
        written.append(write(*call))
        return written[-1]

    monkeypatch.setattr(Writer, "write", noting)
    monkeypatch.setattr("dimpipe.job.context.peak_memory", lambda: len(written))
    assert dimpipe.apply(result, "x.parquet", "rows.csv").manifest["peak_memory"] == 1
