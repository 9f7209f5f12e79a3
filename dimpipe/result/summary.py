"""A finished result in a few lines."""

from pathlib import Path
from typing import Any

from dimpipe.units import counted, format_size


def summarize(folder: Path, manifest: dict[str, Any]) -> str:
    source, shape = manifest["input"], manifest["output_shape"]
    rows = [("input", f"{source['name']}: {source['description']}")]
    evaluation = manifest.get("evaluation")
    for step in manifest["steps"] + ([evaluation | {"name": "evaluate"}] if evaluation else []):
        rows += [(step["name"] * (at == 0), line) for at, line in enumerate(step["findings"])]
    written = f"{counted(shape[0], 'row')} x {counted(shape[1], 'column')}" if shape else "no rows"
    rows.append(("output", f"{folder}: {written} ({', '.join(manifest['entries'])})"))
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
