"""The `svd` step."""

from dataclasses import replace

import numpy as np

from dimpipe.algorithms.moments import column_moments
from dimpipe.algorithms.projection import project
from dimpipe.algorithms.spectrum.solve import Spectrum
from dimpipe.core.dataset import Dataset
from dimpipe.decomposition.linear import Components, LinearProjection
from dimpipe.numerics.arrays import FLOAT64, Array
from dimpipe.numerics.eigen import NEGLIGIBLE


class SVD(LinearProjection):
    """Truncated singular value decomposition, without centring.

    Rows become x @ components.T. Components are in order of singular value; `explained_variance`
    is the variance of each output column, so it need not fall. Passes are as for `pca`.
    """

    name = "svd"
    centres = False

    n_components: Components = 2

    def _variances(self, data: Dataset, found: Spectrum) -> Array:
        """A variance is a mean square less a squared mean; measure it where too much cancels."""
        mean_squares = found.singular_values**2 / (self.n_samples_ - 1)
        doubtful = mean_squares * found.errors > found.variances * found.tolerance
        if not (doubtful & (mean_squares > NEGLIGIBLE * mean_squares[0])).any():
            return found.variances
        centred = replace(data, moments=None).rescaled(self.mean_)
        factor = np.ascontiguousarray(found.axes.T)
        return column_moments(project(centred, factor, dtype=FLOAT64)).variance
