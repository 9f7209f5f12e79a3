"""What another library's estimator takes, and how it is told: gaps, categories and threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from dimpipe.arrays.core import Array

# LightGBM takes them as a keyword of `fit`, and scikit-learn's boosting as a parameter.
_CATEGORIES_OF_FIT, _CATEGORIES_PARAMETER = "categorical_feature", "categorical_features"
# A parameter that only LightGBM's estimators have.
_OF_LIGHTGBM = "subsample_for_bin"


def tags_of(model: Any) -> Any:
    """scikit-learn's tags, or None if it has none."""
    return model.__sklearn_tags__() if hasattr(model, "__sklearn_tags__") else None


def takes_gaps(model: Any) -> bool:
    """Whether it accepts NaN. Pipelines and parameter searches do not say so in their own tags."""
    if hasattr(model, "steps"):
        for _, step in model.steps:
            if step not in (None, "passthrough") and not takes_gaps(step):
                return False
            if hasattr(step, "missing_values"):  # an imputer
                break
        return True
    if hasattr(model, "cv") and hasattr(model, "estimator"):
        return takes_gaps(model.estimator)
    tags = tags_of(model)
    return bool(tags and tags.input_tags.allow_nan)


def takes_sparse(model: Any) -> bool:
    tags = tags_of(model)
    return bool(tags and tags.input_tags.sparse)


def takes_categories(model: Any) -> bool:
    """Whether it splits a column of codes by their levels, and not by their order."""
    of_fit = _CATEGORIES_OF_FIT in signature(model.fit).parameters
    return of_fit or _CATEGORIES_PARAMETER in model.get_params(deep=False)


def declare_categories(model: Any, positions: list[int]) -> dict[str, Any]:
    """Tell the model which columns hold codes. Returns the keywords that its `fit` needs."""
    if not positions:
        return {}
    if _CATEGORIES_PARAMETER in model.get_params(deep=False):
        model.set_params(**{_CATEGORIES_PARAMETER: positions})
        return {}
    return {_CATEGORIES_OF_FIT: positions}


def as_codes(values: Array, category_of: Array) -> tuple[Array, list[int]]:
    """Columns x rows, with each run of indicators as one column of codes; and where those are.

    `category_of` is each column's category, or -1. A row with none of the levels gets NaN.
    """
    starts = np.flatnonzero((np.diff(category_of, prepend=-1) != 0) | (category_of < 0))
    sizes = np.diff(starts, append=len(values))
    coded, positions = values[starts], np.flatnonzero(sizes > 1).tolist()
    for at in positions:
        indicators = values[starts[at] : starts[at] + sizes[at]]
        # The largest, and not the one that is 1: steps such as `standardize` change the values.
        coded[at] = np.where(indicators.any(axis=0), indicators.argmax(axis=0), np.nan)
    return coded, positions


def lightgbm_settings(parameters: dict[str, Any]) -> dict[str, Any]:
    """For each LightGBM model among these nested parameters: what makes it quiet and repeatable."""
    settings: dict[str, Any] = {}
    for key in parameters:
        if not key.endswith(_OF_LIGHTGBM):
            continue
        own = key.removesuffix(_OF_LIGHTGBM)
        settings[f"{own}importance_type"] = "gain"
        if not {f"{own}verbose", f"{own}verbosity"} & set(parameters):
            settings[f"{own}verbose"] = -1
        # Left alone, it picks a layout by timing both, and its sums depend on the threads.
        if not {f"{own}force_row_wise", f"{own}force_col_wise"} & set(parameters):
            settings |= {f"{own}force_col_wise": True, f"{own}deterministic": True}
    return settings


@contextmanager
def on_threads(model: Any, threads: int) -> Iterator[None]:
    """Hold an ensemble to its share of the threads. Left alone, each fit may take every core."""
    parameters = model.get_params()
    owners = [
        key.removesuffix("n_estimators") for key in parameters if key.endswith("n_estimators")
    ]
    model.set_params(**{f"{own}n_jobs": threads for own in owners if f"{own}n_jobs" in parameters})
    with _openmp().limit(limits=threads):
        yield


@cache
def _openmp() -> ThreadpoolController:
    """Not the engine's controller, which may be older than the import of scikit-learn."""
    return ThreadpoolController().select(user_api="openmp")
