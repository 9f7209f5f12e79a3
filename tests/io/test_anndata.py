import gc
import json
import pickle
import shutil

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from tests.bands import set_band

X = np.random.default_rng(0).poisson(0.7, (40, 12)).astype("f4")
CELLS, GENES = [f"c{at}" for at in range(40)], [f"g{at}" for at in range(12)]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def cells():
    obs = {
        "kind": pd.Categorical(["T", "B", None, "T"] * 10, ["T", "NK", "B"], ordered=True),
        "batch": pd.Categorical([3, 1] * 20),
        "depth": X.sum(axis=1),
        "doublet": np.zeros(40, bool),
        "age": pd.array([2**60 + 1, None] * 20, "Int64"),
        "passed": pd.array([True, False, None, True] * 10, "boolean"),
        "note": [f"note {at}" for at in range(40)],
        "donor": pd.array([None, *CELLS[1:]], "string"),
    }
    var = {"symbol": ["MT-CO1", "MT-ND1", *"ABCDEFGHIJ"], "variable": np.arange(12) % 2 == 0}
    frames = pd.DataFrame(obs, CELLS), pd.DataFrame(var, GENES)
    return anndata.AnnData(scipy.sparse.csr_matrix(X), *frames)


def save(adata, path):
    """Write every column as it is; AnnData's own methods would turn text into categories."""
    with anndata.settings.override(allow_write_nullable_strings=True):
        if path.suffix == ".h5ad":
            adata.write_h5ad(path, convert_strings_to_categoricals=False)
        else:
            anndata.io.write_elem(zarr.create_group(path, zarr_format=int(path.stem)), "/", adata)
    return path


@pytest.mark.parametrize("consolidated", [False, True])
def test_ranked_genes_in_a_type_that_zarr_lacks_do_no_harm(tmp_path, caplog, consolidated):
    adata, records = cells(), np.rec.fromarrays([X[0], X[1]], names="B,T")
    adata.uns["rank_genes_groups"] = {"scores": records, "pvals": records, "plain": X[:3]}
    path = save(adata, tmp_path / "3.zarr")
    if consolidated:
        zarr.consolidate_metadata(path)
    for file in path.rglob("zarr.json"):
        text = json.dumps(json.loads(file.read_text()))
        file.write_text(text.replace('"name": "struct', '"name": "newer_struct'))
    assert_array_equal(dimpipe.read(path).to_numpy(), X)
    assert_array_equal(dimpipe.read(path, array="uns/rank_genes_groups/plain").to_numpy(), X[:3])
    gc.collect()  # which is when asyncio logs an error that no one waited for
    assert not caplog.records


def assert_same_frame(found, expected):
    """Text has no one type in pandas, so it is compared as objects."""
    assert list(found.columns) == list(expected.columns)
    for name, column in expected.items():
        if column.dtype.name == "category":
            assert list(found[name].cat.categories) == list(column.cat.categories)
            assert found[name].cat.ordered == column.cat.ordered
        elif column.dtype.kind != "O":
            assert found[name].dtype.type == column.dtype.type
        assert found[name].isna().tolist() == column.isna().tolist()
        assert found[name].dropna().tolist() == column.dropna().tolist()


@pytest.mark.parametrize("band", [7, 1000])
@pytest.mark.parametrize("name", ["x.h5ad", "2.zarr", "3.zarr", "memory"])
def test_obs_and_var_keep_their_types_and_gaps(tmp_path, monkeypatch, name, band):
    set_band(monkeypatch, band)
    adata = cells()
    data = dimpipe.read(adata if name == "memory" else save(adata, tmp_path / name))
    assert_array_equal(data.to_numpy(), X)
    assert (list(data.ids[:]), list(data.columns)) == (CELLS, GENES)
    assert data.own_obs == tuple(adata.obs.columns)
    assert_same_frame(data.obs.to_pandas(), adata.obs)
    assert_same_frame(data.var.to_pandas(), adata.var)
    for column in ("kind", "age", "passed"):
        on_a_worker = pickle.loads(pickle.dumps(data.obs[column]))
        assert isinstance(on_a_worker.values, np.ndarray) == (band > 40)
        assert on_a_worker.gaps()[5:9].tolist() == adata.obs[column].isna().tolist()[5:9]


@pytest.mark.parametrize("name", ["x.h5ad", "3.zarr"])
def test_cells_and_genes_are_picked_by_their_annotations(tmp_path, name):
    path, where = save(adata := cells(), tmp_path / name), {"kind": "T", "doublet": False}
    data = dimpipe.read(path, where=where | {"variable": True}, exclude=["MT-*"], keep=["age"])
    genes = adata.var.variable & ~adata.var.symbol.str.startswith("MT-")
    expected = adata[adata.obs.kind == "T", genes]
    assert_array_equal(data.to_numpy(), expected.X.toarray())
    assert_same_frame(data.obs.to_pandas(), adata.obs[adata.obs.kind == "T"])


def test_raw_counts_have_their_own_genes_and_an_embedding_has_none(tmp_path):
    adata = cells()
    adata.raw, adata.obsm["X_pca"] = adata.copy(), X[:, :3]
    path = save(adata[:, 4:].copy(), tmp_path / "x.h5ad")
    assert_same_frame(dimpipe.read(path, array="raw/X").var.to_pandas(), adata.var)
    scores = dimpipe.read(path, array="obsm/X_pca")
    assert not scores.var and "kind" in scores.obs


@pytest.mark.parametrize("name", ["x.h5ad", "3.zarr", "memory"])
def test_a_frame_in_obsm_is_a_matrix_with_named_columns(tmp_path, name):
    adata = cells()
    adata.obsm["shares"] = pd.DataFrame({"B": X[:, 0] / 2, "T": np.arange(40)}, CELLS)
    adata.obsm["mixed"] = adata.obs[["depth", "note"]]
    source = adata if name == "memory" else save(adata, tmp_path / name)
    data = dimpipe.read(source, array="obsm/shares")
    assert_array_equal(data.to_numpy(), adata.obsm["shares"])
    assert (list(data.ids), list(data.columns)) == (CELLS, ["B", "T"])
    with pytest.raises(DimpipeError, match="not all plain numbers"):
        dimpipe.read(source, array="obsm/mixed")


@pytest.mark.parametrize("name", ["x.h5ad", "3.zarr"])
def test_an_embedding_is_not_taken_for_an_absent_x(tmp_path, name):
    adata = anndata.AnnData(obs=pd.DataFrame(index=CELLS), obsm={"X_umap": X[:, :2]})
    with pytest.raises(DimpipeError, match=r'"X" .* absent .* obsm/X_umap \(40, 2\)'):
        dimpipe.read(save(adata, tmp_path / name))


def test_version_0_7_has_its_categories_beside_their_codes(tmp_path):
    with h5py.File(path := save(adata := cells(), tmp_path / "x.h5ad"), "a") as file:
        file["obs/__categories/kind"], codes = file["obs/kind/categories"], file["obs/kind/codes"]
        file["obs/__categories/kind"].attrs["ordered"] = True
        del file["obs/kind"]
        file["obs/kind"] = codes
    assert_same_frame(dimpipe.read(path).obs.to_pandas(), adata.obs)


def test_a_lost_chunk_of_a_column_that_picks_the_rows_is_refused(tmp_path):
    path = save(cells(), tmp_path / "3.zarr")
    about = {"encoding-type": "array", "encoding-version": "0.2.0"}
    options = {"chunks": (10,), "attributes": about, "overwrite": True}
    zarr.create_array(path / "obs/depth", data=X.sum(axis=1) + 1, **options)
    (path / "obs/depth/c/2").unlink()
    for options in ({"where": {"depth": {"from": 5}}}, {"target": "depth"}, {"weights": "depth"}):
        with pytest.raises(DimpipeError, match="chunk c/2 is absent"):
            dimpipe.read(path, **options)


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("backed", [None, "r", "r+"])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_an_object_is_fitted_with_the_names_of_its_genes(tmp_path, layout, backed, view):
    adata = cells()
    adata.X = layout(X)
    opened = anndata.read_h5ad(save(adata, tmp_path / "x.h5ad"), backed=backed)
    rows, genes = (np.arange(40) % 3 > 0, slice(2, None)) if view else (slice(None), slice(None))
    step = dimpipe.Standardize().fit(opened[rows, genes] if view else opened)
    assert list(step.feature_names_in_) == GENES[genes]
    assert_allclose(step.mean_, X[rows, genes].mean(axis=0), rtol=1e-6)
    pca = dimpipe.PCA(2).fit(opened)
    assert_allclose(pca.transform(adata[:, ::-1]), pca.transform(opened), atol=1e-5)
    if backed:
        with pytest.raises(DimpipeError, match="to_memory"):
            pca.transform(opened[::-1])
        opened.file.close()


def test_a_pickled_step_does_not_need_the_store_that_it_was_fitted_on(tmp_path):
    data = pickle.loads(pickle.dumps(dimpipe.read(save(cells(), tmp_path / "3.zarr"))))
    pickled = pickle.dumps(dimpipe.Standardize().fit(data))
    shutil.rmtree(tmp_path / "3.zarr")
    assert_same_frame(pickle.loads(pickled).features.var.to_pandas(), cells().var)
