"""The published figures: all of them in a CSV file, and the main rows on the manual's page."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.case import STAGES, Case, is_peer
from benchmarks.tables import Figures, markdown

PAGE = Path(__file__).parents[1] / "docs/reference/benchmarks.md"
FIGURES = PAGE.with_suffix(".csv")
_TABLE = re.compile(r"^\|.*\|\n(?!\|)", re.MULTILINE | re.DOTALL)

Record = dict[str, str]
"""A line of the CSV file: one stage of one contestant."""


@dataclass(frozen=True)
class Row:
    work: str
    case: str
    stage: str
    contestant: str = "dimpipe"
    """The start of a name, where the case has several settings of dimpipe."""


ROWS = [
    Row("Single cells, 200,000 x 20,000: 2,000 genes, PCA", "cells-seurat", "run"),
    Row("The same, all genes", "cells-all", "run"),
    Row("Genotypes, 5,000 x 100,000", "plink", "run"),
    Row("Climate, 3.8 GB: rotated modes", "climate-modes", "run"),
    Row("Embeddings, 2,000,000 x 768: shards to shards", "embedding-shards", "run"),
    Row("PCA, 2,000,000 x 512 in Zarr", "tall", "run"),
    Row("PCA, 1,000,000 x 512 in Zarr", "pca-zarr", "fit"),
    Row("The same, in memory", "pca-memory", "fit"),
    Row("PCA, 300,000 x 20,000, sparse", "sparse", "fit"),
    Row("PCA by `partial_fit`, 327,680 x 512", "partial-fit", "fit"),
    Row("PCA, 0.9 GB of CSV", "csv-fit", "fit"),
    Row("The same, in Parquet", "parquet-fit", "fit"),
    Row("PCA, 700 x 45", "pca-small", "run", "dimpipe, commands"),
    Row("PCA, 300,000 x 230", "pca-doubles", "transform"),
    Row("PCA, Zarr on S3, 30 ms a request", "remote-zarr", "run"),
    Row("`standardize`, 300,000 x 230", "standardize", "transform"),
    Row("`log1p`, 200,000 x 60,000, sparse", "log1p", "run", "dimpipe, commands"),
    Row("NMF, images", "nmf", "fit"),
    Row("Factor analysis, images", "factor_analysis", "fit"),
    Row("ICA, images", "ica", "fit"),
    Row("LDA, images", "lda-fashion", "fit"),
    Row("PLS, images", "pls-fashion", "fit"),
    Row("Kernel PCA, images", "kernel", "fit"),
    Row("Isomap, 20,000 images, fitted on 2,000", "isomap", "fit"),
    Row("LLE, 20,000 images", "lle", "fit"),
    Row("Eigenmaps, 20,000 images", "eigenmaps", "fit"),
    Row("UMAP, 70,000 x 50", "umap", "fit"),
    Row("UMAP, placing 10,000 rows", "umap-place", "transform"),
    Row("UMAP, 70,000 x 50", "umap-process", "run"),
    Row("15 neighbours, 70,000 x 50", "graph", "fit"),
    Row("`f_test`, 600,000 x 150", "filter-f_test-600000-150-float32-5", "fit"),
    Row("`chi2`, 200,000 x 50,000, sparse", "filter-chi2-200000-50000-CSR-30", "fit"),
    Row("Forward `linear`, 2,000 x 20,000", "forward-wide", "fit"),
    Row("Forward `lda` by `roc_auc`, 100,000 x 100", "forward-area", "fit"),
    Row("Lasso, 2,000 x 20,000", "lasso-wide", "fit"),
    Row("The same, on a path to `auto`", "lasso-path", "fit"),
    Row("Lasso, 200,000 x 500", "lasso-tall", "fit"),
    Row("RFE with LightGBM, 200,000 x 100", "rfe", "fit"),
    Row("Boruta, the same", "boruta", "fit"),
    Row("A second sweep of 100 sizes of PCA, Yale faces", "sweep-faces", "fit", "dimpipe, second"),
]


def publish(measured: list[tuple[Case, dict[str, Figures]]], known: set[str]) -> None:
    """Replaces the records of these cases, and drops those of cases that no longer exist."""
    kept = known - {case.name for case, _ in measured}
    records = [record for record in published() if record["case"] in kept]
    records += [record for case, results in measured for record in _records(case, results)]
    records.sort(key=lambda record: record["case"])
    with FIGURES.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(_TABLE.sub(lambda _: main_table(records) + "\n", text), encoding="utf-8")


def published() -> list[Record]:
    with FIGURES.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _records(case: Case, results: dict[str, Figures]) -> list[Record]:
    return [
        {
            "case": case.name,
            "work": case.title,
            "input": case.input.title,
            "contestant": name,
            "stage": stage,
            "seconds": f"{figures[stage]:.4g}",
            "runs": str(figures["runs"]),
            "peak_gb": f"{figures['peak'] / 1e9:.2f}",
            "passes": str(figures["passes"] or ""),
            "measure": case.measure.name if case.measure else "",
            "quality": f"{figures['quality']:.5g}" if "quality" in figures else "",
            "commit": str(figures["commit"]),
        }
        for name, figures in results.items()
        for stage in STAGES
        if stage in figures
    ]


def main_table(records: list[Record]) -> str:
    """Each row beside its fastest peer. A loss is bold, however short the work is."""
    lines = [["Work", "dimpipe", "Fastest peer", "Ratio"]]
    for row in ROWS:
        timed = [one for one in records if (one["case"], one["stage"]) == (row.case, row.stage)]
        ours = next(one for one in timed if one["contestant"].startswith(row.contestant))
        peer = min((one for one in timed if is_peer(one["contestant"])), key=_seconds)
        ratio = _seconds(peer) / _seconds(ours)
        lines.append(
            [
                row.work if row.stage == "run" else f"{row.work} (`{row.stage}`)",
                _cost(ours),
                f"{peer['contestant']}: {_cost(peer)}",
                f"**{ratio:.2f}x**" if ratio < 1 else f"{ratio:.1f}x",
            ]
        )
    return markdown(lines)


def _seconds(record: Record) -> float:
    return float(record["seconds"])


def _cost(record: Record) -> str:
    once = "*" if record["runs"] == "1" else ""
    return f"{_seconds(record):.3g} s{once}, {float(record['peak_gb']):.1f} GB"
