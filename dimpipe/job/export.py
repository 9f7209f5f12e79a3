"""Opens a result, and hands it to the writer of a format."""

import os

from dimpipe.base.pipeline import Pipeline
from dimpipe.engine.session import reserving
from dimpipe.evaluation.tables import open_table
from dimpipe.io.writers import OF_EVALUATION, Export, ExportOptions, find_writer
from dimpipe.job.cluster.config import Cluster
from dimpipe.job.config.document import Document
from dimpipe.job.config.job import ClusterFile, use_cluster_file
from dimpipe.job.outputs import writing_output
from dimpipe.params import Section, Size
from dimpipe.result.atomic import check_free
from dimpipe.result.manifest import MANIFEST, read_manifest
from dimpipe.result.model import MODEL, load_steps
from dimpipe.result.rows import DATA, open_rows
from dimpipe.storage.paths import as_path


class _Resources(Section, title="export"):
    memory: Size | None = None
    cluster: Cluster = None


def export(
    result: str | os.PathLike[str],
    file: str | os.PathLike[str],
    what: str = "rows",
    *,
    step: str | None = None,
    vector: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    cluster: ClusterFile = None,
) -> tuple[int, int]:
    """Write in the format that the file's name shows, and return the shape of the values.

    A name that ends in ".parquet/" is a folder of shards. With `vector`, Parquet holds the values
    as one list column of that name. `dtype` is their type, such as "float32".
    The workers of a `cluster` write shards.
    """
    document = Document("export", {"memory": memory})
    use_cluster_file(document, cluster)
    given = document.validated(_Resources)
    folder, name, path = as_path(result), os.fspath(file), as_path(file)
    options = ExportOptions(None if what == "rows" else what, step, vector, dtype)
    writer, manifest = find_writer(name, options), read_manifest(folder)
    entries = manifest["entries"]
    inputs = [folder / entry for entry in (*entries, MANIFEST)]
    check_free(path, inputs, overwrite=overwrite, store=writer.writes_folder)
    names = [record["name"] for record in manifest["steps"]]
    rows = open_rows(folder / DATA, names) if DATA in entries and not options.what else {}
    table = open_table(folder, entries, what) if what in OF_EVALUATION else None
    wants_model = (options.what and not table) or (writer.uses_model and MODEL in entries)
    steps = load_steps(folder).named_steps if wants_model else {}
    held = Pipeline(list(steps.values())).model_bytes + sum(one.held_bytes for one in rows.values())
    writing = writing_output(path, inputs, given.memory, given.cluster, shards=writer.writes_folder)
    with writing as draft, reserving(held):
        return writer.write(Export(str(folder), rows, steps, options, table), draft)
