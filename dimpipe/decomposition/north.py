"""The sampling error of a component's variance, by the rule of North et al. (1982).

It is the variance times sqrt(2 / n). Scores with a lag-one autocorrelation r tell as much of a
variance as n (1 - r^2) / (1 + r^2) independent ones do (Bretherton et al., 1999).
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.eigen import NEGLIGIBLE
from dimpipe.storage.labels import in_bands
from dimpipe.units import counted

# Few readers interpret a component past this many, so most ties there are only counted.
_LEADING = 10


def sampling_errors(variances: Array, rows: float, autocorrelation: Array) -> Array:
    effective = rows * (1 - autocorrelation**2) / (1 + autocorrelation**2)
    return variances * np.sqrt(2 / np.maximum(effective, 2))


def describe_ties(names: Array, variances: Array, errors: Array) -> list[str]:
    """A line that names the runs of neighbours which lie within an error of each other, if any."""
    tied = (-np.diff(variances) < errors[:-1]) & (variances[1:] > NEGLIGIBLE * variances[0])
    runs = np.flatnonzero(np.diff(tied, prepend=False, append=False)).reshape(-1, 2)
    named = [
        f"{names[first]} {'and' if last == first + 1 else 'to'} {names[last]}"
        for first, last in runs
        if first < _LEADING or first == runs[0, 0]
    ]
    if later := len(runs) - len(named):
        named.append(f"and {counted(later, 'later group')}")
    return [f"too close to tell apart, by North's rule: {', '.join(named)}"] if named else []


def stated_times(data: Dataset) -> list[str]:
    """The dates that the format states or the job keeps. Others would take a parse to look at."""
    kinds = data.source_obs.kinds
    return [name for name in (*data.own_obs, *data.carried) if kinds.get(name) == "date"]


def in_time_order(data: Dataset) -> bool:
    """Whether the rows are a time series: one to a time, going forwards or backwards."""
    times = (data.obs[name] for name in stated_times(data))
    return any(time.kind == "date" and _is_monotonic(time.values) for time in times)


def _is_monotonic(times: Any) -> bool:
    rising, falling, last = True, True, times[:0]
    for band in in_bands(times):
        joined = np.concatenate([last, band])
        rising &= bool((joined[1:] > joined[:-1]).all())
        falling &= bool((joined[1:] < joined[:-1]).all())
        if not (rising or falling):
            return False
        last = joined[-1:]
    return True


def autocorrelation(scores: Dataset | Array) -> Array:
    """The lag-one autocorrelation of each of these centred columns. A dataset takes a pass."""
    if isinstance(scores, Dataset):
        footprint = Footprint(cell=8, summary=4 * 8 * scores.shape[1])
        sums = reduce_blocks(scores, _LagSums.of_block, footprint, label="autocorrelation")
    else:
        sums = _LagSums.of(scores.astype(float, copy=False))
    return sums.products / np.where(sums.squares > 0, sums.squares, 1)


@dataclass(eq=False)
class _LagSums:
    """Sums over a run of rows, and its end rows, which pair with those of the runs beside it."""

    squares: Array
    products: Array
    first: Array
    last: Array

    @classmethod
    def of(cls, rows: Array) -> Self:
        squares = np.einsum("ij,ij->j", rows, rows)
        products = np.einsum("ij,ij->j", rows[1:], rows[:-1])
        return cls(squares, products, rows[0].copy(), rows[-1].copy())

    @classmethod
    def of_block(cls, block: Block) -> Self:
        return cls.of(block.dense())

    def __iadd__(self, later: Self) -> Self:
        self.squares += later.squares
        self.products += later.products + self.last * later.first
        self.last = later.last
        return self
