"""Figures of what a step learned. They go by the names of its attributes, never by its class."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dimpipe.core.step import Step
from dimpipe.numerics.arrays import Array
from dimpipe.result.report.axes import Axis
from dimpipe.result.report.figures import Cell, Figure, Plot, Table, colour, curve, shortened
from dimpipe.result.report.pictures import gallery, has_pictures

_MOST_PICTURES, _MOST_SPECTRA, _MOST_COLUMNS, _MOST_ROWS = 16, 4, 8, 24

Learned = dict[str, Any]


def step_figures(step: Step) -> list[Figure]:
    learned = step.learned()
    kinds = (_variance, _progress, _components, _correlation, _selection)
    return [figure for draw in kinds for figure in draw(step, learned)]


def _variance(step: Step, learned: Learned) -> Iterator[Figure]:
    ratios = learned.get("explained_variance_ratio")
    sizes = learned.get("explained_variance") if ratios is None else ratios
    if sizes is None or len(sizes) < 2:
        return
    counts = np.arange(1, len(sizes) + 1)
    if ratios is None:
        names = ("Component", "Variance")
        yield curve("Variance of each component", names, counts, sizes, from_zero=True, wide=True)
        return
    shares: Any = {"style": "percent", "from_zero": True}
    names = ("Component", "Share of the variance")
    yield curve("Variance of each component", names, counts, ratios, **shares)
    names = ("Components kept", "Share of the variance")
    yield curve("Cumulative variance", names, counts, np.cumsum(ratios), **shares)


def _progress(step: Step, learned: Learned) -> Iterator[Figure]:
    if len(objective := learned.get("objective_curve", ())) > 1:
        steps = np.arange(len(objective))
        yield curve("Convergence", ("Iteration", "Objective"), steps, objective, wide=True)
    if len(losses := learned.get("path_losses", ())) > 1:
        yield _penalty_path(learned, losses)
    if len(sizes := learned.get("sizes", ())) > 2:
        names, best = ("Columns", learned.get("scoring", "Score")), learned["best_scores"]
        caption = "The search's own scores, which are optimistic. The kept size is marked."
        errors = learned["best_errors"]
        plot = curve("Best subset of each size", names, sizes, best, error=errors, caption=caption)
        plot.point_out(learned["n_features"], learned["search_score"])
        yield plot
    if len(sizes) > 2 or ("order" not in learned and len(learned.get("tried_scores", ())) > 1):
        tried = learned["tried_scores"]
        better = np.minimum if _lower_is_better(learned) else np.maximum
        names = ("Subsets tried", "Best score so far")
        steps = np.arange(1, len(tried) + 1)
        yield curve("The search", names, steps, better.accumulate(tried), wide=len(sizes) <= 2)


def _penalty_path(learned: Learned, losses: Array) -> Plot:
    sizes = learned["path_sizes"]
    # Gates that were stored without a baseline had descended on the rows that gave their losses.
    name, caption = "Loss", "The search's own losses, which may be optimistic."
    if "baseline_loss" in learned:
        name, caption = "Held-out loss", f"With no column it is {learned['baseline_loss']:.3g}."
    names, caption = ("Columns with any weight", name), caption + " The kept size is marked."
    plot = curve("Along the penalty's path", names, sizes, losses, caption=caption, wide=True)
    gaps = (
        np.abs(sizes - learned["n_features"]),
        abs(learned["path_penalties"] - learned["penalty"]),
    )
    at = np.lexsort(gaps)[0]
    plot.point_out(sizes[at], losses[at])
    return plot


def _lower_is_better(learned: Learned) -> bool:
    """It is for some criteria, and then subsets score above the best of their size."""
    sizes, tried = learned["tried_sizes"], learned["tried_scores"]
    bests = zip(learned["sizes"], learned["best_scores"], strict=True)
    return sum(np.nansum(np.sign(tried[sizes == size] - best)) for size, best in bests) > 0


def _components(step: Step, learned: Learned) -> Iterator[Figure]:
    components = learned["loadings"].T if "loadings" in learned else learned.get("components")
    if components is None:
        return
    names, grid = step.get_feature_names_out(), step.grid
    if grid is not None and has_pictures(grid):
        shown = dict(zip(names[:_MOST_PICTURES], components, strict=False))
        yield gallery("Components", grid, shown, _first(len(shown), len(names), "components"))
        return
    along = next(iter(grid.coordinates), None) if grid is not None else None
    if grid is not None and along and (places := grid.along(along)).dtype.kind in "iuf":
        leading, order = components[:_MOST_SPECTRA], np.argsort(places)
        plot = Plot("Components", Axis.around(along, places), Axis.around("Loading", leading))
        plot.wide, plot.caption = True, _first(len(leading), len(names), "components")
        for number, component in enumerate(leading):
            plot.legend[names[number]] = colour(number)
            plot.line(places[order], component[order], colour(number))
        yield plot
    yield _loadings(step, components[:_MOST_COLUMNS], names)


def _loadings(step: Step, leading: Array, names: Array) -> Table:
    """The strongest columns of each component, grouped by the one that they load on most."""
    sizes, width = np.abs(leading), leading.shape[1]
    rows = np.arange(width)
    if width > _MOST_ROWS:
        each = _MOST_ROWS // len(leading)
        rows = np.unique([np.argpartition(size, -each)[-each:] for size in sizes])
    rows = rows[np.lexsort((-sizes[:, rows].max(axis=0), sizes[:, rows].argmax(axis=0)))]
    largest = sizes.max() or 1
    spelling = ".2f" if 0.05 < largest < 100 else ".2g"
    cells = [
        [Cell(_name(step, at))]
        + [Cell(f"{value:z{spelling}}", shade=value / largest) for value in leading[:, at]]
        for at in rows
    ]
    caption = f"Each component's strongest columns: {len(rows)} of {width:,}. " * (
        len(rows) < width
    )
    caption += _first(len(leading), len(names), "components")
    return Table("Loadings", ["Column", *names[: len(leading)]], cells, caption)


def _correlation(step: Step, learned: Learned) -> Iterator[Figure]:
    if (matrix := learned.get("correlation")) is None or len(matrix) < 2:
        return
    # A row at a time, since the budget has no room for a copy of the matrix.
    partners = [at + 1 + np.abs(row[at + 1 :]).argmax() for at, row in enumerate(matrix[:-1])]
    values = matrix[np.arange(len(partners)), partners]
    cells = [
        [
            Cell(f"{_name(step, at)} and {_name(step, partners[at])}"),
            Cell(f"{values[at]:z.3f}", bar=abs(values[at])),
        ]
        for at in np.argsort(-np.abs(values), kind="stable")[: _MOST_ROWS // 2]
    ]
    caption = "Each column is paired with the later one that it follows most closely."
    yield Table("Strong correlations", ["Columns", "Correlation"], cells, caption)


def _selection(step: Step, learned: Learned) -> Iterator[Figure]:
    if (support := learned.get("support")) is None:
        return
    if step.grid is not None and has_pictures(step.grid):
        mark = "Red" if step.grid.coordinates else "White"
        yield gallery(
            "Where the kept columns lie", step.grid, {"kept": support * 1.0}, f"{mark} is kept."
        )
    scores, kept = learned["scores"], np.flatnonzero(support)
    shown = learned.get("order", kept[np.argsort(-scores[kept], kind="stable")])[:_MOST_ROWS]
    sizes = np.nan_to_num(np.abs(scores[shown]), nan=0, posinf=0)
    bars = np.where(np.isinf(scores[shown]), 1, sizes / (sizes.max() or 1))
    cells = [
        [Cell(_name(step, at)), Cell(f"{scores[at]:.4g}", bar=bar)]
        for at, bar in zip(shown, bars, strict=True)
    ]
    caption = "In the order in which they were chosen. " * ("order" in learned)
    caption += "A score is that of the column alone, or of the smallest subset that held it. " * (
        "tried_scores" in learned
    )
    caption += _first(len(shown), len(kept), "kept columns")
    yield Table("Kept columns", ["Column", "Score"], cells, caption)


def _name(step: Step, column: Any) -> str:
    names, grid = step.features.names, step.grid
    if names is not None:
        return shortened(names[column])
    return f"x{column if grid is None else grid.places[column]}"


def _first(shown: int, total: int, plural: str) -> str:
    return f"The first {shown} of {total:,} {plural}." * (shown < total)
