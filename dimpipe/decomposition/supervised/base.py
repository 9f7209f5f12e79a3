"""What `lda` and `pls` share: axes that are learned from a target, and projecting onto them."""

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import Components, Curve, StepFigure
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.base import ComponentStep
from dimpipe.linalg.projection import project
from dimpipe.units import counted

FEW_COLUMNS = 2000
"""Up to this many, one pass for the scatter matrix is quicker than a pass for each product."""


class SupervisedProjection(ComponentStep):
    """Rows become (x - mean) @ components.T. A component that the data lacks is all zeros."""

    def needs_target(self) -> bool:
        return True

    def honours_weights(self) -> bool:
        return True

    def nested_parameter(self) -> str | None:
        return "n_components" if self.checked().n_components else None

    def _transform(self, data: Dataset) -> Dataset:
        factor = np.ascontiguousarray(self.learned()["components"].T)
        return project(self._centered(data), factor, self._numbered(factor.shape[1]))

    def _patterns(self) -> Array:
        return self.learned()["patterns"]

    def _figures(self, title: str, names: tuple[str, str], shares: Array) -> list[StepFigure]:
        """A curve of these shares, one for each component, and then the components."""
        counts = np.arange(1, len(shares) + 1)
        curve = Curve(
            title, names, counts, shares, percent=True, from_zero=True, of_components=True
        )
        return [*([curve] if len(shares) > 1 else []), Components(self._loadings())]

    def notices(self) -> list[str]:
        components = self.learned()["components"]
        found, count = np.count_nonzero(components.any(axis=1)), len(components)
        if found == count:
            return []
        return [
            f"the columns follow the target along only {counted(int(found), 'direction')}, so "
            f"{count - found:,} of the {count:,} components are zeros. Lower n_components."
        ]
