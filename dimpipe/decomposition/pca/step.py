"""The `pca` step."""

from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.pca.linear import LinearProjection


class PCA(LinearProjection):
    """Principal component analysis: the directions of greatest variance.

    Rows become (x - mean) @ components.T, with the training mean. One pass for tall data, two for
    wide data, and about six when both sides are large. Sparse data is centred without filling it.
    """

    name = "pca"
    centres = True

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        rows = super()._fit(data, plan)
        left_out = min(data.shape) - self.n_components_
        rest = max(self.total_variance_ - self.explained_variance_.sum(), 0)
        self.noise_variance_ = float(rest / left_out) if left_out else 0.0
        return rows
