"""What is known of each row, as the design matrix of a linear model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from dimpipe.arrays.core import Array, Matrix, floats_with_nan
from dimpipe.arrays.points import as_dense
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, listing
from dimpipe.storage.labels import BAND, as_text, in_bands, located_bands, mapped_labels, persisted

_DAYS_IN_A_YEAR = {"360_day": 360, "365_day": 365, "noleap": 365, "366_day": 366, "all_leap": 366}
_GREGORIAN_YEAR, _DAY = 365.2425, 86400
_GAP, _NEW_LEVEL = -1, -2


@dataclass(frozen=True, eq=False)
class Covariate:
    """A category, with a term for each level; or a number or a date, with one term."""

    name: str
    kind: str
    levels: Array
    """As text. A number or a date has one, which is empty."""
    center: float = 0.0
    """What is subtracted from a number, or from a date in years since 1970."""

    @classmethod
    def of(cls, name: str, annotation: Annotation, *, categorical: bool) -> Self:
        """From the training rows' annotation."""
        if categorical or annotation.kind in ("category", "text"):
            coded = annotation.as_category()
            assert coded.levels is not None
            return cls(name, "category", as_text(coded.levels)[coded.counts()[:-1] > 0])
        # Summing differences from the first keeps a constant exactly so.
        numbers = mapped_labels(partial(_numbers, annotation.attributes, 0), annotation.values)
        first = float(np.nan_to_num(numbers[0]))
        mean = sum(np.nansum(band - first) for band in in_bands(numbers)) / len(numbers)
        return cls(name, annotation.kind, np.array([""], object), first + mean)

    def encoded(self, data: Dataset, annotation: Annotation) -> Any:
        """For each source row: the place of its level, or its number less the centre."""
        if self.kind == "category":
            coded = annotation.as_category()
            assert coded.levels is not None
            known = {level: at for at, level in enumerate(self.levels)}
            places = [*(known.get(level, _NEW_LEVEL) for level in as_text(coded.levels)), _GAP]
            values = mapped_labels(np.array(places, np.int32).take, coded.values)
        elif annotation.kind == self.kind:
            centered = partial(_numbers, annotation.attributes, self.center)
            values = mapped_labels(centered, annotation.values)
        else:
            raise DataError(
                f'{data.name}: "{self.name}" was a {self.kind} in training, but here it is of the '
                f"kind {annotation.kind}. Write it as it was then."
            )
        values = persisted(values)
        for rows, band in located_bands(data.kept(values)):
            if (bad := band < 0 if self.kind == "category" else ~np.isfinite(band)).any():
                raise self._refusal(data, annotation, rows.start + int(bad.argmax()))
        return values

    def _refusal(self, data: Dataset, annotation: Annotation, row: int) -> DataError:
        [text] = data.kept(annotation).select(slice(row, row + 1)).texts()
        place = data.place_of(row)
        if text is None or self.kind != "category":
            return DataError(
                f'{place}: "{self.name}" is {text or "missing"}, so it cannot be regressed out. '
                'Fill it in, or leave such rows out with "where".'
            )
        return DataError(
            f'{place}: "{self.name}" is "{text}", for which regress_out has no mean, since the '
            f"rows that it was fitted on had only {listing(self.levels)}. Fit on rows of every "
            'level, or leave this one out with "where".'
        )


@dataclass(frozen=True, eq=False)
class Design:
    """The covariates of a source's rows. Its columns, the terms, are indicators and numbers."""

    values: Sequence[Any]
    """For each covariate, what it `encoded`."""
    sizes: Sequence[int]
    """The terms of each."""

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.values)

    def of_rows(self, rows: Array | range) -> Matrix:
        """Those rows of the matrix, as CSR."""
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        shape = len(rows), len(self.values)
        entries, terms = np.ones(shape), np.zeros(shape, np.int32)
        for at, values in enumerate(self.values):
            own = values[index]
            (entries if own.dtype.kind == "f" else terms)[:, at] = own
            terms[:, at] += sum(self.sizes[:at])
        pointers = np.arange(len(rows) + 1, dtype=np.int32) * len(self.values)
        return csr_array((entries.ravel(), terms.ravel(), pointers), (len(rows), sum(self.sizes)))

    def products(self, data: Dataset) -> tuple[Array, Array]:
        """The terms' sums and their uncentred products, over a dataset's rows with its weights."""
        kept = replace(self, values=[data.kept(values) for values in self.values])
        size, count = sum(self.sizes), data.shape[0]
        sums, products = np.zeros(size), csr_array((size, size))
        for start in range(0, count, BAND):
            stop = min(start + BAND, count)
            terms = kept.of_rows(range(start, stop))
            weights = None if data.weighting is None else data.weighting[start:stop]
            weighted = transposed(terms, weights)
            sums += weighted.sum(axis=1)
            products += weighted @ terms
        return sums, as_dense(products)


def transposed(terms: Matrix, weights: Array | None) -> Matrix:
    """`terms.T`, with each row counted by its weight."""
    return (terms if weights is None else terms.multiply(weights[:, None])).T.tocsr()


def _numbers(attributes: Any, center: float, values: Array) -> Array:
    """Floats less the centre, with NaN for a gap. Dates are in years, so that calendars agree."""
    year = _DAY * _DAYS_IN_A_YEAR.get(attributes.get("calendar"), _GREGORIAN_YEAR)
    if values.dtype.kind == "M":
        since_1970 = values.astype("M8[us]") - np.datetime64(0, "s")
        return since_1970 / np.timedelta64(1, "s") / year - center
    numbers = floats_with_nan(values)
    return (numbers / year if "calendar" in attributes else numbers) - center
