"""The base of steps that learn components: directions among the input columns."""

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import Components, ModelTable, StepFigure, variance_curves
from dimpipe.base.step import Step


class ComponentStep(Step):
    """A subclass learns `components_`, as components x input columns."""

    invertible = True

    def _loadings(self) -> Array:
        """The components as people read them."""
        return self.learned()["components"]

    def _variance_ratios(self) -> Array | None:
        return self.learned()["explained_variance_ratio"]

    def inputs_used(self, outputs: Array) -> Array:
        return self.learned()["components"].any(axis=0)

    def tables(self) -> dict[str, ModelTable]:
        columns = dict(zip(self.get_feature_names_out(), self._loadings(), strict=True))
        return super().tables() | {"loadings": ModelTable(self.feature_labels(), columns)}

    def figures(self) -> list[StepFigure]:
        ratios = self._variance_ratios()
        return [*([] if ratios is None else variance_curves(ratios)), Components(self._loadings())]

    def quality(self) -> str:
        ratios = self._variance_ratios()
        return "" if ratios is None else f"{ratios.sum():.1%} of the variance"
