"""Labels and features of a matrix whose file describes its rows, as PLINK's and GCT do."""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import Array, floats_with_nan
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, suggestion
from dimpipe.io.columns import lookup_of, option_name, select_from_matrix, whole_if_possible
from dimpipe.io.request import Request
from dimpipe.storage.flat import Coding, decoded


def select_from_annotated(data: Dataset, request: Request) -> Dataset:
    """Take each label from `obs`, or else from the matrix, and then choose the features."""
    codes, obs, in_matrix = request.options.missing_numbers, data.source_obs, {}
    data = replace(data, source=decoded(data.source, Coding(codes)))
    for label, name in request.own_labels.items():
        if name in obs:
            data = data.labelled(label, _label(obs[name], request))
        elif lookup_of(data).find(name):
            in_matrix[label] = name
        elif label not in request.optional:
            hint = suggestion(name, [*obs, *lookup_of(data).names])
            raise DataError(f'{data.name} has no "{name}" for "{option_name(label)}". {hint}')
    return select_from_matrix(data, request, in_matrix)


def _label(annotation: Annotation, request: Request) -> Array:
    """Numbers with NaN for a gap, or text with ""."""
    options = request.options
    if annotation.kind == "number":
        numbers = floats_with_nan(annotation.values[:])
        numbers[np.isin(numbers, options.missing_numbers)] = np.nan
        return whole_if_possible(numbers)
    texts = annotation.texts()
    return np.where(annotation.gaps() | np.isin(texts, options.missing_values), "", texts)


def refuse_transpose(name: str, request: Request) -> None:
    if request.options.transpose:
        raise DataError(
            f"{name}: its format says which way the samples lie, and they are read as rows. Remove "
            '"transpose".'
        )
