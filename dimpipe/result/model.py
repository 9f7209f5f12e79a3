"""`model.zarr`: a group for each step, with parameters as attributes and an array for each
learned attribute. Opening one builds only steps from the registry, and runs nothing from it.
"""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import scipy.sparse
import zarr

from dimpipe.arrays.core import Matrix
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Step
from dimpipe.data.alignment import Features
from dimpipe.data.schema import Category
from dimpipe.errors import DataError, JobError
from dimpipe.io.arrays.zarr_result import load_annotations, load_grid, save_annotations, save_grid
from dimpipe.registry import STEPS, step_class
from dimpipe.result.manifest import read_manifest
from dimpipe.storage.paths import AnyPath, as_path, zarr_store
from dimpipe.storage.zarr.source import read_whole
from dimpipe.storage.zarr.stores import open_zarr
from dimpipe.storage.zarr.writing import consolidate, save_array

MODEL = "model.zarr"
VAR = "var"
"""The group that holds the annotations of the first step's input columns."""

ClassOf = Callable[[str], Any]

_CSR_AXES = {"data": "entry", "indices": "entry", "indptr": "row_boundary"}


def save_model(pipeline: Pipeline, path: AnyPath) -> None:
    root = zarr.create_group(zarr_store(path), attributes={"steps": list(pipeline.named_steps)})
    for name, step in pipeline.named_steps.items():
        parameters = step.saved_parameters()
        learned = step.learned()
        about: dict[str, Any] = {"step": step.name, "learned": list(learned)}
        if categories := step.features.categories:
            about["categories"] = [asdict(category) for category in categories]
        group = root.create_group(name, attributes=parameters | {"dimpipe": about})
        dimensions = {"feature_names_in": ("feature",), **step.dimensions}
        for attribute, value in learned.items():
            if scipy.sparse.issparse(value):
                _save_sparse(group, attribute, value)
                continue
            unnamed = tuple(f"{attribute}_{axis}" for axis in range(np.ndim(value)))
            save_array(group, attribute, value, dimensions.get(attribute, unnamed))
        save_grid(group, step.grid)
    save_annotations(root, VAR, pipeline[0].features.var, "feature")
    consolidate(root)


def _save_sparse(group: zarr.Group, name: str, rows: Matrix) -> None:
    parts = group.create_group(name, attributes={"format": "csr", "shape": list(rows.shape)})
    for part, axis in _CSR_AXES.items():
        save_array(parts, part, getattr(rows, part), (axis,))


def _load_sparse(parts: Any, path: AnyPath) -> Matrix:
    arrays = tuple(read_whole(parts[part], str(path / part)) for part in _CSR_AXES)
    try:
        rows = scipy.sparse.csr_array(arrays, shape=tuple(parts.attrs["shape"]))
        rows.check_format()
    except ValueError as error:
        raise DataError(f"{path}: {error}. Restore it or run the job again.") from None
    return rows


def load(result: str | os.PathLike[str]) -> Pipeline:
    """The fitted steps of a finished result, as scikit-learn estimators."""
    from dimpipe.base.estimators import estimator_class

    return load_steps(result, estimator_class)


def load_steps(result: str | os.PathLike[str], class_of: ClassOf = step_class) -> Pipeline:
    folder = as_path(result)
    manifest = read_manifest(folder)
    if MODEL not in manifest["entries"]:
        raise JobError(
            f"{folder} holds transformed rows but no model. Give the result that it was made "
            f"from: {manifest['job']['model']}."
        )
    return load_model(folder / MODEL, class_of)


def load_model(path: AnyPath, class_of: ClassOf = step_class) -> Pipeline:
    root: Any = open_zarr(path)
    try:
        names = root.attrs["steps"]
        pipeline = Pipeline([_load_step(root[name], path / name, class_of) for name in names])
        first = pipeline[0]
        first._features = replace(first.features, var=load_annotations(root, VAR, str(path)))
        return pipeline
    except KeyError as error:
        raise DataError(f"{path} lacks {error}. Restore it or run the job again.") from None


def _load_step(group: Any, path: AnyPath, class_of: ClassOf) -> Step:
    parameters = dict(group.attrs)
    about = parameters.pop("dimpipe")
    if about["step"] not in STEPS:
        raise JobError(f'{path}: this dimpipe has no step "{about["step"]}". Upgrade dimpipe.')
    step = class_of(about["step"])(**parameters)
    for attribute in about["learned"]:
        if isinstance(group[attribute], zarr.Group):
            vars(step)[f"{attribute}_"] = _load_sparse(group[attribute], path / attribute)
            continue
        value = read_whole(group[attribute], str(path / attribute))
        if value.dtype.kind == "T":
            value = value.astype(object)
        vars(step)[f"{attribute}_"] = value if value.ndim else value.item()
    categories = tuple(map(Category.from_json, about.get("categories", ())))
    step._features = Features(None, load_grid(group, str(path)), categories=categories)
    return step
