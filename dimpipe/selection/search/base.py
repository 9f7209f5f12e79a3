"""What every search offers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dimpipe.params import Choice
from dimpipe.selection.search.trials import Trials


@dataclass(frozen=True)
class Extent:
    """How much a search may ask for."""

    subsets: int
    largest: int
    """Free columns in the largest of them."""
    exact: bool = False


class Search(Choice):
    default_max_evaluations: ClassVar[int | None] = None
    """The budget of a search that would not end by itself."""
    default_patience: ClassVar[int | None] = None
    """Under `n_features: auto`, for a search that would otherwise go on to every column."""

    def run(self, trials: Trials, random: np.random.Generator) -> None:
        raise NotImplementedError

    def extent(self, trials: Trials) -> Extent:
        raise NotImplementedError

    def nests(self) -> bool:
        """Whether its subset of each size is the one before and one more, in `trials.entered`."""
        return False

    def describe(self) -> str:
        return self.name.replace("_", " ")
