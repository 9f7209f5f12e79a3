"""`run.json`: what a result is. It is written last, so its presence means the result is whole."""

import json
from typing import Any

from dimpipe.errors import JobError
from dimpipe.store.places import Place, names_in, write_whole

MANIFEST = "run.json"
FORMAT = "dimpipe-result"
FORMAT_VERSION = 1


def write_manifest(folder: Place, contents: dict[str, Any]) -> None:
    """List what the folder holds, and appear all at once."""
    entries = sorted(name for name in names_in(folder) if not name.startswith("."))
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "entries": entries, **contents}
    text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
    write_whole(folder / MANIFEST, lambda file: file.write(text.encode()))


def find_manifest(folder: Place) -> dict[str, Any] | None:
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


def read_manifest(folder: Place) -> dict[str, Any]:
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
