"""Clumps: repeated measurements of one thing, which fill each other's neighbourhoods."""

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.neighbors.exact import Neighbours
from dimpipe.neighbors.search import Index
from dimpipe.stats.sampling import draw_rows

FEWEST_CLUMPS = 50
"""Fewer groups than this are clusters, and too few to be a surface."""

# A clump has at most this many rows, and the next row is at least twice as far as its own are.
_LARGEST, _LEAST_GAP = 64, 2
# Rows whose surroundings are examined: this many at random, and the most crowded ones.
_DRAWN, _CROWDED = 256, 32
# Along a curve, where chance makes the most gaps, 1 row in ratio**j has one after its j-th
# neighbour. Gaps of this ratio are common if they pass that share of the rows by this margin.
_WIDE_GAP, _MARGIN = 2.5, 0.15
# A gap's evidence is j log(its ratio), after the j-th neighbour. By chance that is exponential,
# with a mean of 1 / dimension: along a curve, one row in 100 reaches the first of these.
_LIKELY, _CERTAIN = 7, 16
# A clump is this many times narrower than a typical row's largest surroundings; or, if clumps are
# rare, than its neighbourhood. A small cluster far from the rest has a gap too, but is wider.
_NARROWER_IF_COMMON, _NARROWER_IF_RARE = 2.5, 4


def clump_radius(index: Index, neighbours: Neighbours) -> float:
    """The distance within which rows are measurements of one thing, or 0 if there is none.

    It shows as a gap in the distances from a row to its neighbours, which chance cannot explain.
    """
    size, reach = len(neighbours.rows), neighbours.distances[:, -1]
    if size < 2 * FEWEST_CLUMPS:
        return 0.0
    drawn = draw_rows(size, _DRAWN, 0)
    probes = np.concatenate([drawn, np.argsort(reach, kind="stable")[:_CROWDED]])
    distances = index.search(index.reference[probes], _LARGEST, probes).distances
    gaps = np.diff(np.log(np.maximum(distances, np.finfo(float).tiny)), axis=1)
    ranks = np.arange(1, _LARGEST)
    by_gap = np.where(gaps > np.log(_LEAST_GAP), gaps * ranks, 0)
    last, evidence = by_gap.argmax(axis=1), by_gap.max(axis=1)

    typical = slice(len(drawn))
    wide = gaps > np.log(_WIDE_GAP)
    common = wide[typical].mean(axis=0) > _WIDE_GAP**-ranks + _MARGIN
    clumped = (wide & common)[np.arange(len(probes)), last] | (evidence > _LIKELY)
    if clumped[typical].mean() > _MARGIN:
        widest = np.median(distances[typical, -1]) / _NARROWER_IF_COMMON
    else:
        clumped, widest = evidence > _CERTAIN, np.median(reach) / _NARROWER_IF_RARE
    radii = distances[np.arange(len(probes)), last]
    radii = radii[clumped & (radii < widest)]
    if not len(radii):
        return 0.0
    radius = float(min(2 * np.median(radii), widest))
    sizes = 1 + np.count_nonzero(distances[typical] < radius, axis=1)
    return radius if size * np.mean(1 / sizes) >= FEWEST_CLUMPS else 0.0


def thinned(neighbours: Neighbours, radius: float) -> Array:
    """Which rows stay if each yields to any neighbour within the radius that draws a lower lot."""
    # By position instead, a sorted run of close rows would all yield to its first.
    lots = np.random.default_rng(0).permutation(len(neighbours.rows))
    yields = (neighbours.distances < radius) & (lots[neighbours.rows] < lots[:, None])
    return np.count_nonzero(yields, axis=1) == 0
