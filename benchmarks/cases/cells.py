"""From counts in cells to principal components, as whole processes."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import JOBS, Command, Script, write_rows
from workflows.cells.samples import sample

COMPONENTS, GENES, TARGET_SUM = 50, 2000, 10_000
DASK_ROWS = 10_000


def _write(folder: Path, scale: float) -> None:
    sample(max(round(200_000 * scale), 300)).write_h5ad(folder / "x.h5ad")


def _scanpy(criterion: str, lazy: bool, folder: Path, output: Path) -> Outcome:
    import anndata
    import dask
    import h5py
    import scanpy
    from fast_array_utils.stats import mean_var

    dask.config.set(num_workers=JOBS)
    if lazy:
        file = h5py.File(folder / "x.h5ad")
        cells = anndata.AnnData(**{key: anndata.io.read_elem(file[key]) for key in ("obs", "var")})
        cells.X = anndata.experimental.read_elem_lazy(file["X"], (DASK_ROWS, cells.n_vars))
    else:
        cells = scanpy.read_h5ad(folder / "x.h5ad")
    scanpy.pp.normalize_total(cells, target_sum=TARGET_SUM)
    scanpy.pp.log1p(cells)
    if criterion == "seurat":
        scanpy.pp.highly_variable_genes(cells, n_top_genes=GENES)
    elif criterion == "variance":
        variances = mean_var(cells.X, axis=0)[1]
        cells.var["highly_variable"] = _among_largest(dask.compute(variances)[0])
    scanpy.pp.pca(cells, COMPONENTS, svd_solver="covariance_eigh" if criterion else "arpack")
    write_rows(output, np.asarray(cells.obsm["X_pca"]))
    return Outcome(cells.uns["pca"]["variance"])


def _scranpy(criterion: str, folder: Path, output: Path) -> Outcome:
    import anndata
    import mattress
    import scranpy

    counts = anndata.read_h5ad(folder / "x.h5ad").X
    counts.data = counts.data.astype(np.int32)  # given float32, it would read through Python
    sizes = np.ravel(counts.sum(axis=1)) / TARGET_SUM
    logs = scranpy.normalize_counts(mattress.initialize(counts.T), sizes, log_base=np.e)
    if criterion:
        found = scranpy.model_gene_variances(logs, num_threads=JOBS)["statistics"]["variance"]
        counts = counts[:, _among_largest(found)]
        logs = scranpy.normalize_counts(mattress.initialize(counts.T), sizes, log_base=np.e)
    pca = scranpy.run_pca(logs, number=COMPONENTS, num_threads=JOBS)
    write_rows(output, pca["components"].T.astype(np.float32))
    return Outcome(np.asarray(pca["variance_explained"]))


def _among_largest(scores: np.ndarray) -> np.ndarray:
    return scores >= np.sort(scores)[-GENES]


def _total_variance(outcome: Outcome, folder: Path) -> float:
    return float(np.sum(getattr(outcome.answer, "explained_variance_", outcome.answer)))


def _case(name: str, title: str, criterion: str, *peers: Script) -> Case:
    selection = [{"select_filter": {"criterion": criterion, "n_features": GENES}}]
    steps = [{"normalize": {"target_sum": TARGET_SUM}}, "log1p", *selection * bool(criterion)]
    job = {"steps": [*steps, {"pca": {"n_components": COMPONENTS}}], "memory": "1GB"}
    data = Input("counts", "`.h5ad`, 200,000 x 20,000 counts, 5% filled (1.6 GB)", _write)
    measure = Measure("Variance kept", _total_variance)
    return Case(name, title, data, measure, [Command("dimpipe", job, "x.h5ad"), *peers])


CASES = [
    _case(
        "cells-variance",
        "The 2,000 genes of most variance",
        "variance",
        Script("Scanpy on Dask", partial(_scanpy, "variance", True)),
        Script("scranpy", partial(_scranpy, "variance")),
    ),
    _case(
        "cells-seurat",
        "2,000 genes by `seurat`",
        "seurat",
        Script("Scanpy on Dask", partial(_scanpy, "seurat", True)),
    ),
    _case(
        "cells-all",
        "All genes",
        "",
        Script("Scanpy", partial(_scanpy, "", False)),
        Script("scranpy", partial(_scranpy, "")),
    ),
]
