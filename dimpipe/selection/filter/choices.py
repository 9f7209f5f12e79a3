"""The criteria that a job can name."""

from typing import Annotated, Any

from dimpipe.params import OneOf
from dimpipe.selection.filter.distance import Bhattacharyya, Chernoff, Euclidean, Mahalanobis
from dimpipe.selection.filter.information import (
    ConditionalEntropy,
    Consistency,
    Entropy,
    MutualInformation,
)
from dimpipe.selection.filter.redundancy import Cfs, Mrmr
from dimpipe.selection.filter.relief import Relief
from dimpipe.selection.filter.tree import Tree
from dimpipe.selection.filter.univariate import Chi2, Correlation, Cosine, FTest, Variance

FILTERS = (
    *(Euclidean, Mahalanobis, Bhattacharyya, Chernoff),
    *(Entropy, ConditionalEntropy, MutualInformation, Mrmr),
    *(Variance, Correlation, Cosine, Cfs, FTest, Chi2),
    *(Consistency, Relief, Tree),
)
AnyFilter = Annotated[Any, OneOf("criterion", *FILTERS)]
