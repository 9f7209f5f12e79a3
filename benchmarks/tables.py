"""Figures as Markdown tables."""

from typing import Any

from benchmarks.case import STAGES, Case, is_peer

Figures = dict[str, Any]
"""One contestant's seconds by stage, and its `peak`, `passes`, `quality`, `runs` and `commit`."""


def table(case: Case, results: dict[str, Figures]) -> str:
    """A row for each contestant. The ratio is bold where a peer is quicker than dimpipe."""
    stages = [stage for stage in STAGES if any(stage in figures for figures in results.values())]
    times = [heading for stage in stages for heading in (f"`{stage}`", "Ratio")]
    measure = case.measure.name if case.measure else ""
    rows = [["Contestant", *times, "Peak memory", "Passes", measure]]
    for name, figures in results.items():
        row = [f"{name} (one run)" if figures["runs"] == 1 else name]
        for stage in stages:
            row.append(f"{figures[stage]:.3g} s" if stage in figures else "")
            row.append(_ratio_cell(_ratio(results, name, stage), is_peer(name)))
        row.append(f"{figures['peak'] / 1e9:.2f} GB")
        row.append(str(figures["passes"] or ""))
        row.append(_quality_cell(figures.get("quality")))
        rows.append(row)
    return f"### {case.name}: {case.title}; {case.input.title}\n\n{markdown(rows)}\n"


def summary(cases: list[dict[str, Figures]]) -> str:
    """Counts the ratio of every peer, however short its case is."""
    ratios = []
    for stage in STAGES:
        found = [_ratio(case, name, stage) for case in cases for name in case if is_peer(name)]
        ratios.append([ratio for ratio in found if ratio is not None])
    return markdown(
        [
            ["The survey", *(f"`{stage}`" for stage in STAGES)],
            ["Cases", *map(len, ratios)],
            ["At 2.0x or more", *(sum(round(one, 1) >= 2 for one in some) for some in ratios)],
            ["Slower than the peer", *(sum(one < 1 for one in some) for some in ratios)],
        ]
    )


def _ratio(results: dict[str, Figures], name: str, stage: str) -> float | None:
    """A contestant's time over that of the first of dimpipe's that has this stage."""
    ours = [other for other in results if not is_peer(other) and stage in results[other]]
    if not ours or name == ours[0] or stage not in results[name]:
        return None
    return results[name][stage] / results[ours[0]][stage]


def _ratio_cell(ratio: float | None, peer: bool) -> str:
    if ratio is None:
        return ""
    return f"**{ratio:.1f}x**" if peer and ratio < 1 else f"{ratio:.1f}x"


def _quality_cell(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0e}" if 0 < abs(value) < 0.001 else f"{value:.4g}"


def markdown(rows: list[list]) -> str:
    heading, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([heading, "|---|" + "--:|" * (len(rows[0]) - 1), *body])
