"""What a reader is asked for, and the memory that it may use."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import over_budget
from dimpipe.engine.persist import persist_decompressed
from dimpipe.engine.session import current
from dimpipe.errors import DataError
from dimpipe.io.options import Input
from dimpipe.storage.labels import labels_from
from dimpipe.storage.scratch import Room
from dimpipe.storage.stored import Stored
from dimpipe.units import MB

QUICK_BYTES = 32 * MB
"""A plan parses or scans no more than this."""

_MOST_KEPT_BYTES = 32 * MB
_KEPT_SHARE = 0.05


@dataclass(frozen=True)
class Request:
    options: Input
    wanted: Features | None = None
    """Take these columns, instead of choosing by `columns` and `exclude`."""
    optional: frozenset[str] = frozenset()
    """Labels, and "array", if the file need not have them."""
    planning: bool = False
    """Only the shape is needed: a long file may be judged from its start."""
    once: bool = False
    """One pass will be made, so nothing is worth keeping for another."""
    labels_only: str = ""
    """The file is a table of this label, read as its target: its features are not needed."""
    keys: bool = False
    """Whether a table's columns that are named like ids are read too, to see if they repeat."""
    files: int = 1
    """How many share the memory, and a plan's time."""
    guessed: set[str] = field(default_factory=set)
    """The labels that a plan has not read in full; shared with requests made from this one."""
    label_columns: dict[int, str] = field(default_factory=dict)
    """The column that a table of labels was read from, by its position; shared likewise."""
    dialects: list[Any] = field(default_factory=list)
    """How the first text table is written, once it has been read; shared likewise."""

    @property
    def own_labels(self) -> dict[str, str]:
        """The labels that the file itself should hold."""
        return {label: at for label, at in self.options.labels.items() if isinstance(at, str)}

    @property
    def room(self) -> Room:
        kept = min(_MOST_KEPT_BYTES, int(_KEPT_SHARE * spare_memory()))
        return Room(current().scratch, kept // self.files)

    def for_many_passes(self, values: Stored) -> Stored:
        return values if self.planning or self.once else persist_decompressed(values, self.files)

    def array(self, present: Container[str]) -> str | None:
        """The array that was asked for, unless it is optional and absent."""
        wanted = self.options.array
        return None if "array" in self.optional and (wanted or "") not in present else wanted

    def skips(self, size: int) -> bool:
        """Whether so many bytes are too many to go through now."""
        return self.planning and size * self.files > QUICK_BYTES


def spare_memory() -> int:
    return max(current().memory - current().reserved, 0)


def check_memory(work: str, size: int, otherwise: str = "") -> None:
    """Refuse, before it starts, work that cannot be done a part at a time and does not fit."""
    if size > spare_memory():
        raise over_budget(work, current().reserved + size, otherwise)


class NoRowsError(DataError):
    """One file among several may be so."""


def no_rows(name: str) -> NoRowsError:
    return NoRowsError(f"{name} is empty: it has no rows. Check that it was written in full.")


# More values than this, most of them seen once, are measurements and will not come again.
_FEW_VALUES = 20


def placeholder_labels(request: Request, label: str, seen: Any, rows: int) -> Any:
    """Labels for every row, of the same kind as those that were `seen`."""
    request.guessed.add(label)
    if label not in ("target", "groups"):
        return labels_from(np.arange, rows)
    seen = np.asarray(seen)
    values = np.unique(seen[seen != ""] if seen.dtype.kind == "O" else seen[np.isfinite(seen)])
    if values.dtype.kind in "iu" and len(values) > max(_FEW_VALUES, len(seen) // 2):
        return np.arange(rows)
    return np.resize(values, rows) if len(values) else np.zeros(rows, np.int64)


def relax_guessed_labels(data: Dataset, request: Request) -> Dataset:
    """The first rows of a sorted file show one class or one group, which is no cause to refuse."""
    if "groups" in request.guessed and data.groups is not None:
        data.source.reader_bytes += data.groups.nbytes
        data = replace(data, groups=None)
    if "target" not in request.guessed or data.target is None:
        return data
    target = data.target
    if (target == target[0]).all():
        other = f"not {target[0]}" if target.dtype.kind == "O" else target[0] == 0
        target = np.resize(np.array([target[0], other], target.dtype), len(target))
    notice = f"{data.name}: the target is judged from a part of it. A run may find more classes."
    return replace(data, target=target, notices=(*data.notices, notice))
