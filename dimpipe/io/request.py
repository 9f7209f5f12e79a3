"""What a reader is asked for, the memory that it may use, and what a plan may leave unread."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from dimpipe.data.alignment import Features
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.data.dates import PARTS
from dimpipe.engine.memory import over_budget
from dimpipe.engine.persist import persist_decompressed
from dimpipe.engine.session import current
from dimpipe.io.options import Input
from dimpipe.storage.labels import BAND, StoredLabels, held_if_short, is_long, labels_from
from dimpipe.storage.masks import is_constant
from dimpipe.storage.scratch import Room
from dimpipe.storage.stored import Stored
from dimpipe.units import MB

QUICK_BYTES = 32 * MB
"""A plan parses or scans no more than this."""

ANNOTATIONS = "obs"
"""Among what a request has `guessed`: the annotations of the rows."""

MOST_UNSPILLED_BYTES = 32 * MB
"""Parsed values beyond this, or beyond a share of the spare memory, go to scratch."""
_UNSPILLED_SHARE = 0.05
# Integers with more distinct values than this, most of them seen once, are not classes.
_FEW_VALUES = 20
# The distinct values that the placeholders of all the files may hold.
_MOST_PLACEHOLDERS = 2**20


@dataclass(frozen=True)
class Part:
    """What a partitioned table states of one of its Parquet files."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    """For each column that the file may lack, its one value there, as an Arrow array."""
    constant: frozenset[str] = frozenset()
    """Those that have the same value in the whole input."""


@dataclass(frozen=True)
class Request:
    """The user's options, with what the calling command needs of a reader."""

    options: Input
    wanted: Features | None = None
    """Take these columns, instead of choosing by `columns` and `exclude`."""
    optional: frozenset[str] = frozenset()
    """The labels that the file may lack; "array" among them means the same of that option."""
    planning: bool = False
    """Only the shape is needed: a long file may be judged from its start."""
    once: bool = False
    """Only one pass will be made, so nothing is worth caching."""
    labels_only: str = ""
    """The label that this file supplies to another. It is read as the target, without features."""
    keys: bool = False
    """Whether a table's columns that are named like ids are read too, to see if they repeat."""
    for_steps: tuple[str, ...] = ()
    """Columns that steps read as annotations, such as covariates."""
    opening: tuple[str, ...] = ()
    """Columns that a text table is being read again for, as annotations."""
    parts: Mapping[Path, Part] = field(default_factory=dict)
    files: int = 1
    """How many files share the memory, and the bytes that a plan may read."""
    own_room: Room | None = None
    """The `room` of a task, which may run in another process."""

    # Readers fill in the rest. Copies made by `replace` share them.
    guessed: set[str] = field(default_factory=set)
    """The labels for which a plan has only placeholders."""
    label_columns: dict[int, str] = field(default_factory=dict)
    """The position and name of the column that was read under `labels_only`."""
    dialects: list[Any] = field(default_factory=list)
    """The dialect of the first text table, with which later ones are compared."""
    table_order: list[str] = field(default_factory=list)
    """The names of the tables' features and categorical columns, in their order."""

    @cached_property
    def set_apart(self) -> set[str]:
        """The columns that options take out of the numeric features."""
        options = self.options
        kept = {*options.keep, *self.for_steps, *filter(None, [options.weights])}
        named = {one for one in options.columns or () if isinstance(one, str)}
        categorical = () if options.categorical == "auto" else options.categorical
        return {*kept - named, *categorical, *self.opening}

    @cached_property
    def annotations(self) -> list[str]:
        """The names that will be asked of `obs`, so that a reader can gather them as it goes."""
        options = self.options
        keys = [key.removeprefix("obs/") for key in options.where]
        names = [*sorted(self.set_apart), *options.keep, *self.for_steps, *keys]
        parts = (name.rpartition(".") for name in [*names, *self.own_labels.values()])
        return list(dict.fromkeys([*names, *(date for date, _, part in parts if part in PARTS)]))

    @cached_property
    def own_labels(self) -> dict[str, str]:
        """The labels that the file itself should hold."""
        return {label: at for label, at in self.options.labels.items() if isinstance(at, str)}

    @property
    def room(self) -> Room:
        """Where this file's parsed values may go."""
        if self.own_room is not None:
            return self.own_room
        in_memory = min(MOST_UNSPILLED_BYTES, int(_UNSPILLED_SHARE * spare_memory()))
        return Room(current().scratch, in_memory // self.files)

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=self.options.model_copy(update=changes))

    def for_many_passes(self, values: Stored) -> Stored:
        """The same values, decompressed only once if they will be read again."""
        return values if self.planning or self.once else persist_decompressed(values, self.files)

    def array(self, present: Container[str]) -> str | None:
        """The array that was asked for, unless it is optional and absent."""
        wanted = self.options.array
        assert not isinstance(wanted, list), "several arrays are read one at a time"
        return None if "array" in self.optional and (wanted or "") not in present else wanted

    def skips(self, size: int) -> bool:
        """Whether this is a plan, and `size` bytes are more than it should read."""
        return self.planning and size * self.files > QUICK_BYTES


def spare_memory() -> int:
    return max(current().memory - current().reserved, 0)


def check_memory(work: str, size: int, otherwise: str = "") -> None:
    """Refuse work that needs `size` bytes at once, if the budget has no room for them."""
    if size > spare_memory():
        raise over_budget(work, current().reserved + size, otherwise)


def placeholder_labels(request: Request, label: str, seen: Any, rows: int) -> Any:
    """Made-up labels for a plan: one for each row, of the same kind as those that were `seen`."""
    if isinstance(seen, Annotation):
        request.guessed.add(ANNOTATIONS)
        return replace(seen, values=labels_from(partial(_repeated, seen.values[:BAND]), rows))
    request.guessed.add(label)
    if label not in ("target", "groups"):
        return labels_from(np.arange, rows)
    seen = np.asarray(seen)
    values = np.unique(seen[seen != ""] if seen.dtype.kind == "O" else seen[np.isfinite(seen)])
    if values.dtype.kind in "iu" and len(values) > max(_FEW_VALUES, len(seen) // 2):
        return _held_if_few(StoredLabels(np.arange, rows), request)
    if not len(values):
        values = np.zeros(1, np.int64)
    if is_long(rows * request.files):
        values = values[:: -(-len(values) // max(_MOST_PLACEHOLDERS // request.files, 256))]
    return _held_if_few(_cycled(values, rows), request)


def _held_if_few(labels: StoredLabels, request: Request) -> Any:
    return labels if is_long(len(labels) * request.files) else labels[:]


def _cycled(values: Any, rows: int) -> StoredLabels:
    if values.dtype.kind == "f":
        return StoredLabels(partial(_repeated, values), rows)
    codes = np.arange(len(values), dtype=np.min_scalar_type(-len(values)))
    return StoredLabels(partial(_repeated, codes), rows, levels=values)


def _repeated(values: Any, start: int, stop: int) -> Any:
    first = start % len(values)
    copies = -(-(first + stop - start) // len(values))
    return np.tile(values, copies)[first : first + stop - start]


def relax_guessed_labels(data: Dataset, request: Request) -> Dataset:
    """Drop placeholder groups, and give a placeholder target at least two classes.

    The first rows of a sorted file may show only one of either, which should not fail a plan.
    """
    if "groups" in request.guessed and data.groups is not None:
        data.source.reader_bytes += data.groups.nbytes  # the run will hold them
        data = replace(data, groups=None)
    if "target" not in request.guessed or data.target is None:
        return data
    target = data.target
    if is_constant(target):
        other = f"not {target[0]}" if target.dtype.kind == "O" else target[0] == 0
        target = held_if_short(_cycled(np.array([target[0], other], target.dtype), len(target)))
    notice = f"{data.name}: the target is judged from a part of it. A run may find more classes."
    return replace(data, target=target, notices=(*data.notices, notice))
