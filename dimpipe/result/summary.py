"""A finished result in a few lines."""

import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from dimpipe.storage.paths import AnyPath
from dimpipe.units import counted, format_size

if TYPE_CHECKING:
    from dimpipe.base.pipeline import Pipeline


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
    evaluation = manifest.get("evaluation")
    for step in manifest["steps"] + ([evaluation | {"name": "evaluate"}] if evaluation else []):
        rows += [(step["name"] * (at == 0), line) for at, line in enumerate(step["findings"])]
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


def labelled_lines(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)
