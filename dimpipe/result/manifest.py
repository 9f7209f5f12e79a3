"""`run.json`, which describes a result, and the summary that is printed from it.

It is written last, so its presence means that the result is whole.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from dimpipe.errors import JobError
from dimpipe.storage.paths import AnyPath, names_in, write_whole
from dimpipe.units import counted, format_size

if TYPE_CHECKING:
    from dimpipe.base.pipeline import Pipeline

MANIFEST = "run.json"
WORK = ".dimpipe-unfinished"
FORMAT = "dimpipe-result"
FORMAT_VERSION = 2


def write_manifest(folder: AnyPath, contents: dict[str, Any]) -> None:
    """Write `run.json` atomically, with a list of what the folder holds."""
    entries = sorted(name for name in names_in(folder) if not name.startswith("."))
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "entries": entries, **contents}
    text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
    # A file's name need not be valid text, and JSON has the same escapes as Python for that.
    write_whole(folder / MANIFEST, lambda file: file.write(text.encode(errors="backslashreplace")))


def find_manifest(folder: AnyPath) -> dict[str, Any] | None:
    """The folder's manifest, or None if it has none that dimpipe wrote."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise JobError(
            f"{folder} is in result format {manifest['format_version']}, and this dimpipe reads "
            f"up to {FORMAT_VERSION}. Upgrade dimpipe."
        )
    return manifest


def is_result(folder: AnyPath) -> bool:
    """Whether the folder holds a result, finished or not."""
    return find_manifest(folder) is not None or (folder / WORK).exists()


def read_manifest(folder: AnyPath) -> dict[str, Any]:
    """The folder's manifest, or an error that says why it has none."""
    manifest = find_manifest(folder)
    if manifest is not None:
        return manifest
    remedy = "Give the output folder of a job that has run to its end."
    if (folder / WORK).exists():
        problem, remedy = "its run was cut off, or goes on", "Run its job again, or wait for it."
    elif not folder.exists():
        problem = "it does not exist"
    elif not folder.is_dir():
        problem = "it is a file"
    elif find_manifest(folder.parent) is not None:
        problem, remedy = "it is only a part of one", f"Give {folder.parent}."
    else:
        problem = f"its {MANIFEST} is missing or damaged"
    raise JobError(f"{folder} is not a finished result: {problem}. {remedy}")


@dataclass(frozen=True)
class Result:
    """A finished result folder. Printing it gives the summary."""

    path: AnyPath
    manifest: dict[str, Any] = field(repr=False)
    """The contents of `run.json`."""
    reused: bool = False
    """Whether the same work on the same input had been done already."""

    def __str__(self) -> str:
        summary = summarize(self.path, self.manifest)
        if not self.reused:
            return summary
        return f"Already done, and the input is unchanged. --overwrite runs it again.\n{summary}"

    def __fspath__(self) -> str:
        return str(self.path)


def step_records(pipeline: "Pipeline") -> list[dict[str, Any]]:
    """What `run.json` keeps of each step, so that a summary needs no model."""
    records = []
    for position, (name, step) in enumerate(pipeline.named_steps.items()):
        scalars = {key: value for key, value in step.learned().items() if _is_scalar(value)}
        effort = asdict(pipeline.efforts[position]) if pipeline.efforts else {}
        records.append({"name": name, **effort, "findings": step.findings(), **scalars})
    return records


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def summarize(folder: AnyPath, manifest: dict[str, Any]) -> str:
    source, shape = manifest["input"], manifest["output_shape"]
    rows = [("input", f"{source['name']}: {source['description']}")]
    for step in manifest["steps"]:
        rows += under_label(step["name"], step["findings"])
    if evaluation := manifest.get("evaluation"):
        rows += under_label("evaluate", evaluation["findings"])
    written = f"{counted(shape[0], 'row')} x {counted(shape[1], 'column')}" if shape else "no rows"
    entries = f" ({', '.join(manifest['entries'])})" if manifest["entries"] else ""
    rows.append(("output", f"{folder}: {written}{entries}"))
    peak, budget = format_size(manifest["peak_memory"]), format_size(manifest["memory"])
    passes = counted(manifest["passes"], "pass")
    if manifest["resumed_passes"]:
        passes += f" (and work saved from {manifest['resumed_passes']:,} of an earlier run)"
    rows.append(("took", f"{manifest['seconds']:.1f} s, {passes}, {peak} of {budget} memory"))
    rows += [("notice", notice) for notice in manifest["notices"]]
    return labelled_lines(rows)


def under_label(label: str, lines: list[str]) -> list[tuple[str, str]]:
    """Rows for `labelled_lines`, of which only the first shows the label."""
    return [(label if number == 0 else "", line) for number, line in enumerate(lines)]


def labelled_lines(rows: list[tuple[str, str]]) -> str:
    """Labels and text, in two aligned columns."""
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)
