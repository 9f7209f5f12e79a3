"""Factor loadings as lines of text."""

import numpy as np

from dimpipe.arrays.core import Array

# What fits on a screen. The model holds the rest.
_MOST_ROWS, _MOST_FACTORS, _LONGEST_NAME = 40, 10, 30
# Smaller loadings are left blank, as R leaves them.
_SMALLEST = 0.1


def loadings_table(
    names: Array, loadings: Array, uniquenesses: Array, shares: Array, correlation: Array | None
) -> list[str]:
    """Columns are grouped by their main factor. Of a large model, the strongest are shown."""
    count = min(loadings.shape[1], _MOST_FACTORS)
    titles = [f"factor{number}" for number in range(count)]
    shown = _chosen_rows(np.abs(loadings[:, :count]))
    rows = [["", *titles, "uniqueness"]]
    for at in shown:
        cells = [f"{value:.2f}" * bool(abs(value) >= _SMALLEST) for value in loadings[at, :count]]
        rows.append([_label(names[at]), *cells, f"{uniquenesses[at]:.3f}"])
    rows.append(["variance", *(f"{share:.1%}" for share in shares[:count])])
    if correlation is not None:
        for at in range(1, count):
            rows.append([f"r with {titles[at]}", *(f"{r:.2f}" for r in correlation[at, :at])])

    first = max(len(row[0]) for row in rows)
    lines = [_line(row, first, rows[0]) for row in rows]
    if (len(shown), count) != loadings.shape:
        lines.append(
            f"({len(shown):,} of {len(names):,} columns and {count:,} of "
            f"{loadings.shape[1]:,} factors; the model has all the loadings)"
        )
    return lines


def _chosen_rows(sizes: Array) -> Array:
    order = np.lexsort((-sizes.max(axis=1), sizes.argmax(axis=1)))
    if len(order) <= _MOST_ROWS:
        return order
    strongest = np.argsort(-sizes, axis=0, kind="stable")[: _MOST_ROWS // sizes.shape[1]]
    return order[np.isin(order, strongest)]


def _label(name: object) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "..."


def _line(row: list[str], first: int, titles: list[str]) -> str:
    cells = (cell.rjust(len(title)) for cell, title in zip(row[1:], titles[1:], strict=False))
    return "  ".join([row[0].ljust(first), *cells]).rstrip()
