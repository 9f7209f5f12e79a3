"""`apply`, `export`, `convert` and `inspect`, on tables."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA

import dimpipe
from tests.processes import assert_inside_budget

X = np.random.default_rng(0).random((20, 3))
IDS = ["=1+1", "@sum", "-3", *(f"r{at}" for at in range(17))]
FRAME = pd.DataFrame(X, columns=["a", "=b", "c"]).assign(name=IDS, y=[0, 1] * 10)
SCORES = PCA(2).fit_transform(X)


@pytest.fixture
def result(command):
    FRAME.to_csv("x.csv", index=False)
    options = {"path": "x.csv", "id": "name", "target": "y", "missing_values": [-99]}
    steps = ["impute", {"pca": {"n_components": 2}}]
    return dimpipe.run({"input": options, "steps": steps, "output": "out"}).path


def test_apply_matches_columns_by_name_and_needs_no_target(command, result):
    FRAME.drop(columns="y").assign(extra=np.nan, more=5).iloc[:, ::-1].to_csv("new.csv", sep=";")
    assert command("apply", result, "new.csv", "new").status == 0
    rows = xarray.open_zarr("new/data.zarr")
    assert_allclose(rows.X, SCORES)
    assert rows.id.values.tolist() == IDS
    FRAME.drop(columns="c").to_csv("short.csv")
    assert 'columns of the model: "c"' in command("apply", result, "short.csv", "other").err


def test_apply_keeps_the_codes_of_training_and_imputes_a_column_that_is_all_gaps(command, result):
    FRAME[:1].assign(c=-99, y=np.nan).to_parquet("new.parquet")
    assert command("apply", result, "new.parquet", "rows.parquet").status == 0
    expected = PCA(2).fit(X).transform([[*X[0, :2], X[:, 2].mean()]])
    assert_allclose(pd.read_parquet("rows.parquet")[["pca0", "pca1"]], expected)
    assert sorted(os.listdir()) == ["new.parquet", "out", "rows.parquet", "x.csv"]
    assert "--overwrite" in command("apply", result, "new.parquet", "rows.parquet").err


def test_apply_writes_a_table_beside_its_model_but_never_over_it(command, result):
    command("apply", result, "x.csv", "new")
    assert command("apply", result, "x.csv", "out/rows.csv").status == 0
    assert_allclose(pd.read_csv("out/rows.csv")[["pca0", "pca1"]], SCORES)
    assert "Already done" in command("apply", result, "x.csv", "new").out
    inside = command("apply", result, "x.csv", "out/data.zarr/rows.csv", "--overwrite")
    assert "overlaps" in inside.err


def test_the_covariance_and_correlation_matrices_are_exported(command):
    FRAME.to_csv("x.csv", index=False)
    dimpipe.run({"input": "x.csv", "steps": ["covariance"], "output": "out"})
    numbers = FRAME.drop(columns="name")
    for what, expected in {"covariance": numbers.cov(), "correlation": numbers.corr()}.items():
        command("export", "out", f"{what}.parquet", "--what", what)
        found = pd.read_parquet(f"{what}.parquet").set_index("feature")
        assert_allclose(found.loc[expected.index, expected.columns], expected)


@pytest.mark.parametrize("file", ["rows.csv", "rows.tsv.gz", "rows.parquet", "rows.npy"])
def test_exported_rows_read_back(command, result, file, monkeypatch):
    monkeypatch.setattr("dimpipe.io.writing.MOST_BAND_ROWS", 3)
    assert command("export", result, file).status == 0
    data = dimpipe.read(file, **{} if file == "rows.npy" else {"target": "target"})
    assert_allclose(data.to_numpy(), SCORES)
    if file != "rows.npy":
        inert = IDS[:3] if file == "rows.parquet" else ["'=1+1", "'@sum", "-3"]
        assert data.ids[:3].tolist() == inert and data.target.tolist() == FRAME.y.tolist()


def test_export_writes_a_list_column_and_the_tables_of_the_model(command, result):
    command("export", result, "v.parquet", "--vector", "embedding")
    assert_allclose(np.stack(pd.read_parquet("v.parquet").embedding), SCORES)
    for what in ("loadings", "variance"):
        assert command("export", result, f"{what}.csv", "--what", what).status == 0
    loadings, oracle = pd.read_csv("loadings.csv", index_col="feature"), PCA(2).fit(X)
    assert loadings.index.tolist() == ["a", "'=b", "c"]
    assert_allclose(loadings.T, oracle.components_)
    assert_allclose(pd.read_csv("variance.csv").explained_variance, oracle.explained_variance_)
    command("export", result, "f.csv", "--what", "features", "--step", "impute")
    assert_allclose(pd.read_csv("f.csv").statistics, X.mean(axis=0))


def test_export_replaces_nothing_unasked(command, result):
    before = Path("x.csv").read_bytes()
    assert command("export", result, "x.csv").status == 2 and Path("x.csv").read_bytes() == before


def test_convert_keeps_names_labels_and_gaps(command):
    FRAME.assign(a=[np.nan, *X[1:, 0]]).to_csv("x.csv", index=False)
    settings = ["--set", "input.id=name", "--set", "input.target=y"]
    assert command("convert", "x.csv", "x.zarr", *settings).status == 0
    data = dimpipe.read("x.zarr", drop_incomplete_rows=True)
    assert_array_equal(data.to_numpy(), X[1:])
    assert data.ids.tolist() == IDS[1:] and data.columns.tolist() == ["a", "=b", "c"]
    assert command("convert", "x.csv", "x.zarr").status == 2
    assert command("convert", "x.csv", "x.zarr", "--overwrite").status == 0
    assert sorted(os.listdir()) == ["x.csv", "x.zarr"]


def test_convert_replaces_only_stores_that_it_wrote(command):
    np.save("x.npy", X)
    zarr.create_array("theirs.zarr", data=X)
    dimpipe.run({"input": "x.npy", "steps": ["pca"], "output": "out"})
    for store in ("theirs.zarr", "out/data.zarr"):
        printed = command("convert", "x.npy", store, "--overwrite")
        assert printed.status == 2 and "will not replace" in printed.err


def test_convert_keeps_sparse_data_sparse_and_images_in_shape(command):
    scipy.sparse.save_npz("x.npz", scipy.sparse.csc_array(values := X * (X > 0.6)))
    command("convert", "x.npz", "x.zarr")
    assert dimpipe.read("x.zarr").sparse
    assert_array_equal(dimpipe.read("x.zarr").to_numpy(), values)
    command("convert", "example:digits", "digits.zarr")
    assert dimpipe.read("digits.zarr").grid.shape == (8, 8)


def test_inspect_shows_each_columns_range(command):
    Path("x.csv").write_text("id,age,town\n1,34,Oslo\n2,-99,Rome\n3,,Oslo\n")
    printed = command("inspect", "x.csv").out
    assert "age  -99 to 34, 1 missing" in printed and '"town"' in printed


def test_many_numeric_ids_reach_the_result(command):
    pd.DataFrame({"id": range(70_000), "a": 0.5}).to_parquet("x.parquet")
    command("convert", "x.parquet", "x.zarr")
    assert_array_equal(dimpipe.read("x.zarr").ids, range(70_000))


@pytest.mark.parametrize("file", ["x.csv", "x.parquet"])
def test_long_ids_stay_outside_the_budget(file, tmp_path):
    rows, random = 1_000_000, np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 9, (rows, 3)), columns=["a", "b", "c"])
    frame["id"] = "a-long-name-" * 6 + frame.index.astype(str)
    frame["y"] = np.where(frame.a > 4, "high", "low")
    (frame.to_csv if file == "x.csv" else frame.to_parquet)(tmp_path / file, index=False)
    job = {"input": {"path": file, "target": "y"}, "steps": ["pca"], "memory": "480MB"}
    assert_inside_budget(tmp_path, job)
    assert dimpipe.read(tmp_path / "out/data.zarr").ids[-1] == frame.id.iloc[-1]


def test_applying_to_a_text_file_stays_inside_the_budget(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((400_000, 30)))
    job = {"input": tmp_path / "x.npy", "steps": ["standardize"]}
    dimpipe.run(job | {"output": {"path": tmp_path / "out", "rows": False}})
    script = (
        "import dimpipe, dimpipe.job.resources as resources\n"
        "dimpipe.apply('out', 'x.npy', 'new.csv', {'memory': '400MB'})\n"
        "print(resources.peak_memory())"
    )
    peak = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert int(peak) <= 400e6
