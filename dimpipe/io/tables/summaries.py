"""Finds, by arithmetic, rows at a table's head or foot that are no samples: totals, means, axes.

Small or sparse tables add up by chance, so a match counts only as far as it is surprising.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Literal

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.source import Source
from dimpipe.units import MB

EDGE_ROWS = 4
"""How many rows at each end are suspected."""
SAMPLE_ROWS = 100
"""How many rows at each end they are compared with."""

_SAMPLE_COLUMNS, _SIEVE_COLUMNS = 100, 4
_FEWEST_OTHERS, _FEWEST_SUMMED = 5, 3
# Surprise is -log10 of the chance that an ordinary row matches as well. Under five rows need more.
_CONVINCING, _CONVINCING_OF_FEW, _NOTABLE = 4, 9, 2
_UNITS = 10.0 ** -np.arange(8)[:, None]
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
        self.keep(values)

    def keep(self, values: Array) -> None:
        """Take later rows, of the tallied columns alone, into the first and the last."""
        room = SAMPLE_ROWS - len(self.first)
        self.first = np.concatenate([self.first, values[:room]])
        self.last = np.concatenate([self.last, values[room:][-SAMPLE_ROWS:]])[-SAMPLE_ROWS:]


@np.errstate(all="ignore")
def find_suspects(tally: Tally, values: Source, *, like_rows: bool) -> list[Suspect]:
    """What is suspect at each end. Unless `like_rows`, rows may be in units of their own."""
    if tally.height <= _FEWEST_SUMMED or not len(tally.sums):
        return []
    sample = np.concatenate([tally.first, tally.last])
    trials = _trials(min(EDGE_ROWS, tally.height - _FEWEST_SUMMED))
    # A few columns clear most tables, which matters in a folder of thousands.
    few = np.s_[:: -(-len(tally.sums) // _SIEVE_COLUMNS)]
    sieved = trials.compare(sample[:, few], tally.sums[few], tally.counts[few], np.inf)
    if sieved.plausible.any() and (found := _summaries(tally, sample, trials)):
        return found
    outer, inner = sample[[0, -1], few], sample[EDGE_ROWS:-EDGE_ROWS, few][:20]
    near = len(inner) and (np.abs(outer - inner[0]) <= _FAR_RANGES * np.ptp(inner, axis=0)).all()
    if near or not like_rows:
        return []
    return [one for head in (True, False) if (one := _far_rows(tally, sample, values, head))]


@dataclass(frozen=True)
class _Comparison:
    """The axes are: total or mean; trial; column."""

    targets: Array
    tolerances: Array
    units: Array
    plausible: Array


@dataclass(frozen=True)
class _Trials:
    """Each sets rows apart at the two ends, and compares one of them with the body between."""

    ways: list[tuple[int, int, int, int]]
    """The rows set apart at the head and at the foot; the end (1 for the foot), and the depth."""
    edges: Array
    """The positions of the rows that may be set apart."""
    apart: Array
    """For each trial, 1 for each of those that is."""
    tried: Array

    def compare(
        self, sample: Array, sums: Array, counts: Array, size: Array | float
    ) -> _Comparison:
        """Whether each row is the sum or the mean, within rounding and 5% of the `size`."""
        rows = np.concatenate([sample[self.edges], sample[len(sample) // 2 - 2 :][:6]])
        units, edges = _last_place(rows), rows[: len(self.edges)]
        unit, own_unit, gaps = units[len(edges) :].min(axis=0), units[self.tried], np.isnan(edges)
        sums, counts = sums - self.apart @ np.where(gaps, 0, edges), counts - self.apart @ ~gaps
        shares = counts ** np.array([[[0]], [[-1]]])
        # Each rounded term errs evenly within half a unit. Their sum may err by three deviations.
        drift = unit * np.sqrt(0.75 * counts) + 1e-4 * np.abs(sums)
        tolerances = np.minimum(drift * shares + own_unit / 2, 0.05 * size * counts * shares)
        targets = sums * shares
        missed = (np.abs(edges[self.tried] - targets) > tolerances).sum(axis=-1)
        # A row of totals may hold rates in some columns.
        plausible = missed <= [[sample.shape[1] // 2], [0]]
        return _Comparison(targets, tolerances, np.minimum(unit, own_unit), plausible)


@cache
def _trials(depth: int) -> _Trials:
    """Up to `depth` rows are set apart at the end that is tried, and up to one at the other."""
    ways = [
        (other, count, end, at) if end else (count, other, end, at)
        for end, other, count in product((0, 1), (0, 1), range(1, depth + 1))
        for at in range(count)
    ]
    depths = np.arange(depth)
    apart = np.array([[*(depths < head), *(depths < foot)] for head, foot, _, _ in ways], float)
    tried = np.array([end * depth + at for _, _, end, at in ways])
    return _Trials(ways, np.append(depths, ~depths), apart, tried)


def _summaries(tally: Tally, sample: Array, trials: _Trials) -> list[Suspect]:
    size = np.nansum(np.abs(sample), axis=0) / len(sample)
    compared = trials.compare(sample, tally.sums, tally.counts, size)
    bodies: dict[tuple[int, int], dict[tuple[int, int], _Match]] = {}
    for is_mean, trial in np.argwhere(compared.plausible).tolist():
        head, foot, end, at = trials.ways[trial]
        # Among very few rows, a mean counts only beside a total. Those are tried first.
        alone = is_mean and (head, foot) not in bodies
        if tally.height - head - foot < (_FEWEST_OTHERS if alone else _FEWEST_SUMMED):
            continue
        inwards = sample[::-1] if end else sample
        match = _match(
            inwards[at],
            sample[head : len(sample) - foot],
            compared.targets[is_mean, trial],
            compared.tolerances[is_mean, trial],
            compared.units[trial],
            "mean" if is_mean else "total",
        )
        if match.surprise >= _NOTABLE and not _grows(inwards):
            bodies.setdefault((head, foot), {}).setdefault((end, at), match)
    return _best_explained(tally, bodies)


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


def _far_rows(tally: Tally, sample: Array, values: Source, at_head: bool) -> Suspect | None:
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
            inner = values.read_rows(slice(at, min(at + step, stop)))
            band = np.concatenate([limits, inner[:, tally.columns]])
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
