"""Whether a finished result still has every chunk. It only lists; reading finds altered ones."""

from typing import Any

import zarr

from dimpipe.storage.paths import AnyPath
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.storage.zarr.missing_chunks import check_chunks
from dimpipe.storage.zarr.source import open_zarr


def check_whole(folder: AnyPath, manifest: dict[str, Any]) -> None:
    for entry in manifest["entries"]:
        root = open_zarr(folder / entry) if entry.endswith(".zarr") else None
        for key, node in root.members(None) if isinstance(root, zarr.Group) else ():
            if isinstance(node, zarr.Array) and node.ndim and node.size:
                check_chunks(Chunks(node, f"{folder}/{entry}/{key}"))
