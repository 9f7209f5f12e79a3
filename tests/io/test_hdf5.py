import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError

X = np.random.default_rng(0).normal(size=(60, 20))


def save(path, **members):
    with h5py.File(path, "w") as file:
        for key, value in members.items():
            file[key] = value
    return path


def test_a_new_worker_loads_the_filters_that_it_needs(tmp_path):
    hdf5plugin.register(force=True)  # netCDF4 brings filters that cannot write for h5py
    filters = {"zstd": hdf5plugin.Zstd(), "blosc": hdf5plugin.Blosc(), "lz4": hdf5plugin.LZ4()}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for key, options in filters.items():
            file.create_dataset(key, data=X.round(), chunks=(30, 20), **options)
    sources = [dimpipe.read(tmp_path / "x.h5", array=key).source for key in filters]
    np.save(tmp_path / "sources.npy", np.array(sources, object))
    script = """
import sys, numpy
from dimpipe.storage.source import first_rows
sources = numpy.load("sources.npy", allow_pickle=True)
assert "hdf5plugin" not in sys.modules
numpy.save("rows.npy", [first_rows(source) for source in sources])
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    rows = np.load(tmp_path / "rows.npy")
    assert_array_equal(rows, [X.round()[: rows.shape[1]]] * 3)


def test_an_unknown_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("X", X.shape, "f8", compression=400, allow_unknown_filter=True)
    with pytest.raises(DimpipeError, match="filter 400, which is not installed"):
        dimpipe.read(tmp_path / "x.h5")


@pytest.mark.parametrize("chunks", [None, (7, 7)])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_this_process_has_open_is_read_as_it_stands(tmp_path, mode, chunks):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("X", data=X, chunks=chunks)
    with h5py.File(tmp_path / "x.h5", mode) as file:
        dataset = file["X"]
        if mode == "r+":
            dataset[3] = 7
        assert_array_equal(dimpipe.read(tmp_path / "x.h5").to_numpy(), dataset[...])


def test_links_are_followed_and_what_they_share_counts_once(tmp_path):
    save(tmp_path / "part.h5", data=X)
    outside = h5py.ExternalLink("part.h5", "data")
    path = save(tmp_path / "x.h5", **{"entry/data": outside, "again": outside})
    with h5py.File(path, "a") as file:
        file["soft"], file["entry/loop"] = h5py.SoftLink("/entry/data"), h5py.SoftLink("/entry")
        file["hard"], file["entry/top"] = file["entry"], file["/"]
    for key in (None, "entry/data", "soft", "hard/data"):
        assert_array_equal(dimpipe.read(path, array=key).to_numpy(), X)


def test_a_mask_is_not_taken_for_the_data_behind_a_link(tmp_path):
    part = save(tmp_path / "part.h5", data=X)
    path = save(tmp_path / "x.h5", data=h5py.ExternalLink("part.h5", "data"), mask=np.eye(3))
    with pytest.raises(DimpipeError, match=r"data \(60, 20\), mask \(3, 3\)"):
        dimpipe.read(path)
    part.unlink()
    with pytest.raises(DimpipeError, match=r'link to "data" in part\.h5.*mask \(3, 3\)'):
        dimpipe.read(path)
    assert_array_equal(dimpipe.read(path, array="mask").to_numpy(), np.eye(3))


def save_virtual(folder):
    layout = h5py.VirtualLayout((120, 20), "f8")
    for at in (0, 1):
        save(folder / f"{at}.h5", part=X + at)
        layout[60 * at : 60 * at + 60] = h5py.VirtualSource(f"{at}.h5", "part", X.shape)
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    return folder / "x.h5"


def test_a_virtual_dataset_needs_all_its_parts(tmp_path):
    path = save_virtual(tmp_path)
    assert_array_equal(dimpipe.read(path).to_numpy(), np.vstack([X, X + 1]))
    for spoil in (lambda part: save(part, other=X), lambda part: part.unlink()):
        spoil(tmp_path / "1.h5")
        with pytest.raises(DimpipeError, match=r"1\.h5, which is not there"):
            dimpipe.read(path)


def test_a_block_of_a_pandas_store_is_not_taken_for_the_frame(tmp_path):
    path = save(tmp_path / "x.h5", **{"df/block0_values": X, "df/block1_values": X[:, :1]})
    with h5py.File(path, "a") as file:
        file["df"].attrs["pandas_type"] = np.bytes_("frame")
    for key in (None, "df", "df/block0_values"):
        with pytest.raises(DimpipeError, match=r"a pandas store.*read_hdf"):
            dimpipe.read(path, array=key)


def test_unwritten_gzip_chunks_read_as_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset(
            "x", (300, 250), float, chunks=(100, 100), compression=1, fillvalue=7
        )
        x[100:200, :100] = 1
        expected = x[150:270]
    assert_array_equal(dimpipe.read(tmp_path / "x.h5").source.read_rows(slice(150, 270)), expected)


def test_hdf4_is_not_called_damaged(tmp_path):
    (tmp_path / "x.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(200))
    with pytest.raises(DimpipeError, match="h4toh5"):
        dimpipe.read(tmp_path / "x.hdf")


def test_a_result_is_out_of_date_once_a_part_of_its_input_changes(tmp_path):
    job = {"input": save_virtual(tmp_path), "steps": ["pca"], "output": tmp_path / "out"}
    dimpipe.run(job)
    save(tmp_path / "1.h5", part=50 * X, more=[1])
    with pytest.raises(DimpipeError, match="overwrite"):
        dimpipe.run(job)
