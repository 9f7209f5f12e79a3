"""Finds, by arithmetic, rows at a table's head or foot that are no samples: totals, means, axes.

Small or sparse tables add up by chance, so a match counts only as far as it is surprising.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.stored import Stored
from dimpipe.units import MB

EDGE_ROWS = 4
"""How many rows at each end are suspected."""

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 100, 100
_FEWEST_OTHERS, _FEWEST_SUMMED = 5, 3
# Surprise is -log10 of the chance that an ordinary row matches as well. Under five rows need more.
_CONVINCING, _CONVINCING_OF_FEW, _NOTABLE = 4, 9, 2
_UNITS = 10.0 ** -np.arange(9)[:, None]
# A shock in a series lies a few ranges outside the rest; an axis over spectra lies hundreds.
_FAR_RANGES, _NEARLY_ALL = 20, 0.8
# The rank correlation of a sorted table. Sizes in even steps reach only twice their median.
_SORTED, _SKEWED = 0.7, 2.2

Finding = Literal["total", "partial", "mean", "far"]


@dataclass(frozen=True)
class Suspect:
    """The outermost rows at one end of a table, of which at least one is no ordinary sample."""

    at_head: bool
    count: int
    row: int
    """The row that gave them away."""
    finding: Finding
    certain: bool = False
    """Whether they are all totals, or totals and means."""


@dataclass(frozen=True)
class _Match:
    finding: Finding
    surprise: float


class Tally:
    """The sums, and the first and last rows, of evenly spaced columns of a table."""

    def __init__(self, width: int) -> None:
        self.columns = slice(None, None, width // _SAMPLE_COLUMNS + 1)
        self.first = self.last = np.empty((0, len(range(width)[self.columns])))
        self.sums, self.counts = np.zeros((2, self.first.shape[1]))
        self.height = 0

    @np.errstate(all="ignore")
    def add(self, values: Array) -> None:
        values = values[:, self.columns]
        sums = np.einsum("ij->j", values)  # far quicker than `sum`, down a few columns
        if np.isnan(sums).any():
            gaps = np.isnan(values)
            sums = np.einsum("ij->j", np.where(gaps, 0, values))
            self.counts -= np.einsum("ij->j", gaps, dtype=np.intp)
        self.sums += sums
        self.counts += len(values)
        self.height += len(values)
        room = _SAMPLE_ROWS - len(self.first)
        self.first = np.concatenate([self.first, values[:room]])
        self.last = np.concatenate([self.last, values[room:][-_SAMPLE_ROWS:]])[-_SAMPLE_ROWS:]


@np.errstate(all="ignore")
def find_suspects(tally: Tally, values: Stored, *, like_rows: bool) -> list[Suspect]:
    """What is suspect at each end. Unless `like_rows`, rows may be in units of their own."""
    if tally.height <= _FEWEST_SUMMED or not len(tally.sums):
        return []
    sample = np.concatenate([tally.first, tally.last])
    found = _summaries(tally, sample)
    if found or not like_rows:
        return found
    far = (_far_rows(tally, sample, values, at_head) for at_head in (True, False))
    return [one for one in far if one]


def _summaries(tally: Tally, sample: Array) -> list[Suspect]:
    """Try every way to set rows apart at the two ends, and keep the one that explains them best."""
    depth = min(EDGE_ROWS, tally.height - _FEWEST_SUMMED)
    edges = np.stack([sample[:depth], sample[::-1][:depth]])
    present = ~np.isnan(edges)
    # The axes are: total or mean; rows set apart at the head, and at the foot; columns.
    sums = _without_edges(tally.sums, np.where(present, edges, 0))
    counts = _without_edges(tally.counts, present)
    divisors = np.stack([np.ones_like(counts), counts])
    middle = sample[max(len(sample) // 2 - 5, 0) :][:10]
    unit, own_unit = _last_place(middle).min(axis=0), _last_place(edges)
    # Each rounded term errs evenly within half a unit. Three deviations of their sum are allowed.
    drift = (unit * np.sqrt(0.75 * counts) + 1e-4 * np.abs(sums)) / divisors
    most = 0.05 * np.nansum(np.abs(sample), axis=0) / len(sample) * counts / divisors

    # Two axes are added before the columns: the end, and the depth of the row that is tried.
    spread_out = np.s_[..., None, None, :]
    targets = (sums / divisors)[spread_out]
    tolerances = np.minimum(drift[spread_out] + own_unit / 2, most[spread_out])
    close = np.count_nonzero(np.abs(edges - targets) <= tolerances, axis=-1)
    filled = np.maximum(present.sum(axis=-1), 1)
    hopeful = np.stack([2 * close[0] >= filled, close[1] == filled])

    bodies: dict[tuple[int, int], dict[tuple[int, int], _Match]] = {}
    for is_mean, head, foot, end, at in np.argwhere(hopeful).tolist():
        others = tally.height - head - foot
        # Among very few rows, a mean counts only beside a total. Those are tried first.
        alone = is_mean and (head, foot) not in bodies
        if at >= (head, foot)[end] or others < (_FEWEST_OTHERS if alone else _FEWEST_SUMMED):
            continue
        match = _match(
            edges[end, at],
            sample[head : len(sample) - foot],
            targets[is_mean, head, foot, 0, 0],
            tolerances[is_mean, head, foot, end, at],
            np.minimum(unit, own_unit[end, at]),
            "mean" if is_mean else "total",
        )
        if match.surprise >= _NOTABLE and not _grows(sample[::-1] if end else sample):
            bodies.setdefault((head, foot), {}).setdefault((end, at), match)
    return _best_explained(tally, bodies)


def _without_edges(whole: Array, edges: Array) -> Array:
    """A sum over all rows, less the first 0, 1, 2... rows at the head (axis 0) and the foot."""
    head, foot = np.concatenate([np.zeros_like(edges[:, :1]), edges], axis=1).cumsum(axis=1)
    return whole - head[:, None] - foot


def _last_place(values: Array) -> Array:
    """The unit of each value's last decimal place: 1 for an integer or a gap, 0 if very fine."""
    scaled = np.abs(values).ravel() / _UNITS
    finer = np.abs(scaled - np.rint(scaled)) > 1e-14 * scaled
    return np.where(finer, 0, _UNITS).max(axis=0).reshape(values.shape)


def _match(
    row: Array, body: Array, target: Array, tolerance: Array, unit: Array, finding: Finding
) -> _Match:
    """How surprising it is that a row is as near as it is to the body's sums or means."""
    error, errors = np.abs(row - target), np.abs(body - target)
    filled, close = ~np.isnan(row), error <= tolerance
    # Zeros prove nothing: the centre of a design is both the sum and the mean of the rest.
    telling = filled & (np.abs(target) > tolerance)
    used = close & telling
    low, high = np.fmin.reduce(body), np.fmax.reduce(body)
    beyond = np.maximum(low - target, target - high) > (high - low) / 2
    if not close[filled].all():
        finding, used = "partial", used & beyond
    as_near = errors <= error + unit / 2
    has_twin = as_near[:, used].all(axis=1).any()
    if has_twin or 2 * used.sum() < telling.sum():
        return _Match(finding, 0)
    by_width = (2 * error + unit) / (np.fmax(high, target) - np.fmin(low, target) + unit)
    by_count = as_near.mean(axis=0)
    surprise = -np.log10(np.clip(np.fmax(by_width, by_count)[used], 1e-15, 1)).sum()
    return _Match(finding, surprise + _NOTABLE * (finding == "total" and beyond[used].any()))


def _grows(rows: Array) -> bool:
    """Whether the rows grow towards the first so fast that each is about the sum of the rest."""
    outer = np.abs(rows[: EDGE_ROWS + 1])
    return bool((outer[:-1] >= 1.5 * outer[1:]).all())


def _best_explained(
    tally: Tally, bodies: dict[tuple[int, int], dict[tuple[int, int], _Match]]
) -> list[Suspect]:
    """`bodies` maps the rows set apart at each end to their matches, by end and depth."""

    def margin(counts: tuple[int, int]) -> float:
        few = tally.height - sum(counts) < _FEWEST_OTHERS
        needed = (_CONVINCING_OF_FEW if few else _CONVINCING) + _NOTABLE * (sum(counts) - 1)
        return sum(match.surprise for match in bodies[counts].values()) - needed

    counts = max(bodies, key=margin, default=None)
    if counts is None or margin(counts) < 0:
        return []
    found = []
    for end, count in enumerate(counts):
        findings = {at: one.finding for (side, at), one in bodies[counts].items() if side == end}
        if findings:
            at = next(iter(findings))  # totals come before means
            kinds = set(findings.values())
            certain = len(findings) == count and kinds - {"mean"} == {"total"}
            row = tally.height - 1 - at if end else at
            found.append(Suspect(not end, count, row, findings[at], certain))
    return found


def _far_rows(tally: Tally, sample: Array, values: Stored, at_head: bool) -> Suspect | None:
    """The outermost rows, if they lie far outside the range of all the others."""
    rows = sample if at_head else sample[::-1]
    for count in range(min(EDGE_ROWS, tally.height - _FEWEST_OTHERS), 0, -1):
        far = _are_far(rows[:count], rows[count:])
        if not far[0]:
            break
        if not far.all() or _sorted_by_size(rows[count - 1 :]):
            continue
        # Only now is the whole table read, since a like row may lie in its middle.
        start, stop = (count, tally.height) if at_head else (0, tally.height - count)
        limits, step = rows[count:], MB // values.shape[1] + 1
        for at in range(start, stop, step):
            band = np.concatenate([limits, values.span(at, min(at + step, stop))[:, tally.columns]])
            limits = np.stack([np.fmin.reduce(band), np.fmax.reduce(band)])
        if _are_far(rows[:count], limits).all():
            return Suspect(at_head, count, 0 if at_head else tally.height - 1, "far")
    return None


def _are_far(rows: Array, others: Array) -> Array:
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    judged = (high > low) & ~np.isnan(rows)
    far = judged & (np.maximum(low - rows, rows - high) > _FAR_RANGES * (high - low))
    return far.sum(axis=1) >= np.maximum(_NEARLY_ALL * judged.sum(axis=1), 2)


def _sorted_by_size(rows: Array) -> bool:
    """Whether the rows after the first fall in size, and more steeply than in even steps."""
    sizes = np.nansum(np.abs(rows[1:]), axis=1)
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    in_order = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] > _SORTED
    return bool(in_order and sizes.max() > _SKEWED * np.median(sizes) > 0)
