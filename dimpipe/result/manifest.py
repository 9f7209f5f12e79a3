"""`run.json`: what a result is. It is written last, so its presence means the result is whole."""

import json
from pathlib import Path
from typing import Any

from dimpipe.errors import JobError

MANIFEST = "run.json"
FORMAT = "dimpipe-result"
FORMAT_VERSION = 1


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    """List what the folder holds, and appear all at once."""
    entries = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "entries": entries, **contents}
    draft = folder / f".{MANIFEST}"
    draft.write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(folder / MANIFEST)


def find_manifest(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no manifest of ours."""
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


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = find_manifest(folder)
    if manifest is None:
        problem = (
            f"its {MANIFEST} is missing or damaged" if folder.exists() else "it does not exist"
        )
        raise JobError(
            f"{folder} is not a finished result: {problem}. Give the output folder of a job that "
            "has run to its end."
        )
    return manifest
