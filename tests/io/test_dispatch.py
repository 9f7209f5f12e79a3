"""Stacking files, joining labels, and files that are not what their names say."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import dimpipe
from dimpipe import DimpipeError
from dimpipe.storage.labels import StoredLabels

X = np.random.default_rng(0).random((30, 3))
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(id=[f"r{at}" for at in range(30)])


def test_files_stack_in_natural_order_with_columns_by_name(tmp_path, small_blocks, cluster):
    FRAME[:10].assign(note="x").to_csv(tmp_path / "part1.csv", index=False)
    FRAME[10:20].iloc[:, ::-1].assign(note="").to_csv(tmp_path / "part2.csv", index=False)
    FRAME[20:].to_parquet(tmp_path / "part10.parquet")
    data = dimpipe.read(tmp_path / "part*")
    assert_array_equal(data.to_numpy(), X)
    assert data.ids.tolist() == FRAME.id.tolist()
    with cluster.as_current():
        assert_allclose(dimpipe.Covariance().fit(data).covariance_, np.cov(X.T))
    listed = [tmp_path / "part1.csv", tmp_path / "part2.csv"]
    assert_array_equal(
        dimpipe.read(listed, columns={"from": "a", "to": "b"}).to_numpy(), X[:20, :2]
    )


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (FRAME.drop(columns="b"), r'2\.csv lacks 1 of the 3 columns of .*1\.csv: "b"'),
        (FRAME.assign(d=1), r'2\.csv has columns that .*1\.csv lacks: "d"'),
        (FRAME.assign(b=FRAME.b.where(FRAME.index != 4)), r'2\.csv, line 6, column "b"'),
    ],
)
def test_the_file_that_differs_is_named(other, complaint, tmp_path):
    FRAME.to_csv(tmp_path / "1.csv", index=False)
    other.to_csv(tmp_path / "2.csv", index=False)
    with pytest.raises(DimpipeError, match=complaint):
        dimpipe.read(tmp_path).to_numpy()


def test_a_target_from_another_file_is_joined_by_id(tmp_path):
    FRAME.to_csv(data := tmp_path / "x.csv", index=False)
    labels = pd.DataFrame({"name": FRAME.id, "y": np.arange(30), "z": "k"})[::-1]
    target = {"path": tmp_path / "y.csv", "column": "y", "id": "name"}
    labels.to_csv(target["path"], index=False)
    assert_array_equal(dimpipe.read(data, target=target).target, np.arange(30))
    labels[["name", "y"]].to_csv(target["path"], index=False)
    assert_array_equal(dimpipe.read(data, groups={"path": target["path"]}).groups, np.arange(30))
    for rows, complaint in [
        (labels[1:], 'line 31: the id "r29" is not in'),
        (pd.concat([labels, labels[:1]]), '"r29" is on several rows'),
    ]:
        rows.to_csv(target["path"], index=False)
        with pytest.raises(DimpipeError, match=complaint):
            dimpipe.read(data, target=target)


@pytest.mark.parametrize("file", ["y.npy", "y.txt", "words.txt"])
def test_position_is_used_when_there_are_no_ids(file, tmp_path):
    y = np.array(["cat", "dog"] * 15) if file == "words.txt" else np.arange(30) % 4
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "short.npy", X[1:])
    np.save(tmp_path / file, y) if file == "y.npy" else np.savetxt(tmp_path / file, y, "%s")
    data = dimpipe.read(tmp_path / "x.npy", target={"path": tmp_path / file})
    assert data.target.tolist() == y.tolist() and "by position" in data.notices[0]
    with pytest.raises(DimpipeError, match="has 30 values for the 29 rows"):
        dimpipe.read(tmp_path / "short.npy", target={"path": tmp_path / file})


@given(st.integers(0, 99))
def test_ids_on_disk_are_indexed_as_an_array_is(seed):
    random, values = np.random.default_rng(seed), np.arange(150_000)
    stored = StoredLabels(lambda start, stop: np.arange(start, stop), len(values))
    for _ in range(2):
        mask = random.random(len(values)) < 0.8
        values, stored = values[mask], stored[mask]
        for index in (random.integers(len(values), size=5), slice(60_000, 70_000), -1):
            assert_array_equal(stored[index], values[index])


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["X"] = X


WRITERS = {
    "x.csv.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_csv().encode())),
    "x.csv": lambda path: FRAME.assign(last=1).to_csv(path),
    "x.parquet": lambda path: FRAME.to_parquet(path),
    "x.xlsx": lambda path: FRAME.to_excel(path),
    "x.npy": lambda path: np.save(path, X),
    "x.npz": lambda path: np.savez(path, X),
    "x.mat": lambda path: scipy.io.savemat(path, {"X": X}),
    "packed.mat": lambda path: scipy.io.savemat(path, {"X": X}, do_compression=True),
    "x.h5ad": save_hdf5,
    "x.nc": lambda path: xarray.DataArray(X).to_netcdf(path, engine="scipy"),
    "x.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(X)),
    "x.png": lambda path: Image.fromarray((255 * X).astype("u1")).save(path),
}


@pytest.mark.parametrize("harm", ["empty", "truncated", "misnamed"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_harmed_file_gets_one_paragraph_and_leaves_no_result(name, harm, command):
    WRITERS[name](path := Path(name))
    WRITERS[other := "x.npy" if name == "x.parquet" else "x.parquet"](Path(other))
    whole = path.read_bytes()
    contents = {"empty": b"", "truncated": whole[: len(whole) // 2]}
    path.write_bytes(contents.get(harm, Path(other).read_bytes()))
    Path("job.yaml").write_text(json.dumps({"input": name, "steps": ["svd"], "output": "out"}))
    printed = command("run", "job.yaml")
    assert printed.status == 2 and printed.err.startswith(name) and printed.err.count("\n") == 1
    assert not Path("out").exists()


def test_a_zarr_job_imports_no_library_of_another_format(tmp_path):
    script = """
import sys, dimpipe, numpy, zarr
zarr.save_array("x.zarr", numpy.random.default_rng(0).random((50, 4)))
dimpipe.run({"input": "x.zarr", "steps": ["standardize", "pca"], "output": "result"})
others = "PIL anndata arff cftime deltalake h5py imagecodecs pandas pyarrow tifffile xarray"
assert not (loaded := sys.modules.keys() & others.split()), loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
