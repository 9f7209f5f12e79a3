"""Highly variable genes, by the two flavours of Seurat that Scanpy has.

Both compare a gene's variance with that of genes of a like mean, in each batch apart.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Self

import numpy as np

from dimpipe.arrays.core import Array, csr_view, unsigned
from dimpipe.arrays.weights import divisor
from dimpipe.data.annotations import Annotation
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.fusing import before
from dimpipe.data.lookup import row_annotations
from dimpipe.data.row_edits import Logarithm, Scaling
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import stays_sparse
from dimpipe.errors import DataError
from dimpipe.learners.uses_target import LabelledData
from dimpipe.params import doc
from dimpipe.selection.filter.criterion import Filter, Ranking
from dimpipe.selection.search.trials import best_first
from dimpipe.stats.loess import loess
from dimpipe.storage.labels import mapped_labels
from dimpipe.units import MB, counted

# Scanpy's defaults: the bins of means, and the share of the genes in each local regression.
_BINS, _SPAN = 20, 0.3
# A pass sums as many batches as fit in this.
_SUMMARY_BYTES = 24 * MB
# A sum of squares about the mean that is under this share of the one about 0 is only rounding.
_ROUNDING = 1e-11
# No count has a larger logarithm.
_LARGEST_LOGARITHM = 50


@dataclass(eq=False)
class _Sums:
    """Of each column's values and their squares, as columns x 2, for the batches that have rows."""

    by_batch: dict[int, Array]
    least: float
    greatest: float
    whole: bool

    @classmethod
    def of(
        cls, batches: Annotation | None, caps: dict[int, Array], exp: bool, block: Block
    ) -> Self:
        from dimpipe.arrays.entry_loops import capped_sums

        (rows, width), values = block.shape, block.raw
        if block.shift is not None or block.scale is not None:
            values = block.values(np.dtype(float))
        if isinstance(values, np.ndarray):
            columns, starts = np.tile(np.arange(width), rows), np.arange(rows + 1) * width
            values = csr_view(values.astype(float).ravel(), columns, starts, width)
        cells = values.data
        extremes = float(cells.min(initial=0)), float(cells.max(initial=0))
        # The first few settle it for data that is not counts.
        whole = all(np.array_equal(part, np.rint(part)) for part in (cells[:100], cells))
        if exp:
            values = csr_view(np.expm1(cells, dtype=float), values.indices, values.indptr, width)
        codes = np.zeros(rows, int) if batches is None else block.read(batches).values[:]
        parts, uncapped = (values.data, unsigned(values.indices), values.indptr), np.empty(0)
        sums = {
            batch: capped_sums(*parts, codes == batch, caps.get(batch, uncapped), width)
            for batch in np.unique(codes).tolist()
        }
        return cls(sums, *extremes, whole)

    def __iadd__(self, other: Self) -> Self:
        for batch, sums in other.by_batch.items():
            self.by_batch[batch] = self.by_batch.get(batch, 0) + sums
        self.least, self.greatest = min(self.least, other.least), max(self.greatest, other.greatest)
        self.whole &= other.whole
        return self


@dataclass(frozen=True, eq=False)
class _Batches:
    """Some batches, which one pass sums."""

    data: Dataset
    annotation: Annotation | None
    sizes: dict[int, int]

    def sums(self, label: str, caps: dict[int, Array] | None = None, exp: bool = False) -> _Sums:
        summarize = partial(_Sums.of, self.annotation, caps or {}, exp)
        footprint = _footprint(self.data, len(self.sizes))
        return reduce_blocks(self.data, summarize, footprint, label=label)


class _Variability(Filter):
    supervised = False
    takes_gaps = False

    batch: Annotated[
        str | None, doc("An annotation of the rows, such as donor. Each batch is scored apart.")
    ] = None

    def nests(self) -> bool:
        return self.batch is None

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        data = labelled.dataset
        if data.categories:
            raise DataError(
                f'{data.name}: {self.name} is for counts, but "{data.categories[0].name}" is '
                'categorical. Leave it out of "categorical".'
            )
        return access(data, _footprint(data, min(self._count(data), _per_pass(data))))

    def planned_passes(self, labelled: LabelledData) -> int:
        data = labelled.dataset
        return self.passes * math.ceil(self._count(data) / _per_pass(data))

    def held_bytes(self, labelled: LabelledData) -> int:
        # Each batch's scores and ranks, and copies of them while they are combined.
        return 32 * self._count(labelled.dataset) * labelled.dataset.shape[1]

    def _annotation(self, data: Dataset) -> Annotation | None:
        if self.batch is None:
            return None
        return row_annotations(data, [self.batch], "batch")[self.batch].as_category()

    def _count(self, data: Dataset) -> int:
        batches = self._annotation(data)
        return 1 if batches is None or batches.levels is None else max(len(batches.levels), 1)

    def _by_pass(self, data: Dataset) -> Iterator[_Batches]:
        """The batches of two rows or more; one row has no variance."""
        if (annotation := self._annotation(data)) is None:
            yield _Batches(data, None, {0: data.shape[0]})
            return
        own = data.kept(annotation)
        *sizes, gaps = own.counts().tolist()
        if gaps:
            raise DataError(
                f'{data.name}: the batch, "{self.batch}", is missing in {counted(gaps, "row")}. '
                f"Fill it in, or leave those out with \"where: {{{self.batch}: '*'}}\"."
            )
        if not (used := [batch for batch, size in enumerate(sizes) if size > 1]):
            raise DataError(
                f'{data.name}: no two rows share a "{self.batch}", so it is no batch. Name an '
                "annotation such as the donor or the sample."
            )
        for start in range(0, len(used), _per_pass(data)):
            some = {batch: sizes[batch] for batch in used[start : start + _per_pass(data)]}
            rows = data
            if sum(some.values()) < data.shape[0]:
                rows = data.select_rows(mapped_labels(partial(_among, list(some)), own.values))
            yield _Batches(rows, annotation, some)


class Seurat(_Variability, title="seurat"):
    """For counts after `log1p`: a gene's dispersion, in z-scores among genes of a like mean.

    Satija et al. (2015). With batches, genes go by how many batches would choose them, and then by
    their mean score. One pass.
    """

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        data = labelled.dataset
        # The logarithm is to be undone, so a pending one is never taken.
        unlogged, batch_scores = before(data, Logarithm, most=1), []
        for batches in self._by_pass(unlogged):
            found = batches.sums("dispersions", exp=unlogged is data)
            counts = found.greatest > _LARGEST_LOGARITHM or (found.whole and found.greatest > 1)
            if found.least < 0 or (unlogged is data and counts):
                raise DataError(
                    f"{data.name}: seurat is for the logarithms of counts, but the values run from "
                    f'{found.least:.4g} to {found.greatest:.4g}. Put "normalize" and "log1p" '
                    'before it and "standardize" after, or use "seurat_v3" on counts.'
                )
            for batch, rows in batches.sizes.items():
                moments = _mean_and_variance(found.by_batch[batch], rows)
                batch_scores.append(_dispersions(*moments, skips_absent=self.batch is not None))
        scores = np.array(batch_scores)
        known = np.isfinite(scores)
        ranked = np.where(known, scores, -np.inf)
        votes = (known & (ranked >= np.sort(ranked)[:, [-size]])).sum(axis=0)
        # In a batch where a gene is absent it has no vote, and a score of 0.
        scored = (~np.isnan(scores)).sum(axis=0)
        means = np.where(known, scores, 0).sum(axis=0) / divisor(scored)
        order = best_first(np.where(scored > 0, means, means.min() - 1))
        return Ranking(means, order=order[np.argsort(-votes[order], kind="stable")])


class SeuratV3(_Variability, title="seurat_v3"):
    """A gene's variance over the one that its mean predicts, with outliers capped.

    Stuart et al. (2019). It scores the counts as they were before any `normalize` and `log1p`. With
    batches, genes go by their median rank in those that would choose them. Two passes.
    """

    passes = 2

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        data = before(labelled.dataset, Scaling, Logarithm)
        scores = np.array([one for some in self._by_pass(data) for one in _capped_variances(some)])
        ranks = np.argsort([best_first(one) for one in scores], axis=1)
        ranks.sort(axis=0)
        votes, genes = (ranks < size).sum(axis=0), np.arange(data.shape[1])
        medians = (ranks[np.maximum(votes - 1, 0) // 2, genes] + ranks[votes // 2, genes]) / 2
        return Ranking(scores.mean(axis=0), order=np.lexsort((-votes, medians)))


def _dispersions(mean: Array, variance: Array, *, skips_absent: bool) -> Array:
    """NaN for a gene that is constant; -inf for one that is absent, if those are skipped."""
    scores, varies = np.where(skips_absent & (mean == 0), -np.inf, np.nan), variance > 0
    if not varies.any():
        return scores
    levels = np.log1p(mean)
    edges = np.linspace(levels[scores != -np.inf].min(), levels.max(), _BINS + 1)[1:-1]
    bins = np.searchsorted(edges, levels[varies])
    dispersions = np.log(variance[varies] / mean[varies])
    sizes = np.bincount(bins)[bins]
    gaps = dispersions - np.bincount(bins, dispersions)[bins] / sizes
    spreads = np.sqrt(np.bincount(bins, gaps**2)[bins] / divisor(sizes - 1))
    # A gene that is alone in its bin scores 1.
    scores[varies] = np.where(sizes == 1, 1, gaps / np.where(spreads > 0, spreads, np.nan))
    return scores


def _capped_variances(batches: _Batches) -> Iterator[Array]:
    """For each batch, the variances of z-scores by the expected spread, capped at sqrt(rows)."""
    found = batches.sums("means and variances")
    if found.least < 0 or not found.whole:
        raise DataError(
            f"{batches.data.name}: seurat_v3 is for counts, but some values are "
            f"{'negative' if found.least < 0 else 'not whole numbers'}. Read the counts, as with "
            '"array: layers/counts", and change them only by normalize and log1p; or use "seurat".'
        )
    trends, caps = {}, {}
    for batch, rows in batches.sizes.items():
        mean, variance = _mean_and_variance(found.by_batch.pop(batch), rows)
        expected = np.ones(len(mean))
        if (varies := variance > 0).any():
            trend = loess(np.log10(mean[varies]), np.log10(variance[varies]), _SPAN)
            expected[varies] = 10**trend
        trends[batch], caps[batch] = (mean, expected), mean + np.sqrt(rows * expected)
    capped = batches.sums("capped variances", caps).by_batch
    for batch, rows in batches.sizes.items():
        (mean, expected), (sums, squares) = trends[batch], capped[batch].T
        yield (squares - 2 * mean * sums + rows * mean**2) / ((rows - 1) * expected)


def _mean_and_variance(sums: Array, rows: int) -> tuple[Array, Array]:
    mean, squares = sums[:, 0] / rows, sums[:, 1]
    about_mean = squares - rows * mean**2
    return mean, np.where(about_mean > _ROUNDING * squares, about_mean / (rows - 1), 0)


def _among(batches: list[int], codes: Array) -> Array:
    return np.isin(codes, batches)


def _per_pass(data: Dataset) -> int:
    return max(_SUMMARY_BYTES // (16 * data.shape[1]), 1)


def _footprint(data: Dataset, batches: int) -> Footprint:
    sparse = stays_sparse(data)
    footprint = Footprint(cell=8 if sparse else 40, summary=16 * batches * data.shape[1])
    return replace(footprint, densifies=not sparse, sums_in_float32=False, numba=True)
