"""The criteria that a job can name."""

from typing import Annotated, Any

from dimpipe.declare import OneOf
from dimpipe.selection.filters.dependence import Chi2, Correlation, Cosine, FTest, Variance
from dimpipe.selection.filters.distance import Bhattacharyya, Chernoff, Euclidean, Mahalanobis
from dimpipe.selection.filters.information import (
    ConditionalEntropy,
    Consistency,
    Entropy,
    MutualInformation,
)
from dimpipe.selection.filters.redundancy import Cfs, Mrmr
from dimpipe.selection.filters.relief import Relief
from dimpipe.selection.filters.tree import Tree

FILTERS = (
    *(Euclidean, Mahalanobis, Bhattacharyya, Chernoff),
    *(Entropy, ConditionalEntropy, MutualInformation, Mrmr),
    *(Variance, Correlation, Cosine, Cfs, FTest, Chi2),
    *(Consistency, Relief, Tree),
)
AnyFilter = Annotated[Any, OneOf("criterion", *FILTERS)]
