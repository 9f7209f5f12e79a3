import gzip
import warnings
from functools import partial

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError

COUNTS = np.random.default_rng(0).poisson(0.7, (40, 12))
CELLS, IDS = [f"c{at}" for at in range(40)], [f"ENSG{at}" for at in range(12)]
SYMBOLS = ["MT-CO1", "A", "A", *"BCDEFG", "CD3", "CD4", "CD8"]
GENES = ["Gene Expression"] * 12


def save_sample(folder, prefix="", counts=COUNTS, types=GENES):
    folder.mkdir(exist_ok=True)
    with gzip.open(folder / f"{prefix}matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_array(counts.T))
    with gzip.open(folder / f"{prefix}features.tsv.gz", "wt") as file:
        file.writelines("\t".join(row) + "\n" for row in zip(IDS, SYMBOLS, types, strict=True))
    with gzip.open(folder / f"{prefix}barcodes.tsv.gz", "wt") as file:
        file.writelines(f"{cell}\n" for cell in CELLS[: len(counts)])
    return folder


def test_files_of_macos_and_unpacked_copies_are_passed_over(tmp_path):
    for file in list(save_sample(tmp_path).iterdir()):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7" + bytes(170))
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
    assert_array_equal(dimpipe.read(tmp_path).to_numpy(), COUNTS)


def test_a_pattern_may_match_the_three_files_of_a_sample(tmp_path):
    save_sample(tmp_path, "GSM1_")
    save_sample(tmp_path, "GSM2_", COUNTS + 1)
    assert_array_equal(dimpipe.read(tmp_path / "GSM2*").to_numpy(), COUNTS + 1)
    assert_array_equal(dimpipe.read(tmp_path / "*").to_numpy(), np.vstack([COUNTS, COUNTS + 1]))


@pytest.mark.parametrize("shared_features", [False, True])
def test_the_samples_in_a_folder_from_geo_are_stacked(tmp_path, shared_features):
    save_sample(tmp_path, "GSM10_", COUNTS[:7] + 1)
    save_sample(tmp_path, "GSM9_")
    if shared_features:
        (tmp_path / "GSM9_features.tsv.gz").rename(tmp_path / "GSE1_features.tsv.gz")
        (tmp_path / "GSM10_features.tsv.gz").unlink()
    for path in (tmp_path, tmp_path / "*.mtx.gz"):
        data = dimpipe.read(path)
        assert_array_equal(data.to_numpy(), np.vstack([COUNTS, COUNTS[:7] + 1]))
        assert (data.ids.tolist(), data.columns.tolist()) == (CELLS + CELLS[:7], IDS)
    assert_array_equal(dimpipe.read(tmp_path / "GSM9_matrix.mtx.gz").to_numpy(), COUNTS)


@pytest.mark.parametrize("role", ["barcodes", "features"])
def test_a_sample_does_not_borrow_the_names_of_another(tmp_path, role):
    save_sample(save_sample(tmp_path, "a_"), "b_")
    (tmp_path / f"b_{role}.tsv.gz").unlink()
    with pytest.raises(DimpipeError, match=rf"b_matrix\.mtx\.gz has no {role}\.tsv"):
        dimpipe.read(tmp_path)


def save_hdf5(path, types):
    counts = scipy.sparse.csr_array(COUNTS.astype("i4"))
    names = {"id": IDS, "name": SYMBOLS, "feature_type": types, "genome": ["GRCh38"] * 12}
    with h5py.File(path, "w") as file:
        for part in ("data", "indices", "indptr"):
            file[f"matrix/{part}"] = getattr(counts, part)
        file["matrix/shape"], file["matrix/barcodes"] = COUNTS.T.shape, np.array(CELLS, "S")
        for name, texts in (names | {"_all_tag_keys": ["genome"]}).items():
            file[f"matrix/features/{name}"] = np.array(texts, "S")
    return path


@pytest.fixture(params=["folder", "hdf5"])
def with_antibodies(request, tmp_path):
    types = GENES[:9] + ["Antibody Capture"] * 3
    if request.param == "hdf5":
        return save_hdf5(tmp_path / "x.h5", types)
    return save_sample(tmp_path / "sample", types=types)


def test_genes_are_taken_by_default_as_scanpy_takes_them(with_antibodies):
    scanpy, path = pytest.importorskip("scanpy"), with_antibodies
    with warnings.catch_warnings(action="ignore"):  # of the repeated symbol
        read = partial(scanpy.read_10x_mtx, make_unique=False)
        expected = read(path) if path.is_dir() else scanpy.read_10x_h5(path)
    data = dimpipe.read(path)
    assert_array_equal(data.to_numpy(), expected.X.toarray())
    assert data.var["gene_symbols"].texts().tolist() == list(expected.var_names)
    for name, column in expected.var.items():
        assert data.var[name].texts().tolist() == column.tolist()
    assert '3 of "Antibody Capture"' in data.notices[0] and "feature_types" in data.notices[0]


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"where": {"feature_types": "Antibody Capture"}}, slice(9, None)),
        ({"where": {"feature_types": "*"}}, slice(None)),
        ({"where": {"gene_symbols": ["CD4", "CD8"]}}, slice(10, None)),
        ({"columns": ["CD*"]}, slice(9, None)),
        ({"exclude": ["MT-*"]}, slice(1, 9)),
    ],
)
def test_features_are_picked_by_type_or_symbol(with_antibodies, options, columns):
    assert_array_equal(dimpipe.read(with_antibodies, **options).to_numpy(), COUNTS[:, columns])


def test_a_model_of_antibodies_finds_them_in_new_cells(with_antibodies, tmp_path):
    source = {"path": with_antibodies, "where": {"feature_types": "Antibody Capture"}}
    result = dimpipe.run({"input": source, "steps": ["log1p"], "output": tmp_path / "out"})
    applied = dimpipe.apply(result, with_antibodies, tmp_path / "new")
    assert_allclose(dimpipe.read(applied.path).to_numpy(), np.log1p(COUNTS[:, 9:]), rtol=1e-6)


def test_transposed_samples_are_stacked_without_their_antibodies(with_antibodies):
    data = dimpipe.read([with_antibodies] * 2, transpose=True)
    assert_array_equal(data.to_numpy(), np.vstack([COUNTS.T[:9]] * 2))
    assert data.ids.tolist() == IDS[:9] * 2
    assert data.obs["gene_symbols"].texts().tolist() == SYMBOLS[:9] * 2
