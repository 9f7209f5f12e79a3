"""Kernel PCA (Schölkopf, Smola and Müller, 1998) on landmarks."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field, WrapValidator

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType
from dimpipe.arrays.points import matrix_bytes
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.base.outputs import Curve, StepFigure
from dimpipe.base.step import Step, StepPlan, require_rows
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.decomposition.kernel_pca.nystrom import (
    TOLERANCES,
    KernelComponents,
    exact_components,
    kernel_block,
    nystrom_components,
)
from dimpipe.decomposition.kernel_pca.planning import IN_FLOAT64, plan_kernel_pca
from dimpipe.errors import DataError, JobError
from dimpipe.linalg.kernels.kernel import (
    HAVE_GAMMA,
    Kernel,
    KernelColumns,
    KernelName,
    default_gamma,
)
from dimpipe.params import Count, Seed, doc
from dimpipe.stats.landmarks import Placement, choose_landmarks, point_dtype
from dimpipe.units import counted, first_few

# With a larger error in the kernel matrix, the trailing components are not to be trusted.
_POOR_APPROXIMATION = 0.1

Width = Annotated[float, Field(gt=0)] | None
NameOrFunction = Annotated[
    KernelName,
    WrapValidator(lambda value, by_name: value if callable(value) else by_name(value)),
]


class KernelPCA(Step):
    """Principal components in a kernel's feature space, by Nyström's approximation.

    One pass draws the landmarks and one fits. Memory grows as landmarks², and not with the rows.
    With no more rows than landmarks, the result is exact.
    """

    name = "kernel_pca"
    dimensions = {
        "landmarks": ("landmark", "feature"),
        "weights": ("landmark", "component"),
        "offsets": ("component",),
        "eigenvalues": ("component",),
        "explained_variance": ("component",),
        "origin": ("feature",),
    }

    n_components: Annotated[
        Count | None, doc("How many to keep. Empty keeps all that have a positive eigenvalue.")
    ] = None
    kernel: Annotated[NameOrFunction, doc("The kernel; in Python, also a function.")] = "rbf"
    gamma: Annotated[
        Width, doc("The scale of rbf, laplacian, poly and sigmoid. By default, from the data.")
    ] = None
    sigma: Annotated[Width, doc("The width of rbf, in place of gamma = 1 / (2 sigma²).")] = None
    degree: Annotated[Count, doc("The degree of poly.")] = 3
    coef0: Annotated[float, doc("The constant term of poly and sigmoid.")] = 1.0
    n_landmarks: Annotated[Count, doc("More are more accurate; time grows as the square.")] = 2000
    landmarks: Annotated[Placement, doc("Cluster centres of a sample, or rows at random.")] = (
        "kmeans"
    )
    random_state: Seed = None

    def saved_parameters(self) -> dict[str, Any]:
        if callable(self.kernel):
            raise JobError(
                f"{self.name}: a kernel that is a function cannot be saved, since a result holds "
                "no code. Name a kernel, or call KernelPCA in Python without a job."
            )
        return super().saved_parameters()

    def plan(self, data: Dataset) -> StepPlan:
        count, parameters = self._landmark_count(data), self.checked()
        choices, reading = plan_kernel_pca(data, self.kernel, count, parameters.landmarks)
        wanted, exact = parameters.n_components or count, count == data.shape[0]
        how = "exact, on every row" if exact else f"{count:,} {parameters.landmarks} landmarks"
        row_map = replace(
            data.meta(wanted).stages[-1].row_map,  # with a kernel's memory, not a product's
            row_bytes=choices.footprints[IN_FLOAT64].line,
            held_bytes=3 * choices.landmark_bytes,
        )
        return StepPlan(
            f"{self._kernel_name()} kernel, {how}",
            1 if exact else 2,
            reading,
            output=data.mapped(row_map),
            more_passes="" if exact else "one more if rounding proves larger than foreseen",
            model_bytes=choices.landmark_bytes + 8 * count * wanted,
            choices=choices,
        )

    def _landmark_count(self, data: Dataset) -> int:
        """The number of landmarks, once the parameters are checked against the data."""
        require_rows(data, self.name)
        parameters = self.checked()
        if parameters.sigma and (parameters.gamma or parameters.kernel != "rbf"):
            remedy = "Remove it, or remove gamma" if parameters.kernel == "rbf" else "Remove it"
            raise JobError(
                f'{self.name}: "sigma" is another way to give the rbf kernel its "gamma". {remedy}.'
            )
        count = min(parameters.n_landmarks, data.shape[0])
        if (parameters.n_components or 0) > count:
            limit = counted(count, "row" if count == data.shape[0] else "landmark")
            raise DataError(
                f"{data.name}: {self.name} was asked for {parameters.n_components:,} components, "
                f"but {limit} can give at most {count:,}. Lower n_components."
            )
        return count

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        parameters, choices = self.checked(), plan.choices
        count, seed = choices.n_landmarks, parameters.random_state or 0
        wanted = parameters.n_components or count
        chosen = choose_landmarks(data, count, parameters.landmarks, seed, choices.sparse)
        if parameters.kernel in HAVE_GAMMA:
            given = 0.5 / parameters.sigma**2 if parameters.sigma else parameters.gamma
            self.gamma_ = given or default_gamma(parameters.kernel, chosen.drawn, seed)
        kernel = self._kernel().placed(chosen.points)
        if count == data.shape[0]:
            found = exact_components(data, kernel, chosen.points, wanted)
        else:
            found = nystrom_components(data, kernel, chosen, wanted, choices.footprints)
        self.landmarks_, self.origin_, self.unit_ = chosen.points, kernel.origin, kernel.unit
        self._store(data, found, kernel.amplitude)

    def _store(self, data: Dataset, found: KernelComponents, amplitude: float) -> None:
        """Store components with the kernel's internal scaling undone, and zeros for absent ones."""
        self.n_samples_ = data.shape[0]
        self.n_components_ = self.checked().n_components or max(len(found.eigenvalues), 1)
        padding = (0, self.n_components_ - len(found.eigenvalues))
        with np.errstate(over="ignore"):
            self.eigenvalues_ = np.pad(found.eigenvalues * amplitude * amplitude, padding)
        if not np.isfinite(self.eigenvalues_).all():
            raise DataError(
                f"{data.name}: the eigenvalues of this kernel are over 1e308. Lower gamma or "
                "degree, or leave gamma to be chosen from the data."
            )
        self.explained_variance_ = self.eigenvalues_ / (data.shape[0] - 1)
        self.weights_ = np.pad(found.weights * amplitude, ((0, 0), padding))
        self.offsets_ = np.pad(found.offsets * amplitude, padding)
        self.approximation_error_ = found.approximation_error

    def _kernel(self) -> Kernel:
        given = self.checked()
        return Kernel(given.kernel, getattr(self, "gamma_", 1.0), given.degree, given.coef0)

    def _kernel_name(self) -> str:
        return "custom" if callable(self.kernel) else self.kernel

    def _transform(self, data: Dataset) -> Dataset:
        kernel = replace(self._kernel(), origin=self.origin_, unit=self.unit_)
        # Skip landmarks with no weight, but keep one so that the shapes hold.
        used = np.flatnonzero(self.weights_.any(axis=1)) if self.weights_.any() else [0]
        points, weights = self.landmarks_[used], self.weights_[used]
        in_range = squares_suit_float32(self.explained_variance_[:1])
        precision = self._precision(data, kernel) if in_range else FLOAT64
        dtype = data.float_dtype if in_range else FLOAT64
        columns = kernel.against(points, precision)
        scores = partial(_scores, columns, weights.astype(precision), self.offsets_, dtype)
        affine = None
        if self.kernel == "linear":
            matrix = kernel.stretch * (columns.columns @ weights)
            affine = matrix, -(self.origin_ @ matrix + self.offsets_)
        if self.kernel in ("linear", "cosine") and not columns.sparse:
            axes = columns.columns @ weights
            scores = partial(_linear_scores, kernel, axes, self.offsets_, dtype)
        row_map = RowMap(
            scores,
            self.n_components_,
            dtype,
            row_bytes=self._transform_row_bytes(columns),
            held_bytes=2 * matrix_bytes(columns.points) + weights.nbytes,
            affine=affine,
        )
        return data.mapped(row_map, self._numbered(self.n_components_))

    def _precision(self, data: Dataset, kernel: Kernel) -> DType:
        """float32 if its rounding errors, summed with the weights, are tiny beside every score."""
        if point_dtype(data) != FLOAT32 or self.landmarks_.dtype != FLOAT32:
            return FLOAT64
        rounding = kernel.rounding(self.landmarks_, FLOAT32)
        if rounding > TOLERANCES[FLOAT32]:
            return FLOAT64
        noise = rounding * np.linalg.norm(self.weights_, axis=0)
        allowed = 10 * TOLERANCES[FLOAT32] * np.sqrt(self.explained_variance_)
        return FLOAT32 if (noise <= allowed).all() else FLOAT64

    def _transform_row_bytes(self, columns: KernelColumns) -> int:
        copies = 4 if columns.sparse or callable(self.kernel) else 1
        row = 3 * matrix_bytes(columns.points) // columns.count
        return columns.dtype.itemsize * (copies * columns.count + self.n_components_) + row

    def nested_parameter(self) -> str | None:
        return "n_components" if isinstance(self.checked().n_components, int) else None

    def _names_out(self, names_in: Array) -> Array:
        return self._numbered(self.n_components_)

    def figures(self) -> list[StepFigure]:
        variances, title = self.explained_variance_, "Variance of each component"
        if len(variances) < 2:
            return []
        names, counts = ("Component", "Variance"), np.arange(1, len(variances) + 1)
        return [
            Curve(title, names, counts, variances, from_zero=True, wide=True, of_components=True)
        ]

    def findings(self) -> list[str]:
        variances, count = self.explained_variance_, self.landmarks_.shape[0]
        leading = first_few(variances, "{:.3g}", 5)
        kernel = f"{self._kernel_name()} kernel"
        if hasattr(self, "gamma_"):
            chosen = " (from the data)" if self.gamma is None and self.sigma is None else ""
            kernel += f", gamma {self.gamma_:.4g}{chosen}"
        quality = (
            f"{counted(count, 'landmark')}; on other rows the kernel matrix is off by "
            f"{self.approximation_error_:.2%}"
        )
        return [
            f"{counted(len(variances), 'component')} with variances {leading}",
            kernel,
            "exact: every row is a landmark" if count == self.n_samples_ else quality,
        ]

    def notices(self) -> list[str]:
        notices = []
        if empty := int(np.count_nonzero(self.eigenvalues_ == 0)):
            notices.append(
                f"the last {empty:,} of {counted(self.n_components_, 'component')} have no "
                "positive eigenvalue, and are zero. Ask for fewer, or change the kernel."
            )
        if self.approximation_error_ > _POOR_APPROXIMATION:
            notices.append(
                f"the landmarks miss {self.approximation_error_:.0%} of the kernel matrix. Raise "
                "n_landmarks, or widen the kernel with a lower gamma."
            )
        return notices


def _scores(
    columns: KernelColumns, weights: Array, offsets: Array, dtype: DType, block: Block
) -> Array:
    return (kernel_block(columns, block) @ weights - offsets).astype(dtype, copy=False)


def _linear_scores(
    kernel: Kernel, axes: Array, offsets: Array, dtype: DType, block: Block
) -> Array:
    """For a kernel that is a plain inner product, the weighted landmarks add up to axes."""
    return (kernel.coordinates(block.dense(), FLOAT64) @ axes - offsets).astype(dtype, copy=False)
