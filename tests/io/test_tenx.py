import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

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
