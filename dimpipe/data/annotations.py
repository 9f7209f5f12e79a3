"""`obs` and `var`: typed tables that say what the rows and the columns of a dataset are."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data import dates
from dimpipe.errors import DataError
from dimpipe.storage.labels import as_text, in_bands, located_bands, mapped_labels
from dimpipe.storage.masks import selected

Kind = Literal["category", "date", "number", "text"]


@dataclass(frozen=True, eq=False)
class Annotation:
    """One value for each row, or for each column.

    | Kind | `values` | A gap |
    |---|---|---|
    | category | Integer codes into `levels`. Booleans have the levels False and True | -1 |
    | date | datetime64, or seconds since 1970 in the calendar that an attribute names | NaT |
    | number | Any type of number | NaN, or masked among integers |
    | text | Objects | None |
    """

    values: Any
    """An array, or `StoredLabels` if they stay on disk."""
    levels: Array | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """JSON values: `units`, `calendar`, `timezone`, `ordered`, and `stored_as` ("text" for a
    category that the file has as plain text, or a decimal's Arrow type).
    """

    @classmethod
    def of(cls, values: Any, **attributes: Any) -> Self:
        """Plain values, of the kind that their type shows."""
        if values.dtype.kind == "b":
            return cls(mapped_labels(_boolean_codes, values), np.array([False, True]), attributes)
        if values.dtype.kind in "STU":
            values = mapped_labels(as_text, values)
        return cls(values, None, attributes)

    @classmethod
    def constant(cls, text: str, length: int) -> Self:
        codes = np.ndarray(length, np.int8, b"\0", strides=(0,))  # a quicker `broadcast_to`
        return cls(codes, np.array([text], object))

    @classmethod
    def category(cls, texts: Sequence[str], levels: Iterable[str]) -> Self:
        """The texts as codes into these distinct levels, which must include them all."""
        codes = {level: code for code, level in enumerate(levels)}
        values = np.fromiter(map(codes.__getitem__, texts), np.int32, len(texts))
        return cls(values, np.array(list(codes), object))

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.decoded(), dtype)

    @property
    def kind(self) -> Kind:
        if self.levels is not None:
            return "category"
        if self.values.dtype.kind == "M" or "calendar" in self.attributes:
            return "date"
        return "text" if self.values.dtype.kind == "O" else "number"

    def select(self, index: Any) -> Self:
        """Some of the values. A mask leaves them on disk; a slice or positions read them."""
        return replace(self, values=selected(self.values, index))

    def bands(self) -> Iterator[Self]:
        return (replace(self, values=band) for band in in_bands(self.values))

    def located_bands(self) -> Iterator[tuple[slice, Self]]:
        """As `bands`, each after its rows."""
        return ((rows, replace(self, values=band)) for rows, band in located_bands(self.values))

    def mapped(self, function: "Callable[[Annotation], Array]") -> Any:
        """An elementwise function of it. Of values on disk, it is taken as they are read."""
        return mapped_labels(partial(_of_band, function, replace(self, values=None)), self.values)

    def gaps(self) -> Array:
        """A mask of the missing values."""
        values = self.values[:]
        if self.levels is not None:
            return values < 0
        if values.dtype.kind == "O":
            return np.equal(values, np.array(None))
        return np.isnan(values) if values.dtype.kind in "fM" else np.ma.getmaskarray(values)

    def decoded(self) -> Array:
        """The values themselves, in memory. A gap is None, unless their type has a NaN."""
        values, gaps = self.values[:], self.gaps()
        if self.levels is not None:
            levels = np.append(self.levels.astype(object), [None]) if gaps.any() else self.levels
            return levels[values]
        if values.dtype.kind in "iu" and gaps.any():
            return np.where(gaps, np.array(None), np.ma.getdata(values).astype(object))
        return np.ma.getdata(values)

    def texts(self) -> Array:
        """The values as text, with None for gaps."""
        if self.levels is not None:
            return np.append(as_text(self.levels), [None])[self.values[:]]
        values = np.ma.getdata(self.values[:])
        texts = dates.as_text(values, self.attributes) if self.kind == "date" else as_text(values)
        return np.where(self.gaps(), np.array(None), texts)

    def as_category(self) -> "Annotation":
        """The same values as a category, whose sorted levels are found band by band."""
        if self.levels is not None:
            return self
        if self.kind == "date":
            return Annotation(self.mapped(Annotation.texts)).as_category()
        distinct = [np.unique(np.ma.getdata(band.values)[~band.gaps()]) for band in self.bands()]
        levels = np.unique(np.concatenate(distinct))
        return Annotation(mapped_labels(partial(_codes_in, levels), self.values), levels)

    def counts(self) -> Array:
        """For a category: how often each level occurs, and last, a gap."""
        assert self.levels is not None
        size = len(self.levels) + 1
        each = (np.bincount(band.astype(np.intp) + 1, None, size) for band in in_bands(self.values))
        return np.roll(sum(each, np.zeros(size, np.int64)), -1)

    def date_part(self, part: str) -> "Annotation":
        """The category that one of `dates.PARTS` makes of a date."""
        values = mapped_labels(partial(dates.part_of, part, self.attributes), self.values)
        if part == "year":
            return Annotation(values).as_category()
        return Annotation(mapped_labels(_filled_codes, values), dates.LEVELS[part])


def _boolean_codes(values: Array) -> Array:
    return _filled_codes(values.astype(np.int8))


def _filled_codes(codes: Array) -> Array:
    return np.ma.filled(codes, -1)


def _codes_in(levels: Array, values: Array) -> Array:
    present, codes = ~Annotation(values).gaps(), np.full(len(values), -1, np.int32)
    codes[present] = np.searchsorted(levels, np.ma.getdata(values)[present])
    return codes


def _of_band(function: Callable[[Annotation], Array], like: Annotation, values: Array) -> Array:
    return function(replace(like, values=values))


Opener = Callable[[Sequence[str]], Mapping[str, Annotation]]


class Annotations(Mapping[str, Annotation]):
    """A table of annotations. A date also offers its parts, such as `time.month`.

    Columns may be left unopened until they are asked for, so that unused ones cost nothing.
    """

    def __init__(self, columns: Mapping[str, Annotation] | None = None) -> None:
        self._opened = dict(columns or {})
        self.kinds: dict[str, Kind] = {name: one.kind for name, one in self._opened.items()}
        """Each column's kind. For an unopened one, it is as far as the file's start shows."""
        self._open: Opener | None = None

    @classmethod
    def lazy(cls, kinds: Mapping[str, Kind], opener: Opener) -> "Annotations":
        """A table whose `opener`, which must be picklable, opens several columns at once."""
        table = cls()
        table.kinds, table._open = dict(kinds), opener
        return table

    def __repr__(self) -> str:
        columns = ", ".join(f"{name} ({kind})" for name, kind in self.kinds.items())
        return f"<Annotations: {columns or 'none'}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self.kinds)

    def __len__(self) -> int:
        return len(self.kinds)

    def __contains__(self, name: object) -> bool:
        date, _, part = str(name).rpartition(".")
        return name in self.kinds or (
            part in dates.PARTS and self.kinds.get(date) in ("date", "text")
        )

    def __getitem__(self, name: str) -> Annotation:
        if name not in self:
            raise KeyError(name)
        if name in self.kinds:
            return self.opened([name])[name]
        date, _, part = name.rpartition(".")
        if self[date].kind != "date":
            raise DataError(
                f'Not all of "{date}" is dates, so it has no {part}. Write them as in 2024-01-31.'
            )
        return self[date].date_part(part)

    def __or__(self, other: "Annotations") -> "Annotations":
        """The columns of both. Of two with one name, the other's."""
        if not self or not other:
            return self or other
        return self.lazy(self.kinds | other.kinds, partial(_from_either, self, other))

    def opened(self, names: Iterable[str]) -> dict[str, Annotation]:
        """These columns. Opening them together reads a text file only once."""
        names = list(names)
        wanted = (name if name in self.kinds else name.rpartition(".")[0] for name in names)
        if closed := [name for name in dict.fromkeys(wanted) if name not in self._opened]:
            assert self._open is not None
            self._opened |= self._open(closed)
            self.kinds |= {name: self._opened[name].kind for name in closed}
        return {name: self._opened[name] if name in self.kinds else self[name] for name in names}

    def of_kind(self, *kinds: Kind) -> dict[str, Annotation]:
        likely = self.opened(name for name, kind in self.kinds.items() if kind in kinds)
        return {name: one for name, one in likely.items() if one.kind in kinds}

    def only(self, names: Collection[str]) -> "Annotations":
        return self.lazy({name: self.kinds.get(name, "category") for name in names}, self.opened)

    def select(self, index: Array) -> "Annotations":
        """The entries under a mask, or at some positions."""
        return self.lazy(self.kinds, partial(_selected, self, index)) if self else self

    def to_pandas(self) -> Any:
        """The table in memory, as a data frame."""
        import pandas

        return pandas.DataFrame({name: _series(one) for name, one in self.opened(self).items()})


def _from_either(
    first: Annotations, second: Annotations, names: Sequence[str]
) -> dict[str, Annotation]:
    later = [name for name in names if name in second.kinds]
    return first.opened(name for name in names if name not in later) | second.opened(later)


def _selected(table: Annotations, index: Array, names: Sequence[str]) -> dict[str, Annotation]:
    return {name: one.select(index) for name, one in table.opened(names).items()}


def _series(annotation: Annotation) -> Any:
    import pandas

    values, about = annotation.values[:], annotation.attributes
    if annotation.levels is not None and annotation.levels.dtype.kind == "b":
        booleans = annotation.decoded()
        return booleans if booleans.dtype.kind == "b" else pandas.array(booleans, "boolean")
    if annotation.levels is not None:
        levels = pandas.Index(annotation.levels)
        return pandas.Categorical.from_codes(values, levels, about.get("ordered", False))
    if "calendar" in about:
        return annotation.texts()
    if "timezone" in about:
        return pandas.DatetimeIndex(values, tz="UTC").tz_convert(about["timezone"])
    if np.ma.is_masked(values):
        return pandas.arrays.IntegerArray(values.data, values.mask)
    return np.ma.getdata(values)
