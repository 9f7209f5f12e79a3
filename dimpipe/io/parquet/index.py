"""The index that pandas notes in a Parquet file: columns, or a range that no column holds."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from dimpipe.errors import DataError
from dimpipe.io.parquet.table import part_of_range
from dimpipe.io.request import Request
from dimpipe.storage.labels import labels_from


@dataclass(frozen=True)
class PandasIndex:
    names: list[str] = field(default_factory=list)
    """The levels that the user named."""
    columns: dict[str, range] = field(default_factory=dict)
    """A range that has a name."""
    numbers: range | None = None
    """One that has none, unless it is the default, which says nothing."""
    lost: bool = False
    """Whether the range is that of a frame of another length, which was split into files."""
    is_default: bool = False

    @classmethod
    def of(cls, name: str, schema: Any, rows: int) -> Self:
        try:
            return cls._noted(schema, rows)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise DataError(
                f"{name}: its note of pandas' index cannot be read ({error}). Write it again."
            ) from None

    @classmethod
    def _noted(cls, schema: Any, rows: int) -> Self:
        levels = (schema.pandas_metadata or {}).get("index_columns", [])
        if not levels or not isinstance(level := levels[0], dict):
            return cls([one for one in levels if one in schema.names and not one.startswith("__")])
        span, name = range(level["start"], level["stop"], level["step"]), level["name"]
        is_default = name is None and (span.start, span.step) == (0, 1)
        if len(span) != rows:
            return cls(lost=True, is_default=is_default)
        if is_default or name in schema.names:
            return cls()
        return cls(numbers=span) if name is None else cls([str(name)], {str(name): span})

    def as_ids(self, name: str, request: Request, *, partitioned: bool) -> Any:
        """The ids of a file that has no column of them, or None."""
        # A writer that appends frames notes only the first's index, but keeps the rows in order.
        if request.options.label_files and self.lost and (partitioned or not self.is_default):
            raise DataError(
                f"{name}: pandas' index was lost when the frame was split, so the rows cannot be "
                "matched to a file of labels. Write it with index=True, or with a column of ids."
            )
        if self.numbers is None:
            return None
        return labels_from(partial(part_of_range, self.numbers), len(self.numbers), request.files)
