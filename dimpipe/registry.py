"""The list of steps. A step's module is imported only when a job or a user asks for it."""

from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import Any

STEPS = {
    "standardize": "preprocessing.standardize.Standardize",
    "impute": "preprocessing.impute.Impute",
    "normalize": "preprocessing.normalize.Normalize",
    "log1p": "preprocessing.log1p.Log1p",
    "weight": "preprocessing.weight.Weight",
    "covariance": "decomposition.covariance.Covariance",
    "pca": "decomposition.pca.step.PCA",
    "svd": "decomposition.pca.svd.SVD",
    "kernel_pca": "decomposition.kernel_pca.step.KernelPCA",
    "isomap": "manifold.isomap.Isomap",
    "lle": "manifold.lle.LLE",
    "laplacian_eigenmaps": "manifold.laplacian.LaplacianEigenmaps",
    "nmf": "decomposition.nmf.step.NMF",
    "factor_analysis": "decomposition.factor_analysis.step.FactorAnalysis",
    "ica": "decomposition.ica.step.ICA",
    "select_filter": "selection.filter.step.FilterSelector",
    "select_wrapper": "selection.wrapper.WrapperSelector",
    "select_embedded": "selection.embedded.step.EmbeddedSelector",
}


def step_class(name: str) -> Any:
    module, _, attribute = STEPS[name].rpartition(".")
    return getattr(import_module(f"dimpipe.{module}"), attribute)


def unique_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets a number: pca, pca_2."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return unique
