"""Measures how full chosen sparse columns are. The genes that vary are far fuller than most."""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import Workspace
from dimpipe.data.dataset import Dataset
from dimpipe.data.fusing import is_fused
from dimpipe.storage.masks import true_rows

# It reads so many evenly spaced runs, of so many rows.
_RUNS, _RUN_ROWS = 8, 32


def with_measured_density(data: Dataset) -> Dataset:
    """The same values, with the density of a sample, if large data has just had columns chosen."""
    source, view = data.source, data.view
    if view.columns is None or view.density is not None or not is_fused(data):
        return data
    if not all(stage.row_map.density is not None for stage in data.stages):
        return data
    chosen = data.stored_columns()  # sparse row maps leave entries where they are
    starts = np.arange(_RUNS) * data.shape[0] // _RUNS
    entries, rows, workspace = 1, 0, Workspace()
    for start in (starts if data.keep is None else true_rows(data.keep)[starts]).tolist():
        span = slice(start, min(start + _RUN_ROWS, source.shape[0]))
        values = source.read_rows(span, workspace)
        values = values if data.keep is None else values[data.keep[span]]
        entries, rows = entries + values[:, chosen].nnz, rows + values.shape[0]
    return replace(data, view=replace(view, density=min(entries / (rows * len(chosen)), 1)))
