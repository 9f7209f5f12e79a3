"""The `svd` step."""

from dimpipe.decomposition.pca.linear import Components, LinearProjection


class SVD(LinearProjection):
    """Truncated singular value decomposition, without centring.

    Rows become x @ components.T. Components are in order of singular value; `explained_variance`
    is the variance of each output column, so it need not fall. Passes are as for `pca`.
    """

    name = "svd"
    centres = False

    n_components: Components = 2
