"""What is looked up by name: the steps, above all. A module is imported when it is asked for."""

from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import Any

STEPS = {
    "filter_rows": "preprocessing.filter_rows.FilterRows",
    "filter_columns": "preprocessing.filter_columns.FilterColumns",
    "standardize": "preprocessing.standardize.Standardize",
    "impute": "preprocessing.impute.Impute",
    "normalize": "preprocessing.rowwise.Normalize",
    "log1p": "preprocessing.rowwise.Log1p",
    "weight": "preprocessing.weight.Weight",
    "regress_out": "preprocessing.regress_out.RegressOut",
    "covariance": "decomposition.covariance.Covariance",
    "pca": "decomposition.pca.PCA",
    "svd": "decomposition.pca.SVD",
    "kernel_pca": "decomposition.kernel_pca.step.KernelPCA",
    "isomap": "manifold.isomap.step.Isomap",
    "lle": "manifold.lle.step.LLE",
    "laplacian_eigenmaps": "manifold.laplacian.LaplacianEigenmaps",
    "umap": "manifold.umap.step.UMAP",
    "nmf": "decomposition.nmf.step.NMF",
    "factor_analysis": "decomposition.factor_analysis.step.FactorAnalysis",
    "ica": "decomposition.ica.step.ICA",
    "lda": "decomposition.supervised.lda.LDA",
    "pls": "decomposition.supervised.pls.PLS",
    "select_filter": "selection.filter.step.FilterSelector",
    "select_wrapper": "selection.wrapper.WrapperSelector",
    "select_embedded": "selection.embedded.step.EmbeddedSelector",
}

# `Dataset` lies below the engine, but offers its users these two ways to be computed.
COLLECT, TO_DASK = "engine.rows.collect", "engine.rows.to_dask"
# So do lazy vectors, which have long work on them done as tasks.
SUM_SPANS, WRITE_TO_SCRATCH = "engine.bands.sum_spans", "engine.bands.write_to_scratch"
# Steps lie below the readers, but take objects that are read as their files would be.
OPEN_OBJECT = "io.dispatch.open_object"


def resolve(path: str) -> Any:
    """The object at a dotted path inside the package."""
    module, _, attribute = path.rpartition(".")
    return getattr(import_module(f"dimpipe.{module}"), attribute)


def step_class(name: str) -> Any:
    return resolve(STEPS[name])


def unique_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets a number: pca, pca_2."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return unique
