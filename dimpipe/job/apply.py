"""Transforms new rows with a fitted result."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dimpipe.core.session import reserving
from dimpipe.declare import ABSOLUTE_PATHS, Location, Section, Size
from dimpipe.job.document import Document
from dimpipe.job.overrides import override
from dimpipe.job.record import Recording, Result
from dimpipe.readers.dispatch import input_paths, open_input
from dimpipe.readers.options import Input
from dimpipe.result.model import load
from dimpipe.result.rows import DATA, save_rows

PathLike = str | os.PathLike[str]


class Application(Section, title="apply"):
    model: Location
    input: Input
    output: Location
    memory: Size | None = None


def apply(
    result: PathLike,
    data: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> Result:
    """Write the transformed rows to `output/data.zarr`. `overrides` set `memory` and `input.*`."""
    document = Document("apply", {"model": result, "input": {"path": data}, "output": output})
    for address, value in (overrides or {}).items():
        override(document, address, value, ["input", "memory"])
    task = document.validated(Application)
    pipeline = load(task.model)
    work = task.model_dump(mode="json", exclude={"memory", "output"}, context=ABSOLUTE_PATHS)
    recording = Recording(Path(task.output), [Path(task.model), *input_paths(task.input)], work)
    if earlier := recording.earlier_result(overwrite=overwrite):
        return earlier
    with recording.writing(task.memory) as draft:
        new = open_input(task.input)
        rows = pipeline.transform(new)
        with reserving(pipeline.model_bytes):
            save_rows(rows, draft / DATA)
        return recording.finish(task.model_dump(mode="json"), new, pipeline, rows)
