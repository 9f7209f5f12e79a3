"""The subsets of one round of a forward search, held as arrays: there may be very many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.stats.columns import Subset


@dataclass(frozen=True, eq=False)
class Additions(Sequence[Subset]):
    """Subsets that each add one column to those that they share."""

    shared: Array
    added: Array

    @cached_property
    def members(self) -> Array:
        """A sorted row for each subset."""
        members = np.empty((len(self), len(self.shared) + 1), np.intp)
        members[:, :-1], members[:, -1] = self.shared, self.added
        return np.sort(members, axis=1)

    def __len__(self) -> int:
        return len(self.added)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, added=self.added[index])
        return tuple(self.members[index].tolist())

    def __iter__(self) -> Iterator[Subset]:
        return map(tuple, self.members.tolist())


def subset_sizes(subsets: Sequence[Subset]) -> Array:
    if isinstance(subsets, Additions):
        return np.full(len(subsets), len(subsets.shared) + 1)
    return np.fromiter(map(len, subsets), np.intp, len(subsets))


def subsets_at(subsets: Sequence[Subset], places: Sequence[int] | Array) -> Sequence[Subset]:
    """Those at these places, which are in increasing order."""
    if len(places) == len(subsets):
        return subsets
    if isinstance(subsets, Additions):
        return replace(subsets, added=subsets.added[places])
    return [subsets[place] for place in places]
