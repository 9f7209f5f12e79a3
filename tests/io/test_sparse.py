import gzip
import io
import subprocess
import sys

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.arrays.core import Workspace
from dimpipe.io import request
from dimpipe.io.sparse import market, sorting
from dimpipe.storage.source import Tile

_random = np.random.default_rng(0)
X = _random.integers(1, 9, (40, 12)) * (_random.random((40, 12)) < 0.3) * 1.0
X[[0, 7, 39]] = 0
GENES, CELLS = [f"g{at}" for at in range(12)], [f"c{at}" for at in range(40)]


@pytest.fixture(autouse=True)
def many_runs_on_disk(monkeypatch):
    monkeypatch.setattr(sorting, "ENTRIES_AT_ONCE", 16)
    monkeypatch.setattr(market, "PIECE_BYTES", 100)
    monkeypatch.setattr(request, "MOST_UNSPILLED_BYTES", 64)


def save_anndata(path, matrix):
    root = zarr.create_group(path) if path.suffix == ".zarr" else h5py.File(path, "w")

    def put(key, values):
        values = np.asarray(values)
        if isinstance(root, h5py.File):
            root[key] = values.astype(object) if values.dtype.kind == "U" else values
        else:
            kind = str if values.dtype.kind == "U" else values.dtype
            root.create_array(key, shape=values.shape, dtype=kind)[...] = values

    if isinstance(matrix, np.ndarray):
        put("X", matrix)
    else:
        for part in ("data", "indices", "indptr"):
            put(f"X/{part}", getattr(matrix, part))
        root["X"].attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": X.shape})
    put("obs/_index", CELLS)
    put("obs/kind/codes", np.arange(40) % 2)
    put("obs/kind/categories", ["B", "T"])
    root["obs/kind"].attrs["encoding-type"] = "categorical"
    put("var/_index", GENES)
    put("var/highly_variable", np.arange(12) % 3 == 0)
    put("layers/other", X + 1)
    if isinstance(root, h5py.File):
        root.close()


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr"])
@pytest.mark.parametrize("layout", [scipy.sparse.csr_array, scipy.sparse.csc_array, np.asarray])
def test_anndata_comes_with_its_names_categories_and_masks(name, layout, tmp_path):
    save_anndata(tmp_path / name, layout(X))
    data = dimpipe.read(tmp_path / name, target="kind", columns="var/highly_variable")
    assert_array_equal(data.to_numpy(), X[:, ::3])
    assert data.sparse == (layout is not np.asarray)
    assert (data.ids.tolist(), data.columns.tolist()) == (CELLS, GENES[::3])
    assert data.target.tolist() == ["B", "T"] * 20
    assert dimpipe.read(tmp_path / name, array="layers/other").columns.tolist() == GENES


WRITERS = {
    "csr.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(X)),
    "csc.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csc_array(X), False),
    "coo.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.coo_array(X)),
    "x.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.csc_array(X), comment="counts"),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, X),
    "x.mat": lambda path: scipy.io.savemat(path, {"X": scipy.sparse.csc_array(X)}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_sparse_file_reads_either_way_round(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_array_equal(dimpipe.read(tmp_path / name).to_numpy(), X)
    assert_array_equal(dimpipe.read(tmp_path / name, transpose=True).to_numpy(), X.T)


@pytest.mark.parametrize("order", ["ascending", "descending in a row", "repeated"])
def test_entries_that_come_by_rows_need_not_be_sorted_or_tidy(tmp_path, order):
    rows, columns = np.nonzero(X[:, ::-1] if "descending" in order else X)
    columns = 11 - columns if "descending" in order else columns
    copies = 1 + (order == "repeated")
    lines = [
        f"{r + 1} {c + 1} {X[r, c] / copies}\n" * copies for r, c in zip(rows, columns, strict=True)
    ]
    head = f"%%MatrixMarket matrix coordinate real general\n40 12 {copies * len(lines)}\n"
    (tmp_path / "x.mtx").write_text(head + "".join(lines[:50]) + " \n" * 150 + "".join(lines[50:]))
    assert_array_equal(dimpipe.read(tmp_path / "x.mtx").to_numpy(), X)


def test_a_symmetric_matrix_gets_its_other_half(tmp_path):
    scipy.io.mmwrite(tmp_path / "x.mtx", scipy.sparse.coo_array(X.T @ X), symmetry="symmetric")
    assert_array_equal(dimpipe.read(tmp_path / "x.mtx").to_numpy(), X.T @ X)


def test_10x_folders_stack_by_gene_id(tmp_path):
    for sample, order in (("s1", np.arange(12)), ("s2", np.arange(12)[::-1])):
        (folder := tmp_path / sample).mkdir()
        scipy.io.mmwrite(text := io.BytesIO(), scipy.sparse.coo_array(X[:, order].T.astype(int)))
        features = "".join(f"{GENES[at]}\tname\tGene Expression\n" for at in order)
        (folder / "matrix.mtx.gz").write_bytes(gzip.compress(text.getvalue()))
        (folder / "features.tsv.gz").write_bytes(gzip.compress(features.encode()))
        (folder / "barcodes.tsv").write_text("\n".join(CELLS))
    data = dimpipe.read(tmp_path / "s*")
    assert data.sparse and data.columns.tolist() == GENES and data.ids.tolist() == CELLS * 2
    assert_array_equal(data.to_numpy(), np.vstack([X, X]))


def save_parts(path, data, indices, indptr, width):
    shape = (len(indptr) - 1, width)
    np.savez(path, format="csr", shape=shape, data=data, indices=indices, indptr=indptr)
    return path


@pytest.mark.parametrize(
    ("indices", "indptr"),
    [([0, 3], [0, 1, 2]), ([0, -1], [0, 1, 2]), ([0, 1], [0, 2, 1]), ([0, 1], [0, 1, 5])],
)
@pytest.mark.parametrize("transpose", [False, True])
def test_indices_that_lead_outside_are_refused(indices, indptr, transpose, tmp_path):
    path = save_parts(tmp_path / "x.npz", [1.0, 2.0], indices, indptr, 3)
    with pytest.raises(DimpipeError, match="not a valid sparse matrix"):
        dimpipe.Standardize().fit(dimpipe.read(path, transpose=transpose))


def test_repeated_and_unsorted_entries_add_up(tmp_path):
    path = save_parts(tmp_path / "x.npz", [1.0, 2, 4, 8], [1, 0, 1, 0], [0, 3, 4], 2)
    assert_array_equal(dimpipe.Standardize().fit(dimpipe.read(path)).var_, [18, 12.5])


@pytest.mark.parametrize("rows", [1, 10, 50, 1000])
def test_a_tile_is_costed_by_the_fullest_rows(rows, tmp_path):
    skewed = scipy.sparse.lil_array((1000, 2000))
    skewed[495:505] = 1
    scipy.sparse.save_npz(tmp_path / "x.npz", skewed.tocsr())
    source = dimpipe.read(tmp_path / "x.npz").source
    top = max(500 - rows // 2, 0)
    tile = source.read(Tile(slice(top, top + rows), slice(0, 2000)), Workspace())
    assert source.tile_bytes(rows, 2000) >= tile.data.nbytes + tile.indices.nbytes


@pytest.mark.parametrize("genes", ["features/id", "genes"])
def test_either_version_of_10x_hdf5_names_its_genes(tmp_path, genes):
    x = scipy.sparse.csr_array(X)
    parts = {"data": x.data, "indices": x.indices, "indptr": x.indptr, "shape": X.shape[::-1]}
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for key, values in (parts | {genes: GENES, "barcodes": CELLS}).items():
            file[f"matrix/{key}"] = values
    assert dimpipe.read(tmp_path / "x.h5").columns.tolist() == GENES


def test_anndata_before_version_0_7_keeps_its_names(tmp_path):
    x, path = scipy.sparse.csr_array(X), tmp_path / "x.h5ad"
    genes = np.rec.fromarrays([np.array(GENES, "S"), np.arange(12) < 3], names="index,chosen")
    cells = [(cell, at % 2) for at, cell in enumerate(CELLS)]
    # In a process that has run other tests, h5py 3.12 can fail to write records that hold text.
    records = f"numpy.array({cells}, [('index', h5py.string_dtype()), ('kind', 'i1')])"
    script = f"import sys, h5py, numpy\nwith h5py.File(sys.argv[1], 'w') as f: f['obs'] = {records}"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    with h5py.File(path, "a") as file:
        for part in ("data", "indices", "indptr"):
            file[f"X/{part}"] = getattr(x, part)
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=X.shape)
        file["var"], file["raw.var"], file["raw.X"] = genes, genes[::-1], X[:, ::-1]
        file["obsm"] = np.array([(row,) for row in X[:, :2]], [("X_pca", "f8", 2)])
        file["uns/kind_categories"] = np.array([b"B", b"T"])
    data = dimpipe.read(path, target="kind", columns="var/chosen")
    assert_array_equal(data.to_numpy(), X[:, :3])
    assert (data.ids.tolist(), data.columns.tolist()) == (CELLS, GENES[:3])
    assert data.target.tolist() == ["B", "T"] * 20
    assert dimpipe.read(path, array="raw.X").columns.tolist() == GENES[::-1]
    assert_array_equal(dimpipe.read(path, array="obsm/X_pca").to_numpy(), X[:, :2])
