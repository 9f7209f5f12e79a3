"""`evaluation.zarr`, which holds the tables of stability and of held-out predictions."""

from functools import partial
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.levels import with_boolean_type
from dimpipe.errors import JobError
from dimpipe.evaluation.predictions import OUTPUTS, PREDICTION, ROW, TARGET, Predictions
from dimpipe.evaluation.stability import Stability
from dimpipe.io.arrays.zarr_result import OBS, load_annotations, save_annotations
from dimpipe.io.writing import BandedTable
from dimpipe.registry import unique_names
from dimpipe.storage.labels import StoredLabels, as_text, mapped_labels
from dimpipe.storage.paths import AnyPath, zarr_store
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.storage.zarr.source import read_span
from dimpipe.storage.zarr.stores import open_zarr
from dimpipe.storage.zarr.writing import consolidate, save_array

STORE = "evaluation.zarr"

_LABELS = ROW, "id", "groups", "weight", "repeat", "fold", TARGET
_REMEDIES = {
    "stability": "It comes from a job that evaluates steps which select among the input's columns.",
    "predictions": "They come from a job that evaluates a learner on a target. The rows of a sweep "
    'or a comparison choose its setting, so there add "evaluate: {nested: true}".',
}


def save_tables(
    folder: AnyPath, stability: Stability | None, predictions: Predictions | None
) -> None:
    if stability is None and predictions is None:
        return
    about: dict[str, Any] = {}
    if stability is not None:
        about |= {"n_fits": stability.n_fits, "nogueira_index": stability.index}
        about["index_on_noise"] = stability.on_noise
    if predictions is not None and predictions.classes is not None:
        about[OUTPUTS] = "probability" if predictions.probabilistic else "decision"
    root = zarr.create_group(zarr_store(folder / STORE), attributes=about)
    if stability is not None:
        save_array(root, "feature", stability.names, ("feature",))
        save_array(root, "frequency", stability.frequencies, ("feature",))
    if predictions is not None:
        columns = predictions.columns()
        for name, values in columns.items():
            save_array(root, name, values, ("held_out", "class")[: values.ndim])
        save_annotations(root, OBS, predictions.carried_for(columns[ROW]), "held_out")
        if predictions.classes is not None:
            save_array(root, "class", predictions.classes, ("class",))
    consolidate(root)


def open_table(folder: AnyPath, entries: list[str], what: str) -> BandedTable:
    """A result's "stability" or "predictions". `entries` are those of its manifest."""
    root: Any = open_zarr(folder / STORE) if STORE in entries else {}
    if ("frequency" if what == "stability" else PREDICTION) not in root:
        raise JobError(f"{folder} has no {what} to export. {_REMEDIES[what]}")

    def column(name: str) -> StoredLabels:
        chunks = Chunks(root[name], f"{folder}/{STORE}/{name}")
        return StoredLabels(partial(read_span, chunks), root[name].shape[0])

    if what == "stability":
        labels = {"feature": column("feature")}
        return _table(labels, Annotations(), ["frequency"], column("frequency"))
    carried = load_annotations(root, OBS, f"{folder}/{STORE}")
    labels = {name: column(name) for name in _LABELS if name in root}
    if "class" not in root:
        return _table(labels, carried, [PREDICTION], column(PREDICTION))
    classes = column("class")[:]
    for name in (TARGET, PREDICTION):
        labels[name] = mapped_labels(partial(np.take, with_boolean_type(classes)), column(name))
    names = unique_names([f"{root.attrs[OUTPUTS]}_{label}" for label in as_text(classes)])
    return _table(labels, carried, names, column(OUTPUTS))


def _table(
    labels: dict[str, Any], carried: Annotations, names: list[str], values: StoredLabels
) -> BandedTable:
    annotations = {name: Annotation.of(one) for name, one in labels.items()}
    # A carried column gives way if it has the name of one of ours.
    free = unique_names([*labels, *names, *carried])[len(labels) + len(names) :]
    annotations |= dict(zip(free, carried.opened(carried).values(), strict=True))
    return BandedTable(annotations, names, len(values), partial(_as_columns, values))


def _as_columns(values: StoredLabels, start: int, stop: int) -> Array:
    return values[start:stop].reshape(stop - start, -1).T
