"""Puts the report together: the answer, the figures that fit the job, and how the run went."""

import json
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import yaml

from dimpipe.base.lineage import passed_columns
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Role, Step
from dimpipe.data.dataset import Dataset
from dimpipe.evaluation.results import Evaluation
from dimpipe.evaluation.stability import InputColumns, Selection
from dimpipe.report.density import density_plot
from dimpipe.report.embedding import coloring_labels, sample_written, scatter_plot
from dimpipe.report.figures import Figure, shortened
from dimpipe.report.inputs import input_figures
from dimpipe.report.learned import step_figures
from dimpipe.report.maps import TimeSeries
from dimpipe.report.scores import score_figures, stability_table
from dimpipe.result.rows import DATA
from dimpipe.storage.paths import AnyPath
from dimpipe.units import counted, format_size

REPORT = "report.html"
# To read all of a wider output again, for two of its columns, would slow the job.
_VIEWED_COLUMNS = 3


@dataclass(frozen=True)
class PageSection:
    title: str
    lines: list[str]
    figures: list[Figure]


def write_report(
    folder: AnyPath,
    run: dict[str, Any],
    data: Dataset,
    pipeline: Pipeline,
    rows: Dataset | None,
    evaluation: Evaluation | None,
) -> None:
    """Write `report.html`. `run` is the manifest, and `rows` are already in the folder."""
    classifies = any(getattr(one, "n_classes_", 0) for one in pipeline)
    classifies |= evaluation is not None and evaluation.n_classes > 0
    sections = [PageSection("Input", [], list(input_figures(data, classifies=classifies)))]
    if evaluation is not None:
        figures = score_figures(evaluation)
        sections.append(PageSection("Evaluation", evaluation.method_lines(), figures))
        if (stability := evaluation.stability) and stability.index is not None:
            figures = [stability_table(stability)]
            sections.append(PageSection("Stability", stability.findings(), figures))
    for name, step in pipeline.named_steps.items():
        # Leave out the lines of a text table, and its notes: the figures show the same.
        lines = [line for line in step.findings() if "  " not in line and line[:1] != "("]
        series = partial(_time_series, folder, rows if step is pipeline[-1] else None)
        sections.append(PageSection(name, lines, list(step_figures(step, series))))
    if rows is not None and _reducing(pipeline):
        plot = _output_plot(folder / DATA / "X", rows, pipeline[-1], run["job"]["seed"])
        sections.append(PageSection("Output", [], [plot]))
    page = _template().render(
        run=run,
        answer=_headline(run, data, pipeline),
        verdict=evaluation.verdict() if evaluation else None,
        sections=sections,
        facts=_facts(run),
        job=yaml.safe_dump(json.loads(json.dumps(run["job"])), sort_keys=False, allow_unicode=True),
    )
    (folder / REPORT).write_bytes(page.encode(errors="replace"))


def _time_series(folder: AnyPath, rows: Dataset | None) -> TimeSeries | None:
    return None if rows is None else TimeSeries.of(folder / DATA / "X", rows)


def _output_plot(path: AnyPath, rows: Dataset, last: Step, seed: int) -> Figure:
    """The density of all the rows if they are many and were made to be seen, or else a sample."""
    shown, (labels, coloring) = last.column_order()[:2], coloring_labels(rows)
    sample = sample_written(path, shown, labels, seed)
    names = [f"x{at}" if rows.columns is None else shortened(rows.columns[at]) for at in shown]
    for_viewing = rows.shape[1] <= _VIEWED_COLUMNS or "embedding" in last.dimensions
    if for_viewing and len(shown) == 2 and len(sample.positions) < rows.shape[0]:
        plot = density_plot(path, shown, names, labels, sample)
    else:
        plot = scatter_plot(sample, names)
    if plot.legend:
        plot.caption += f" Coloured by {shortened(coloring)}."
    return plot


@cache
def _template() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shortened"] = shortened
    return environment.get_template("page.html")


def _reducing(pipeline: Pipeline) -> list[Step]:
    return [step for step in pipeline if step.role in (Role.REDUCES, Role.SELECTS)]


def _headline(run: dict[str, Any], data: Dataset, pipeline: Pipeline) -> str:
    """What the steps did, in one sentence."""
    rows, width = run["input"]["shape"]
    reducing = _reducing(pipeline)
    if not reducing:
        last = pipeline[-1]
        return f"{last.name} on {counted(rows, 'row')}: {last.findings()[0]}."
    names, last = " then ".join(step.name for step in reducing), reducing[-1]
    if all(step.role is Role.SELECTS for step in reducing):
        columns, passed = InputColumns.of(data), passed_columns(list(pipeline))
        kept = len(columns.holding(Selection(passed, len(passed))))
        return f"{names} kept {kept:,} of {counted(len(columns.variables), 'column')}."
    kept = len(last.get_feature_names_out())
    answer = f"{names} turned {counted(width, 'column')} into {counted(kept, 'component')}"
    # A second reduction's quality is relative to the first one's output, so it would mislead.
    quality = last.quality() if len(reducing) == 1 else ""
    return f"{answer}, with {quality}." if quality else f"{answer}."


def _facts(run: dict[str, Any]) -> dict[str, str]:
    return {
        "Time": f"{run['seconds']:,.1f} s",
        "Passes": f"{run['passes']:,}",
        "Peak memory": format_size(run["peak_memory"]),
        "Budget": format_size(run["memory"]),
    }
