"""Opens a result, and hands it to the writer of a format."""

import os
from dataclasses import replace

from dimpipe.base.lineage import passed_columns
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.reconstruction import reconstructed
from dimpipe.data.dataset import Dataset
from dimpipe.data.schema import default_names
from dimpipe.engine.persist import persist, persisted_bytes
from dimpipe.engine.rows import spill
from dimpipe.engine.session import reserving
from dimpipe.errors import JobError
from dimpipe.evaluation.tables import open_table
from dimpipe.io.writers import (
    OF_EVALUATION,
    RECONSTRUCTION,
    Export,
    ExportOptions,
    ending_of,
    find_writer,
)
from dimpipe.job.arguments import Arguments
from dimpipe.job.config.job import ClusterFile
from dimpipe.result.atomic import check_free
from dimpipe.result.manifest import MANIFEST, read_manifest
from dimpipe.result.model import MODEL, load_steps
from dimpipe.result.rows import DATA, open_rows
from dimpipe.storage.paths import as_path


class _Export(Arguments, title="export"):
    pass


def export(
    result: str | os.PathLike[str],
    file: str | os.PathLike[str],
    what: str = "rows",
    *,
    step: str | None = None,
    components: int | None = None,
    vector: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    cluster: ClusterFile = None,
) -> tuple[int, int]:
    """Write in the format that the file's name shows, and return the shape of the values.

    A name that ends in ".parquet/" is a folder of shards. With `vector`, Parquet holds the values
    as one list column of that name. `dtype` is their type, such as "float32".
    The workers of a `cluster` write shards. A "reconstruction" is the input as the first
    `components` rebuild it, or else as all of them do.
    """
    given = _Export.of({"memory": memory}, None, cluster)
    folder, name, path = as_path(result), os.fspath(file), as_path(file)
    rebuilds = what == RECONSTRUCTION
    if components is not None and not rebuilds:
        raise JobError(f"--components is only for --what {RECONSTRUCTION}. Leave it out.")
    options = ExportOptions(None if rebuilds or what == "rows" else what, step, vector, dtype)
    writer, manifest = find_writer(name, options), read_manifest(folder)
    entries = manifest["entries"]
    inputs = [folder / entry for entry in (*entries, MANIFEST)]
    check_free(path, inputs, overwrite=overwrite, store=writer.writes_folder)
    names = [record["name"] for record in manifest["steps"]]
    rows = open_rows(folder / DATA, names) if DATA in entries and not options.what else {}
    table = open_table(folder, entries, what) if what in OF_EVALUATION else None
    wants_model = (
        rebuilds or (options.what and not table) or (writer.uses_model and MODEL in entries)
    )
    steps = load_steps(folder).named_steps if wants_model else {}
    held = Pipeline(list(steps.values())).model_bytes + sum(one.held_bytes for one in rows.values())
    with given.writing(path, inputs, shards=writer.writes_folder) as draft, reserving(held):
        chosen = Export(str(folder), rows, steps, options, table)
        if not rebuilds:
            return writer.write(chosen, draft)
        rebuilt = _rebuilt(chosen, components, on_grid=ending_of(name) == ".nc")
        only = Export(chosen.name, {RECONSTRUCTION: rebuilt}, {}, replace(options, step=None))
        with reserving(rebuilt.held_bytes):
            return writer.write(only, draft)


def _rebuilt(chosen: Export, components: int | None, *, on_grid: bool) -> Dataset:
    """The reconstruction, computed into memory or scratch, since writers take only stored rows."""
    rows, steps = chosen.chosen_rows(), chosen.chosen_steps()
    data = reconstructed(chosen.name, steps, rows, components)
    if data.columns is None and not on_grid:  # some may be left out, so each has its own number
        fitted = list(steps.values())
        numbers = fitted[0].feature_labels()["feature"][passed_columns(fitted)]
        data = replace(data, columns=default_names(numbers))
    if data.has_stored_values and data.view.columns is None:
        return data
    if persisted_bytes(data):
        return persist(data, label="rebuilding")
    # Here `persist` would leave a scale pending on sparse rows.
    return data.with_values(spill(data, "rebuilding"), data.columns)
