"""Looks at some data, and writes a job that suits it."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from dimpipe.data.dataset import Dataset
from dimpipe.data.lookup import columns_matching
from dimpipe.io.dispatch import open_input
from dimpipe.io.files import expand_all
from dimpipe.io.options import Input
from dimpipe.job.inspection import input_options, scanned_rows
from dimpipe.params import ABSOLUTE_PATHS, is_local
from dimpipe.stats.column_stats import ColumnStats, column_stats
from dimpipe.storage.calls import Calls
from dimpipe.storage.source import first_rows

# Past this many rows and columns, a share of the variance could take a great many components.
_MOST_FOR_A_SHARE = 2000
_VARIABLE_GENES, _LEAST_GENES_IN_A_CELL, _LEAST_CELLS_WITH_A_GENE = 2000, 200, 3
# A panel of fewer genes than this leaves few in a healthy cell too.
_WHOLE_TRANSCRIPTOME = 10_000
# PLINK leaves these out of a PCA, where they would part the sexes. It numbers them from 23.
_NOT_AUTOSOME = re.compile(r"(chr)?(X|Y|XY|M|MT|2[3-6])", re.IGNORECASE)

_HEAD = """\
# Check this job with "dimpipe plan", and run it with "dimpipe run".
# Paths are relative to this file. "dimpipe steps" lists every step and parameter.
"""


@dataclass(frozen=True)
class Line:
    """A step as a job has it, and why it is there."""

    step: str | dict[str, Any]
    reason: str


def suited_job(job: Path, path: str, overrides: Mapping[str, Any]) -> str:
    """The text of a job for the file `job`. The overrides are options of the input."""
    options = input_options("init", path, overrides)
    files = expand_all(options.paths)
    if len(files) > 1 and files[0].suffix == ".h5ad" and "join" not in options.model_fields_set:
        options = options.model_copy(update={"join": "inner"})  # samples often differ in genes
    if "categorical" not in options.model_fields_set:
        with_text = options.model_copy(update={"categorical": "auto"})
        meta = open_input(with_text, planning=True)
        if meta.categories and meta.grid is None and not _is_single_cell(meta, options):
            options = with_text
    data = open_input(options)
    stats = column_stats(scanned_rows(data))
    if isinstance(data.source, Calls):
        options, lines = _on_autosomes(options, data), _for_genotypes(data, stats)
    else:
        lines = [Line("impute", "some values are missing")] if stats.missing.any() else []
        if _is_single_cell(data, options):
            lines += _for_cells(data, stats)
        elif data.grid is not None and data.grid.find("latitude"):
            lines += _for_fields(data)
        else:
            lines += _for_tables(data)
    section = options.model_dump(mode="json", exclude_defaults=True, context=ABSOLUTE_PATHS)
    if is_local(path) and not os.path.isabs(path):
        section["path"] = os.path.relpath(section["path"], job.parent.resolve())
    output: dict[str, Any] = {"path": f"results/{job.stem}"}
    if lines[-1].step == "umap":
        output["rows"] = ["pca", "umap"]
    text = [_HEAD, f"input: {_inline(section)}", "steps:"]
    if data.categories and data.target is None:
        text.insert(1, '# Text columns are features. If one holds the classes, add "target: NAME".')
    text += [f"  - {_inline(line.step, outer=False)}   # {line.reason}" for line in lines]
    if data.target is not None:
        text.append("evaluate: true   # score the steps on held-out rows")
    return "\n".join([*text, f"output: {_inline(output)}", ""])


def _inline(value: str | dict[str, Any], *, outer: bool = True) -> str:
    """As one line of YAML, with or without the outer braces of a mapping."""
    if isinstance(value, str):
        return value
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    text = yaml.safe_dump(value, default_flow_style=True, **style).strip()
    return text if outer else text[1:-1]


def _is_single_cell(data: Dataset, options: Input) -> bool:
    files = expand_all(options.paths[:1])
    return "gene_ids" in data.var or any(file.suffix == ".h5ad" for file in files)


def _pca(data: Dataset, components: int) -> Line:
    most = max(min(data.shape) // 2, 1)  # filters may leave fewer rows and columns
    return Line({"pca": {"n_components": min(components, most)}}, "the leading components")


def _for_tables(data: Dataset) -> list[Line]:
    lines = []
    if data.columns is not None and data.grid is None and not data.sparse:
        lines.append(Line("standardize", "remove this if all columns share one unit"))
    if min(data.shape) > _MOST_FOR_A_SHARE:
        return [*lines, _pca(data, 50)]
    return [*lines, Line({"pca": {"n_components": 0.95}}, "or a count of components")]


def _on_autosomes(options: Input, data: Dataset) -> Input:
    """Leave out the other chromosomes, unless there are only those, or `where` has chosen."""
    if options.where or (chromosome := data.var.get("chromosome")) is None:
        return options
    names = list(dict.fromkeys(chromosome.texts().tolist()))
    others = [name for name in names if name and _NOT_AUTOSOME.fullmatch(name)]
    if "27" in names:  # not human, so these numbers are of autosomes
        others = [name for name in others if not name.isdecimal()]
    if len(others) in (0, len(names)):
        return options
    return options.model_copy(update={"where": {"chromosome": {"not": others}}})


def _for_genotypes(data: Dataset, stats: ColumnStats) -> list[Line]:
    limits = {"max_missing": 0.05, "min_maf": 0.01, "max_correlation": 0.45, "window": 50}
    # At low coverage, as of ancient DNA, the usual limit would drop most of the variants.
    usual_gaps = float(np.median(stats.missing / (stats.missing + stats.present)))
    limits["max_missing"] = max(limits["max_missing"], math.ceil(100 * usual_gaps) / 100)
    return [
        Line({"filter_columns": limits}, "well-called, common and unlinked variants"),
        Line("impute", "a missing call gets the mean"),
        Line({"standardize": {"scale": "binomial"}}, "as PLINK scales them"),
        _pca(data, 10),
    ]


def _for_cells(data: Dataset, stats: ColumnStats) -> list[Line]:
    start = first_rows(data.source)
    values = start if isinstance(start, np.ndarray) else start.data
    lines, genes = [], data.shape[1]
    if not (values < 0).any() and not (values % 1 > 0).any():
        lines += _for_counts(data)
        # Dense rows store their zeros too, but no gene is in more cells than it has counts.
        cells = np.minimum(stats.present - stats.unstored, stats.total)
        genes = int(np.count_nonzero(cells >= _LEAST_CELLS_WITH_A_GENE))
    if genes > _VARIABLE_GENES and np.nanmin(stats.lowest) >= 0:
        variable = {"criterion": "seurat", "n_features": _VARIABLE_GENES}
        lines.append(Line({"select_filter": variable}, "highly variable genes"))
    scaling = Line({"standardize": {"clip": 10}}, "as Scanpy's scale")
    return [*lines, scaling, _pca(data, 50), Line("umap", "a picture of the components")]


def _for_counts(data: Dataset) -> list[Line]:
    genes = _LEAST_GENES_IN_A_CELL if data.shape[1] >= _WHOLE_TRANSCRIPTOME else 1
    limits: dict[str, Any] = {"min_nonzero": genes}
    for pattern in ("MT-*", "mt-*"):
        if data.columns is not None and columns_matching(pattern, data.columns, data.var):
            limits["max_share"] = {pattern: 0.1}
    return [
        Line({"filter_rows": limits}, "drop empty droplets and dying cells"),
        Line(
            {"filter_columns": {"min_nonzero": _LEAST_CELLS_WITH_A_GENE}},
            "and genes that few cells have",
        ),
        Line({"normalize": {"target_sum": "median"}}, "the values are counts"),
        Line("log1p", "so that a few large counts do not rule"),
    ]


def _for_fields(data: Dataset) -> list[Line]:
    lines = []
    for name, dates in list(data.obs.of_kind("date").items())[:1]:
        years, months = (np.count_nonzero(dates.date_part(by).counts()) for by in ("year", "month"))
        if min(years, months) > 1 and data.shape[0] >= 2 * months:
            lines.append(Line({"regress_out": [f"{name}.month"]}, "take off the seasonal cycle"))
    if data.grid is not None and len(data.grid.variables) > 1:
        lines.append(Line("standardize", "the variables differ in their units"))
    return [*lines, Line({"weight": "coslat"}, "each cell counts by its area"), _pca(data, 10)]
