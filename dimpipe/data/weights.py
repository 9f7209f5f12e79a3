"""Checks the weights of rows, once, as they come in."""

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.storage.labels import located_bands


def checked_weights(data: Dataset, origin: str) -> Dataset:
    """The dataset, unless its weights cannot be used. `origin` says where they were given."""
    positive = False
    for rows, band in located_bands(data.weights):
        positive |= bool((band > 0).any())
        if len(bad := np.flatnonzero(~np.isfinite(band) | (band < 0))):
            value = "missing" if np.isnan(band[bad[0]]) else f"{band[bad[0]]:g}"
            raise DataError(
                f"{data.place_of(rows.start + int(bad[0]))}, {origin}: the weight is {value}, "
                "but should be a finite number from 0. Correct it, or leave out its row."
            )
    if not positive:
        raise DataError(f"{data.name}, {origin}: every weight is zero. Give some row a weight.")
    return data
