"""The searches that a job can name."""

from typing import Annotated, Any

from dimpipe.params import OneOf
from dimpipe.selection.search.stochastic import (
    Annealing,
    AntColony,
    Genetic,
    ParticleSwarm,
    Random,
)
from dimpipe.selection.search.systematic import Backward, Exhaustive, Forward, Rank

SEARCHES = Rank, Exhaustive, Forward, Backward, Random, Genetic, AntColony, ParticleSwarm, Annealing
AnySearch = Annotated[Any, OneOf("search", *SEARCHES)]
