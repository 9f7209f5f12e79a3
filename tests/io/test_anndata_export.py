import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from tests.bands import set_band
from tests.io.test_anndata import CELLS, GENES, X, assert_same_frame, cells, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

PCA = {"pca": {"n_components": 3}}


@pytest.fixture(autouse=True)
def many_bands(monkeypatch):
    monkeypatch.setattr("dimpipe.io.arrays.anndata_elements.BAND_BYTES", 160)
    set_band(monkeypatch, 16)


def exported(folder, source, steps, rows=None, **options):
    output = {"path": folder / "out"} | ({"rows": rows} if rows else {})
    result = dimpipe.run({"input": source, "steps": steps, "output": output})
    dimpipe.export(result, folder / "out.h5ad", **options)
    return anndata.read_h5ad(folder / "out.h5ad")


def test_pca_is_written_as_scanpy_writes_it_and_its_neighbours_are_found(tmp_path):
    scanpy, adata = pytest.importorskip("scanpy"), cells()
    found = exported(tmp_path, save(adata, tmp_path / "x.h5ad"), [PCA])
    scanpy.pp.pca(adata, 3)
    signs = np.sign((found.varm["PCs"] * adata.varm["PCs"]).sum(axis=0))
    assert_allclose(found.obsm["X_pca"] * signs, adata.obsm["X_pca"], atol=1e-4)
    assert_allclose(found.varm["PCs"] * signs, adata.varm["PCs"], atol=1e-4)
    for name in ("variance", "variance_ratio"):
        assert_allclose(found.uns["pca"][name], adata.uns["pca"][name], rtol=1e-4)
    # Any method but Gauss's compiles UMAP, which takes longer than all these tests.
    for one in (found, adata):
        scanpy.pp.neighbors(one, 5, use_rep="X_pca", method="gauss")
    assert_allclose(*(one.obsp["distances"].toarray() for one in (found, adata)), atol=1e-4)


def test_annotations_come_back_as_they_went_in(tmp_path):
    adata = cells()
    found = exported(tmp_path, save(adata, tmp_path / "x.h5ad"), ["log1p", PCA])
    assert found.X is None and (list(found.obs_names), list(found.var_names)) == (CELLS, GENES)
    assert_same_frame(found.obs, adata.obs)
    assert_same_frame(found.var, adata.var)


@pytest.mark.parametrize("sparse", [False, True])
def test_rows_with_the_inputs_columns_are_x_and_earlier_ones_a_layer(tmp_path, sparse):
    counts = X * (np.arange(40) % 13 > 0)[:, None]  # the first and the last are empty
    adata = anndata.AnnData(scipy.sparse.csr_matrix(counts) if sparse else counts)
    steps, kept = ["log1p", "log1p"], ["log1p", "log1p_2"]
    found = exported(tmp_path, save(adata, tmp_path / "x.h5ad"), steps, kept)
    assert scipy.sparse.issparse(found.X) == sparse and not found.obsm
    assert_allclose(found.to_df(), np.log1p(np.log1p(counts)), rtol=1e-6)
    assert_allclose(found.to_df("log1p"), np.log1p(counts), rtol=1e-6)


@pytest.mark.parametrize("named", [False, True])
def test_columns_that_pca_was_not_given_have_loadings_of_zero(tmp_path, named):
    np.save(path := tmp_path / "x.npy", X)
    path = save(cells(), tmp_path / "x.h5ad") if named else path
    select = {"select_filter": {"criterion": "variance", "n_features": 5}}
    found = exported(tmp_path, path, ["log1p", select, PCA], ["log1p", "pca"])
    values = np.log1p(X)
    assert_array_equal(found.varm["PCs"].any(axis=1), values.var(0) >= np.sort(values.var(0))[-5])
    assert_allclose((values - values.mean(0)) @ found.varm["PCs"], found.obsm["X_pca"], atol=1e-5)


def test_barcodes_that_repeat_between_files_are_told_apart(tmp_path):
    for name in ("a", "b"):
        save(cells(), tmp_path / f"{name}.h5ad")
    found = exported(tmp_path, tmp_path / "?.h5ad", [PCA])
    files = found.obs.file.tolist()
    assert found.obs_names.is_unique
    assert list(found.obs_names) == [f"{a}-{b}" for a, b in zip(CELLS * 2, files, strict=True)]
    other = cells()
    other.obs_names = [f"d{at}" for at in range(40)]
    save(other, tmp_path / "b.h5ad")
    found = exported(tmp_path / "again", tmp_path / "?.h5ad", [PCA])
    assert list(found.obs_names) == CELLS + list(other.obs_names)


def test_apply_writes_new_cells_with_the_models_loadings(tmp_path):
    fitted = exported(tmp_path, save(cells(), tmp_path / "x.h5ad"), [PCA])
    new = save(cells()[5:25, ::-1].copy(), tmp_path / "new.h5ad")
    dimpipe.apply(tmp_path / "out", new, tmp_path / "applied.h5ad")
    found = anndata.read_h5ad(tmp_path / "applied.h5ad")
    assert_allclose(found.obsm["X_pca"], fitted.obsm["X_pca"][5:25], atol=1e-5)
    assert_array_equal(found.varm["PCs"], fitted.varm["PCs"])
    assert_same_frame(found.var, fitted.var)
    assert found.obs.note.tolist() == fitted.obs.note.tolist()[5:25]
    dimpipe.export(dimpipe.apply(tmp_path / "out", new, tmp_path / "kept"), tmp_path / "kept.h5ad")
    assert_array_equal(anndata.read_h5ad(tmp_path / "kept.h5ad").obsm["X_pca"], found.obsm["X_pca"])


def test_apply_writes_the_earlier_rows_that_the_job_keeps(tmp_path):
    source = save(cells(), tmp_path / "x.h5ad")
    steps = ["log1p", {"select_filter": {"criterion": "variance", "n_features": 4}}, PCA]
    fitted = exported(tmp_path, source, [*steps, "standardize"], ["log1p", "pca"])
    dimpipe.apply(tmp_path / "out", source, tmp_path / "applied.h5ad")
    found = anndata.read_h5ad(tmp_path / "applied.h5ad")
    assert_allclose(found.X.toarray(), np.log1p(X), rtol=1e-6)
    assert set(found.obsm) == {"X_pca", "X_standardize"}
    assert_allclose(found.obsm["X_pca"], fitted.obsm["X_pca"], atol=1e-5)


def test_apply_leaves_out_kept_rows_that_a_later_step_filters(tmp_path):
    source = save(cells(), tmp_path / "x.h5ad")
    steps = ["log1p", {"filter_rows": {"min_sum": float(np.log1p(X).sum(axis=1).mean())}}, PCA]
    fitted = exported(tmp_path, source, steps, ["log1p"], step="pca")
    dimpipe.apply(tmp_path / "out", source, tmp_path / "applied.h5ad")
    found = anndata.read_h5ad(tmp_path / "applied.h5ad")
    assert found.X is None and found.n_obs == fitted.n_obs < len(X)


def test_a_tables_dates_classes_and_awkward_names_are_written(tmp_path):
    frame = pd.DataFrame(X, columns=GENES)
    frame["day"], frame["class"] = pd.date_range("2024-01-01", periods=40), ["a", "b"] * 20
    frame["mg/l"], frame["_index"] = np.arange(40), np.arange(40.0)
    frame.to_parquet(path := tmp_path / "x.parquet")
    source = {"path": path, "target": "class", "keep": ["day", "mg/l", "_index"]}
    obs = exported(tmp_path, source, [PCA]).obs
    assert pd.to_datetime(obs.day).tolist() == frame.day.tolist()
    assert obs.target.tolist() == ["a", "b"] * 20
    assert obs["mg_l"].tolist() == obs["_index_"].tolist() == list(range(40))


def test_var_describes_the_genes_that_were_selected(tmp_path):
    select = {"select_filter": {"criterion": "variance", "n_features": 5}}
    found = exported(tmp_path, save(cells(), tmp_path / "x.h5ad"), [select, PCA])
    assert_same_frame(found.var, cells().var.loc[found.var_names])
    values = cells().to_df()[found.var_names].to_numpy()
    assert_allclose((values - values.mean(0)) @ found.varm["PCs"], found.obsm["X_pca"], atol=1e-5)


def test_steps_with_different_rows_are_written_one_at_a_time(tmp_path):
    steps = ["log1p", {"filter_rows": {"min_nonzero": 6}}, PCA]
    with pytest.raises(DimpipeError, match=r'40 rows of "log1p".*--step'):
        exported(tmp_path, save(cells(), tmp_path / "x.h5ad"), steps, ["log1p", "pca"])
    for step, rows in {"log1p": 40, "pca": np.sum(np.count_nonzero(X, axis=1) >= 6)}.items():
        dimpipe.export(tmp_path / "out", tmp_path / f"{step}.h5ad", step=step)
        assert anndata.read_h5ad(tmp_path / f"{step}.h5ad").shape == (rows, 12)


def test_absent_genes_are_refused_with_the_joins_that_would_do(tmp_path):
    exported(tmp_path, save(cells(), tmp_path / "all.h5ad"), [PCA])
    fewer = save(cells()[:, 1:].copy(), tmp_path / "fewer.h5ad")
    with pytest.raises(DimpipeError, match=r'set "input.join" to outer\.'):
        dimpipe.apply(tmp_path / "out", fewer, tmp_path / "applied.h5ad")
    with pytest.raises(DimpipeError, match=r'set "input.join" to inner or outer\.'):
        dimpipe.read([tmp_path / "all.h5ad", fewer])


def test_as_many_new_cells_as_were_fitted_do_not_get_their_graph(tmp_path):
    fitted = exported(tmp_path, save(cells(), tmp_path / "x.h5ad"), [PCA, "umap"])
    new = save(cells()[::-1].copy(), tmp_path / "new.h5ad")
    dimpipe.apply(tmp_path / "out", new, tmp_path / "applied.h5ad")
    found = anndata.read_h5ad(tmp_path / "applied.h5ad")
    assert "distances" in fitted.obsp and found.n_obs == fitted.n_obs
    assert not found.obsp and "neighbors" not in found.uns
