"""Inputs at URLs are read where they lie, in few requests that overlap."""

import pickle

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.io import netcdf_file

import dimpipe
from benchmarks.object_store import SECRET
from dimpipe import DimpipeError
from dimpipe.io import remote
from dimpipe.io.arrays import netcdf
from dimpipe.io.parquet import source as parquet_source
from tests.oracles import store

X = np.random.default_rng(0).normal(size=(40_000, 16))
CALLS = np.random.default_rng(0).integers(0, 3, (40, 300)).astype(float)


def table(x):
    return pa.table({f"x{at}": column for at, column in enumerate(x.T)})


def hdf5(path, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, **layout)


def classic(path, records):
    with netcdf_file(path, "w") as file:
        file.createDimension("row", None if records else len(X))
        file.createDimension("column", 16)
        file.createVariable("row", "i4", ("row",))[:] = np.arange(len(X))
        file.createVariable("X", "f8", ("row", "column"))[:] = X


def h5ad(path):
    import anndata

    anndata.AnnData(scipy.sparse.csr_matrix(X)).write_h5ad(path)


def lists(path, x=X, **options):
    column = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    pq.write_table(pa.table({"e": column}), path, **options)


WRITERS = {
    "x.npy": lambda path: np.save(path, X),
    "columns.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "x.parquet": lambda path: pq.write_table(table(X), path, row_group_size=3000),
    "lists.parquet": lambda path: lists(path, row_group_size=3000),
    "x.h5": hdf5,
    "gzip.h5": lambda path: hdf5(path, chunks=(3000, 16), compression=1),
    "columns.h5": lambda path: hdf5(path, chunks=(7000, 3)),
    "lzf.h5": lambda path: hdf5(path, chunks=(500, 8), compression="lzf"),
    "x.nc": lambda path: classic(path, records=False),
    "records.nc": lambda path: classic(path, records=True),
    "x.h5ad": h5ad,
    "x.zarr": lambda path: store(path, X, (1000, 8), shards=(4000, 16)),
}


@pytest.fixture
def no_copies(monkeypatch):
    monkeypatch.setattr(remote, "copied", lambda urls: pytest.fail(f"{urls} were copied"))


def dense(values):
    return values.toarray() if scipy.sparse.issparse(values) else values


def gets(s3, name=""):
    return [one for one in s3.log if one.method == "GET" and name in one.key]


@pytest.mark.parametrize("name", WRITERS)
def test_opening_fetches_little_and_a_pass_gives_the_values(name, s3, tmp_path, no_copies):
    WRITERS[name](tmp_path / name)
    data = dimpipe.read(s3.upload(tmp_path / name))
    if name not in ("records.nc", "x.h5ad"):  # their labels lie all through the file
        assert sum(one.sent for one in gets(s3)) < X.nbytes / 3
    assert_array_equal(dense(data.to_numpy()), X)


def test_genotypes_and_images_are_not_copied(s3, tmp_path, no_copies):
    from bed_reader import to_bed

    (tmp_path / "g").mkdir()
    to_bed(tmp_path / "g/x.bed", CALLS)
    assert_array_equal(dimpipe.read(s3.upload(tmp_path / "g") + "/x.bed").to_numpy(), CALLS)
    pixels = np.arange(4 * 9, dtype=np.uint8).reshape(4, 3, 3)
    for at, label in enumerate(["cat", "cat", "dog", "dog"]):
        (tmp_path / "pets" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[at]).save(tmp_path / f"pets/{label}/{at}.png")
    url = s3.upload(tmp_path / "pets")
    for data in map(dimpipe.read, (url, f"{url}/*/*.png")):
        assert_array_equal(data.to_numpy(), pixels.reshape(4, 9))
        assert data.ids.tolist() == ["cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png"]


def test_a_plan_fetches_one_of_many_images(s3, tmp_path):
    Image.new("L", (3, 3)).save(tmp_path / "0.png")
    for at in range(100):
        s3.put(f"pets/{at}.png", (tmp_path / "0.png").read_bytes())
    dimpipe.plan({"input": "s3://lab/pets", "steps": ["pca"], "output": str(tmp_path / "out")})
    assert len(gets(s3, ".png")) == 1


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_text_is_not_copied(name, s3, tmp_path, no_copies):
    (tmp_path / "d").mkdir()
    for part in "abc":
        table(X[:3000]).to_pandas().to_csv(tmp_path / f"d/{part}{name}", index=False)
    url = s3.upload(tmp_path / "d")
    assert_allclose(dimpipe.read(f"{url}/a{name}").to_numpy(), X[:3000])
    assert_allclose(dimpipe.read(url).to_numpy(), np.tile(X[:3000], (3, 1)))


def test_a_web_server_that_serves_ranges_is_read_in_place(s3, tmp_path, no_copies):
    np.save(tmp_path / "x.npy", X)
    s3.upload(tmp_path / "x.npy")
    assert_array_equal(dimpipe.read(f"{s3.url}/lab/x.npy").to_numpy(), X)


def test_a_classic_header_may_be_longer_than_the_first_fetch(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf, "_HEADER_LENGTHS", (24, 64, 100, 1000))
    classic(tmp_path / "x.nc", records=False)
    assert_array_equal(dimpipe.read(s3.upload(tmp_path / "x.nc")).to_numpy(), X)


@pytest.mark.parametrize("name", ["linked", "through", "virtual"])
def test_values_in_another_hdf5_file_are_refused_and_not_made_up(name, s3, tmp_path):
    hdf5(tmp_path / "other.h5")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["X"], file["linked"] = np.ones((3, 3)), h5py.ExternalLink("other.h5", "X")
        file["top"], file["through"] = h5py.ExternalLink("other.h5", "/"), h5py.SoftLink("/top/X")
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource("other.h5", "X", X.shape)
        file.create_virtual_dataset("virtual", layout)
    with pytest.raises(DimpipeError, match="Copy the files to a disk"):
        dimpipe.read(s3.upload(tmp_path / "x.h5"), array=name)


def parts(path):
    path.mkdir()
    for at, rows in enumerate(np.split(X, np.arange(1, 40) * 1000 + np.arange(1, 40) % 3 * 100)):
        pq.write_table(table(rows), path / f"{at}.parquet")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.zarr", lambda path: store(path, X, (1000, 16))),
        ("shards.zarr", lambda path: store(path, X, (1000, 16), shards=(2000, 16))),
        ("x.parquet", lambda path: pq.write_table(table(X), path, row_group_size=1000)),
        ("parts", parts),
    ],
)
def test_a_pass_makes_a_request_for_each_part_and_many_at_once(
    name, write, s3, tmp_path, small_blocks
):
    write(tmp_path / name)
    data = dimpipe.read(s3.upload(tmp_path / name))
    s3.log.clear()
    s3.delay = 0.1
    with dimpipe.settings(threads=1):
        fitted = dimpipe.Covariance().fit(data)
    assert_allclose(fitted.covariance_, np.cov(X, rowvar=False), atol=1e-12)
    assert len(s3.log) <= 1.1 * 40
    assert max(one.at_once for one in s3.log) >= 8


@pytest.mark.parametrize(
    ("name", "write"),
    [("parts", parts), ("x.zarr", lambda path: store(path, X, (500, 16), shards=(1000, 16)))],
)
def test_files_and_shard_indexes_are_opened_side_by_side(name, write, s3, tmp_path):
    write(tmp_path / name)
    s3.delay = 0.05
    dimpipe.read(s3.upload(tmp_path / name))
    assert max(one.at_once for one in gets(s3)) >= 8


@pytest.mark.parametrize("name", ["x.zarr", "x.parquet", "gzip.h5"])
def test_configured_credentials_are_not_pickled(name, s3, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "configured", "secret": SECRET})
    WRITERS[name](tmp_path / name)
    sent = pickle.dumps(dimpipe.read(s3.upload(tmp_path / name)).source)
    assert SECRET.encode() not in sent
    assert_array_equal(dimpipe.Dataset(pickle.loads(sent)).to_numpy(), X)


def test_a_file_that_is_cut_short_during_a_run_is_named(s3, tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = dimpipe.read(s3.upload(tmp_path / "x.npy"))
    s3.put("x.npy", s3.objects["x.npy"][:-8])
    with pytest.raises(OSError, match=r"changed while it was being read.*s3://lab/x.npy"):
        data.to_numpy()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_row_group_of_lists_is_read_in_batches_once_for_each_thread(
    threads, s3, tmp_path, monkeypatch, small_blocks
):
    monkeypatch.setattr(parquet_source, "_LONG_GROUP_BYTES", 0)
    monkeypatch.setattr(parquet_source, "BATCH_BYTES", 700 * 16 * 8)
    lists(tmp_path / "x.parquet", row_group_size=25_000, use_dictionary=False)
    data = dimpipe.read(s3.upload(tmp_path / "x.parquet"))
    assert data.source.chunk_shape == (700, 16)
    s3.log.clear()
    with dimpipe.settings(threads=threads):
        assert_array_equal(data.to_numpy(), X)
    assert sum(one.sent for one in s3.log) < 1.2 * threads * len(s3.objects["x.parquet"])
