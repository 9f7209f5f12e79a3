"""Folds fitted steps into one matrix and offset, if they are affine.

No step declares that it is. Each transforms a dataset, and the edits that it leaves pending are
read off, so an edit that is not known to be affine is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import diags_array, eye_array

from dimpipe.arrays.core import Array, Matrix
from dimpipe.base.step import Step
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import View
from dimpipe.errors import DataError, JobError
from dimpipe.storage.source import MemorySource

_AFFINE_EDITS = {"columns", "shift", "scale", "allow_missing", "shifts_products"}


@dataclass(frozen=True)
class Affine:
    """`rows @ matrix + offset`. The matrix is sparse until a step mixes the columns."""

    matrix: Matrix
    offset: Array

    def through(self, view: View) -> "Affine":
        matrix, offset = self.matrix, self.offset
        if view.columns is not None:
            matrix, offset = matrix[:, view.columns], offset[view.columns]
        if view.shift is not None:
            offset = offset - view.shift
        if view.scale is not None:
            matrix, offset = matrix @ diags_array(1 / view.scale), offset / view.scale
        return Affine(matrix, offset)

    def then(self, matrix: Array, offset: Array | float) -> "Affine":
        return Affine(self.matrix @ matrix, self.offset @ matrix + offset)


def folded(name: str, steps: Mapping[str, Step]) -> Affine:
    """The map of the steps in turn, in float64. `name` is their result's, for messages."""
    width = next(iter(steps.values())).n_features_in_
    chain, earlier = Affine(eye_array(width, format="csc"), np.zeros(width)), ""
    for key, step in steps.items():
        edited = _edits_of(step)
        if isinstance(edited, str):
            partly = f" --step {earlier} gives the steps before it." if earlier else ""
            raise JobError(
                f"{name}: {key} is not affine, so no matrix can stand for it: {edited}. "
                f'Use "dimpipe apply", or fit again without it.{partly}'
            )
        for stage in edited.stages:
            assert stage.row_map.affine is not None
            chain = chain.through(stage.view).then(*stage.row_map.affine)
        chain, earlier = chain.through(edited.view), key
    return chain


def _edits_of(step: Step) -> Dataset | str:
    """A row with the step's affine edits pending on it, or else why the step has others."""
    if step.drops_rows:
        return "it drops rows"
    row = Dataset(MemorySource(np.zeros((1, step.n_features_in_))), step.features.names)
    try:
        edited = step._transform(row)
    except (DataError, JobError):
        return "it needs more than a row's values"
    views = [*(stage.view for stage in edited.stages), edited.view]
    edits = {name for view in views for name, edit in vars(view).items() if edit is not None}
    products = all(stage.row_map.affine is not None for stage in edited.stages)
    if edited.source is row.source and edits <= _AFFINE_EDITS and products:
        return edited
    return "it does more than choose, shift, scale and mix columns"
