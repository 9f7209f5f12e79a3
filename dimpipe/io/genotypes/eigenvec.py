"""Writes a `pca` as PLINK 2 does: `.eigenvec` for the samples, and `.eigenval`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.errors import DataError, JobError
from dimpipe.io.tables.export import rows_table
from dimpipe.io.writers import Export
from dimpipe.storage.labels import as_text

# PLINK's family for a sample that has none.
_NO_FAMILY = "0"


def write_eigenval(export: Export, path: Path) -> tuple[int, int]:
    """Those of the relationship matrix, `z @ z.T` over the number of variants."""
    learned = _learned(export, path)
    np.savetxt(path, learned["singular_values"] ** 2 / learned["n_features_in"], "%.8g")
    return learned["n_components"], 1


def write_eigenvec(export: Export, path: Path) -> tuple[int, int]:
    """Scores, in the unit that gives each column of the training rows a length of 1."""
    learned, data = _learned(export, path), export.chosen_rows()
    lengths = learned["singular_values"] * learned.get("whitening_scale", 1)
    lengths = np.where(lengths > 0, lengths, np.inf)
    if data.ids is None:
        raise JobError(f'{path.name} needs the samples\' ids. Name them with "id" under "input".')
    labels = {"id": Annotation(data.ids)}
    labels |= data.obs.opened(name for name in ("family", "sample") if name in data.obs)
    table = replace(rows_table(data, numbers=True), labels=labels)
    header = ["FID", "IID"] if "family" in labels else ["IID"]
    header += [f"PC{at + 1}" for at in range(len(lengths))]
    numbers = "\t%.7g" * len(lengths) + "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write("#" + "\t".join(header) + "\n")
        for band, columns in table.bands(table.height()):
            names = _names(dict(zip(labels, band, strict=True)), path)
            rows = (np.asarray(columns).T / lengths).tolist()
            file.writelines(one + numbers % (*row,) for one, row in zip(names, rows, strict=True))
    return table.shape


def _learned(export: Export, path: Path) -> dict[str, Any]:
    name = export.options.step or ["", *export.steps][-1]
    if name not in export.steps or export.steps[name].name != "pca":
        raise JobError(
            f"{path.name} is for a fitted pca, which {export.name} does not end with. Name one "
            f'with --step; or for new rows, give "apply" the name {path.name} as its output.'
        )
    return export.steps[name].learned()


def _names(labels: dict[str, Annotation], path: Path) -> list[str]:
    """Each sample's own id, after its family's if it has that annotation."""

    def texts(name: str, otherwise: Any) -> Array:
        return np.where(labels[name].gaps(), otherwise, as_text(labels[name].decoded()))

    ids = as_text(labels["id"].decoded())
    parts = [texts("sample", ids) if "sample" in labels else ids]
    if "family" in labels:
        parts.insert(0, texts("family", _NO_FAMILY))
    for text in np.concatenate(parts).tolist():
        if text.split() != [text]:
            raise DataError(
                f'{path.name}: PLINK cannot read the id "{text}", since it splits lines at spaces. '
                "Rename the sample, or write a .tsv."
            )
    return ["\t".join(one) for one in zip(*parts, strict=True)]
