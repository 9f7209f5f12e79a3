"""`run.json`: what a result is. It is written last, so its presence means the result is whole."""

import json
from typing import Any

from dimpipe.errors import JobError
from dimpipe.storage.paths import AnyPath, names_in, write_whole

MANIFEST = "run.json"
WORK = ".dimpipe-unfinished"
FORMAT = "dimpipe-result"
FORMAT_VERSION = 1


def write_manifest(folder: AnyPath, contents: dict[str, Any]) -> None:
    """List what the folder holds, and appear all at once."""
    entries = sorted(name for name in names_in(folder) if not name.startswith("."))
    manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "entries": entries, **contents}
    text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
    # A file's name need not be valid text, and JSON has the same escapes as Python for that.
    write_whole(folder / MANIFEST, lambda file: file.write(text.encode(errors="backslashreplace")))


def find_manifest(folder: AnyPath) -> dict[str, Any] | None:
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


def is_result(folder: AnyPath) -> bool:
    """Finished or not."""
    return find_manifest(folder) is not None or (folder / WORK).exists()


def read_manifest(folder: AnyPath) -> dict[str, Any]:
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
