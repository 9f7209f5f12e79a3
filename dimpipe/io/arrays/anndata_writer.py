"""Writes a result as an `.h5ad` file, with each part under the name that Scanpy gives it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.step import Role, Step
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.data.levels import with_boolean_type
from dimpipe.data.schema import default_names
from dimpipe.errors import JobError
from dimpipe.io.annotating import FILE
from dimpipe.io.arrays.anndata_elements import marked, write_frame, write_matrix, write_value
from dimpipe.io.tables.export import ids_repeat
from dimpipe.io.writers import RECONSTRUCTION, Export, up_to
from dimpipe.registry import step_class
from dimpipe.storage.labels import as_text, labels_from, mapped_labels

# Scanpy's names for what a step learns.
_LEARNED = {"explained_variance": "variance", "explained_variance_ratio": "variance_ratio"}


@dataclass(frozen=True)
class _Columns:
    """AnnData's second axis."""

    names: Array
    var: Annotations


def write_h5ad(export: Export, path: Path) -> tuple[int, int]:
    """The last rows that have the input's columns are `X`. Those that a step made are in `obsm`."""
    last = export.chosen_rows()
    rows, steps = _chosen(export, last)
    # A folder that `apply` wrote has no model, but its rows are named after their step.
    kinds = steps or {
        name: step_class(re.sub(r"_\d+$", "", name)) for name in rows if name != RECONSTRUCTION
    }
    made = list(dropwhile(lambda name: kinds[name].role is not Role.REDUCES, kinds))
    reducer = made[0] if made and steps else None
    main = next((name for name in reversed(rows) if name not in made), None)
    if main is not None:
        columns = _Columns(_names(rows[main]), rows[main].var)
    elif reducer is not None:
        columns = _Columns(_input_names(steps[reducer]), export.var)
    else:
        columns = _Columns(np.empty(0, object), Annotations())
    # HDF5 1.8 lifted the limit on attributes, in which a frame lists its columns.
    with h5py.File(path, "w", locking=False, libver=("v108", "v108")) as file:
        marked(file, "anndata")
        write_frame(file, "obs", _obs_names(last), _obs(last))
        write_frame(file, "var", columns.names, columns.var.opened(columns.var))
        for key in ("layers", "obsm", "obsp", "varm", "varp"):
            write_value(file, key, {})
        uns = {name: _uns(step) for name, step in steps.items()}
        for name, data in rows.items():
            names = _names(data)
            if name == main:
                write_matrix(file, "X", data.source)
            elif name not in made and np.array_equal(names, columns.names):
                write_matrix(file["layers"], name, data.source)
            else:
                write_matrix(file["obsm"], f"X_{_producing_step(name, steps, rows)}", data.source)
                uns.setdefault(_producing_step(name, steps, rows), {})["columns"] = names
        if reducer is not None and "components" in (learned := steps[reducer].learned()):
            given = _input_names(steps[reducer])
            if (aligned := _by_column(learned["components"], given, columns.names)) is not None:
                write_value(file["varm"], "PCs" if reducer == "pca" else reducer, aligned)
            else:
                uns[reducer] |= {"components": learned["components"], "features": given}
        if not export.new_rows:
            uns["neighbors"] = _write_graph(file, steps, last.shape[0])
        write_value(file, "uns", {name: found for name, found in uns.items() if found})
    return last.shape


def _write_graph(file: Any, steps: Mapping[str, Any], n_rows: int) -> dict[str, Any]:
    """Write the last neighbour graph, if it is of exactly these rows, and give its `uns`."""
    names = [name for name, step in steps.items() if hasattr(step, "neighbors_")]
    if not names or len((step := steps[names[-1]]).neighbors_) != n_rows:
        return {}
    about: dict[str, Any] = {}
    for key, matrix in zip(("distances", "connectivities"), step.neighbor_graph(), strict=True):
        write_value(file["obsp"], key, matrix)
        about[f"{key}_key"] = key
    count = step.neighbors_.shape[1] + 1
    about["params"] = {"n_neighbors": count, "method": "umap", "metric": step.checked().metric}
    # Scanpy's `umap` asks for the rows that the graph is of.
    earlier = [f"X_{name}" for name in up_to(names[-1], steps) if f"X_{name}" in file["obsm"]]
    if earlier := [key for key in earlier if key != f"X_{names[-1]}"]:
        about["params"]["use_rep"] = earlier[-1]
    return about


def _chosen(export: Export, last: Dataset) -> tuple[dict[str, Dataset], dict[str, Step]]:
    """The rows and the steps, up to the step that was asked for."""
    end = export.options.step or list(export.rows)[-1]
    rows, steps = up_to(end, export.rows), up_to(end, export.steps)
    for name, data in rows.items():
        if data.shape[0] != last.shape[0] and export.options.step is None:
            raise JobError(
                f'{export.name} has {data.shape[0]:,} rows of "{name}" but {last.shape[0]:,} of '
                f'"{end}", and an AnnData has one set. Export each with --step.'
            )
    return {name: data for name, data in rows.items() if data.shape[0] == last.shape[0]}, steps


def _producing_step(name: str, steps: Mapping[str, Step], kept: Mapping[str, Dataset]) -> str:
    """The step that gave some rows their values, if this one only passed them on."""
    for earlier in reversed(up_to(name, steps)):
        if earlier != name and earlier in kept:
            break
        if steps[earlier].role is not Role.DESCRIBES and steps[earlier].name != "filter_rows":
            return earlier
    return name


def _names(data: Dataset) -> Array:
    return default_names(range(data.shape[1])) if data.columns is None else data.columns


def _input_names(step: Step) -> Array:
    names = step.features.names
    return default_names(range(step.n_features_in_)) if names is None else names


def _by_column(components: Array, given: Array, names: Array) -> Array | None:
    """A row for each of `names`: zeros, as in Scanpy, for those that the step was not `given`."""
    if np.array_equal(given, names):
        return components.T
    wanted = set(given)
    found = {name: at for at, name in enumerate(names) if name in wanted}
    if not len(found) == len(given) == sum(name in wanted for name in names):
        return None  # repeated names leave it unclear which are meant
    aligned = np.zeros((len(names), len(components)), components.dtype)
    aligned[[found[name] for name in given]] = components.T
    return aligned


def _uns(step: Step) -> dict[str, Any]:
    learned = step.learned()
    found = {ours: learned[name] for name, ours in _LEARNED.items() if name in learned}
    return found | ({"params": {"zero_center": True}} if step.name == "pca" else {})


def _obs(data: Dataset) -> dict[str, Annotation]:
    obs = data.obs.opened(data.obs)
    for name, values in {"target": data.target, "groups": data.groups}.items():
        if values is not None and name not in obs:
            values = with_boolean_type(values)
            texts = values.dtype.kind == "O"
            column = Annotation.of(mapped_labels(_with_gaps, values) if texts else values)
            obs[name] = column.as_category() if texts else column
    return obs


def _with_gaps(texts: Array) -> Array:
    return np.where(texts == "", np.array(None), texts)


def _obs_names(data: Dataset) -> Any:
    """The ids as text. If they repeat between stacked files, each ends in its file's name."""
    count = data.shape[0]
    if data.ids is None:
        return labels_from(_numbered, count)
    ids, file = mapped_labels(as_text, data.ids), data.obs.get(FILE)
    if file is None or not ids_repeat(ids):
        return ids
    return labels_from(partial(_with_file, ids, file), count)


def _numbered(start: int, stop: int) -> Array:
    return as_text(np.arange(start, stop))


def _with_file(ids: Any, file: Annotation, start: int, stop: int) -> Array:
    return (
        ids[start:stop] + "-" + file.select(slice(start, stop)).texts().astype(str).astype(object)
    )
