"""The gaps that `impute` fills in rows that it was not fitted on."""

from collections.abc import Sequence

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.step import Step
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, listing
from dimpipe.preprocessing.impute import Impute
from dimpipe.stats.column_stats import missing_counts
from dimpipe.units import counted

# In fewer rows, a column may well be empty by chance.
_FEWEST_ROWS = 20


def count_gaps(step: Impute, data: Dataset, later: Sequence[Step]) -> Array:
    """Each column's gaps. Refuses to make up the whole of a column that the output depends on."""
    data = step.features.taken_from(data)
    rows, width = data.shape
    gaps = missing_counts(data)
    had_values = step.n_missing_ < step.n_samples_seen_
    invented = (gaps == rows) & had_values & _used_columns(later, width)
    if rows < _FEWEST_ROWS or not invented.any():
        return gaps
    known = step.features.names if data.columns is None else data.columns
    names = np.arange(width).astype(str) if known is None else known
    raise DataError(
        f"{data.name}: {counted(int(invented.sum()), 'column')} that the model uses had values in "
        f"training, but none in these {rows:,} rows: {listing(names[invented].tolist())}. impute "
        'would make up every one. Supply the values, or fit again with them under "exclude".'
    )


def _used_columns(steps: Sequence[Step], width: int) -> Array:
    """Which of the columns that go into these steps can change what comes out."""
    used = np.ones(len(steps[-1].get_feature_names_out()) if steps else width, bool)
    for step in reversed(steps):
        used = step.inputs_used(used)
    return used
