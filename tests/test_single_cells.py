"""The steps of a single-cell study, each against Scanpy, and then the whole study."""

import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import DimpipeError, FilterSelector, Log1p, Normalize, Pipeline, Standardize
from dimpipe.arrays.points import as_dense
from dimpipe.selection.filter import seurat
from workflows.cells import __main__ as study
from workflows.cells.samples import sample

scanpy, anndata = pytest.importorskip("scanpy"), pytest.importorskip("anndata")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def counts():
    """Three donors of unequal sizes, with their cells mixed."""
    cells = anndata.concat([sample(size, 1500, at) for at, size in enumerate([900, 700, 600])])
    cells.obs["donor"] = cells.obs.donor.astype("category")
    return cells[np.random.default_rng(0).permutation(cells.n_obs)].copy()


def logged(cells):
    cells = cells.copy()
    scanpy.pp.normalize_total(cells, target_sum=1000)
    scanpy.pp.log1p(cells)
    return cells


def chosen(cells, flavor, batch, leading, size=200):
    steps = [*leading, FilterSelector({flavor: {"batch": batch}}, n_features=size)]
    return Pipeline(steps).fit(cells)[-1].support_


@pytest.mark.parametrize("batch", [None, "donor"])
@pytest.mark.parametrize("flavor", ["seurat", "seurat_v3"])
def test_variable_genes_are_scanpys(flavor, batch, counts, monkeypatch):
    if flavor == "seurat_v3":
        pytest.importorskip("skmisc")
    given = logged(counts) if flavor == "seurat" else counts.copy()
    with monkeypatch.context() as patch:
        # Rare genes tie exactly, and the order that Scanpy's sort gives them varies with the CPU.
        patch.setattr(np, "argsort", partial(np.argsort, kind="stable"))
        scanpy.pp.highly_variable_genes(given, flavor=flavor, n_top_genes=200, batch_key=batch)
    found = chosen(counts, flavor, batch, [Normalize(target_sum=1000), Log1p()])
    assert (found == given.var.highly_variable).all()
    # Dense, with nothing pending, and with a pass for each batch.
    monkeypatch.setattr(seurat, "_SUMMARY_BYTES", 1)
    given.X = given.X.toarray()
    assert (chosen(given, flavor, batch, []) == found).all()


def test_variable_genes_of_real_cells_are_scanpys(reference_data):
    pytest.importorskip("skmisc")
    cells = scanpy.read_10x_mtx(reference_data / "filtered_feature_bc_matrix")
    scanpy.pp.filter_genes(cells, min_cells=3)
    for flavor, given, score in [
        ("seurat", logged(cells), "dispersions_norm"),
        ("seurat_v3", cells.copy(), "variances_norm"),
    ]:
        scanpy.pp.highly_variable_genes(given, flavor=flavor, n_top_genes=50)
        steps = [Normalize(target_sum=1000), Log1p(), FilterSelector(flavor, n_features=50)]
        assert_allclose(Pipeline(steps).fit(cells)[-1].scores_, given.var[score], atol=1e-5)


def test_each_flavour_refuses_values_of_the_wrong_kind(counts):
    gappy = counts.copy()
    gappy.obs.loc[gappy.obs_names[:2], "donor"] = np.nan
    for cells, flavor, batch, leading, complaint in [
        (logged(counts), "seurat_v3", None, [], "not whole numbers"),
        (counts, "seurat_v3", None, [Standardize(with_std=False)], "negative"),
        (counts, "seurat", None, [], "logarithms of counts"),
        (counts, "seurat", None, [Log1p(), Standardize()], "logarithms of counts"),
        (counts, "seurat_v3", "doner", [], 'Did you mean "donor"'),
        (gappy, "seurat_v3", "donor", [], "missing in 2 rows"),
    ]:
        with pytest.raises(DimpipeError, match=complaint):
            chosen(cells, flavor, batch, leading)
    assert chosen(dimpipe.read(gappy, where={"donor": "*"}), "seurat_v3", "donor", []).sum() == 200


def test_a_sweep_of_a_table_finds_its_counts_and_new_rows_need_no_batch(counts, tmp_path):
    table = pd.DataFrame(counts.X[:300, :60].toarray()).add_prefix("g")
    table.assign(run=np.arange(300) % 2, kind=table.g0 > 0).to_csv(tmp_path / "x.csv", index=False)
    table.to_csv(tmp_path / "new.csv", index=False)
    selection = {"criterion": {"seurat_v3": {"batch": "run"}}, "n_features": 5}
    job = {
        "input": {"path": str(tmp_path / "x.csv"), "target": "kind"},
        "steps": [{"filter_columns": {"min_nonzero": 9}}, "log1p", {"select_filter": selection}],
        "sweep": {"select_filter.n_features": [3, 5]},
        "evaluate": {"learner": "lda", "cv": 2},
        "output": str(tmp_path / "out"),
    }
    result = dimpipe.run(job)
    assert "run" not in dimpipe.load(result)[0].feature_names_in_
    dimpipe.apply(result, tmp_path / "new.csv", tmp_path / "new.npy")
    assert len(np.load(tmp_path / "new.npy")) == 300


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("centred", [True, False])
def test_clip_is_scanpys_max_value(layout, centred):
    x = np.random.default_rng(0).poisson(0.1, (200, 6)) ** 3.0
    x[1:, 0] += 50  # its zero lies beyond the lower bound
    expected = scanpy.pp.scale(x, zero_center=centred, max_value=3, copy=True)
    steps = Pipeline([Standardize(with_mean=centred, clip=3), dimpipe.PCA(2)]).fit(layout(x))
    assert_allclose(as_dense(steps[0].transform(layout(x))), expected, atol=1e-10)
    assert_allclose(steps[1].explained_variance_, np.linalg.eigvalsh(np.cov(expected.T))[:-3:-1])


def test_the_cells_study_runs_and_agrees_with_scanpy(tmp_path, monkeypatch):
    options = ["--cells", "600", "--donors", "2", "--folder", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["cells", *options])
    study.main()
    cells = anndata.concat([scanpy.read_h5ad(path) for path in sorted(tmp_path.glob("samples/*"))])
    cells.var["mt"] = cells.var_names.str.startswith("MT-")
    quality = scanpy.pp.calculate_qc_metrics(cells, qc_vars=["mt"], percent_top=None)[0]
    good = (quality.n_genes_by_counts >= 200) & (quality.pct_counts_mt <= 10)
    cells = cells[cells.obs.pass_qc & good].copy()
    scanpy.pp.filter_genes(cells, min_cells=3)
    scanpy.pp.normalize_total(cells)
    scanpy.pp.log1p(cells)
    scanpy.pp.highly_variable_genes(cells, n_top_genes=2000, batch_key="donor", subset=True)
    scanpy.pp.scale(cells, max_value=10)
    scanpy.pp.pca(cells, 50)

    found = scanpy.read_h5ad(tmp_path / "cells.h5ad")
    assert found.var_names.tolist() == cells.var_names.tolist()
    pd.testing.assert_series_equal(found.obs.donor.astype(str), cells.obs.donor.astype(str))
    assert_allclose(found.uns["pca"]["variance"], cells.uns["pca"]["variance"], rtol=1e-4)
    assert_allclose(*(abs(one.obsm["X_pca"][:, :5]) for one in (found, cells)), atol=1e-2)
    assert found.obsm["X_umap"].shape == (cells.n_obs, 2)
    assert scanpy.Neighbors(found).connectivities.shape == (cells.n_obs, cells.n_obs)
