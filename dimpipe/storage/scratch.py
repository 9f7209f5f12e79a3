"""Temporary space, which lasts as long as something refers to it."""

import tempfile
import uuid
from pathlib import Path

from dimpipe.storage.paths import AnyPath, is_remote


def scratch_folder(parent: AnyPath | None) -> AnyPath:
    """A new folder under `parent`, or under the system's temporary folder."""
    if parent is not None and is_remote(parent):
        return parent / uuid.uuid4().hex
    return Path(tempfile.mkdtemp(prefix="dimpipe-", dir=parent))
