"""Zarr stores that are written to a URL, where nothing can be renamed, and appear only when whole.

Chunks go straight to their final place. Metadata waits in a local folder, the stage, and until it
is published no reader sees an array. A store that replaces another spells its chunks' keys the
other way, `c.0.0` for `c/0/0`, so that both fit in one place.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zarr.abc.store import Store
from zarr.storage import LocalStore

WRITTEN_BY = "dimpipe_written_by"
"""The attribute of an array that a resumed run can go on with."""

_CHUNK = re.compile(r"(?:^|/)c([./])\d+(?:\1\d+)*$")


def separator_of(key: str) -> str | None:
    """The separator in a chunk's key. None for metadata, and for the one chunk of a scalar."""
    return match[1] if (match := _CHUNK.search(key)) else None


@dataclass(frozen=True)
class Stage:
    url: str
    separator: str
    saved: str
    """The URL of a folder for the metadata that a resumed run needs."""
    clean: bool
    """Whether no earlier attempt has left chunks."""
    taken: frozenset[str] = frozenset()
    """Names at the URL that belong to someone else."""


STAGES: dict[Path, Stage] = {}
"""By their local folders. `zarr_store` looks here."""


class StagedStore(Store):
    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, local: LocalStore, remote: Store, saved: Store, stage: Stage) -> None:
        super().__init__(read_only=local.read_only)
        self.local, self.remote, self.saved, self.stage = local, remote, saved, stage

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StagedStore) and self.local == other.local

    def __str__(self) -> str:
        return str(self.remote)

    def _holder(self, key: str) -> Store:
        return self.remote if separator_of(key) else self.local

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return await self._holder(key).get(key, prototype, byte_range)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self._holder(key).exists(key)

    async def set(self, key: str, value: Any) -> None:
        await self._holder(key).set(key, value)
        is_metadata = key.endswith("zarr.json")
        if is_metadata and WRITTEN_BY in json.loads(value.to_bytes()).get("attributes", {}):
            await self.saved.set(key, value)

    async def delete(self, key: str) -> None:
        await self._holder(key).delete(key)

    async def delete_dir(self, prefix: str) -> None:
        if not self.stage.clean or (self.local.root / prefix).exists():
            keys = [key async for key in self._chunk_keys(f"{prefix.rstrip('/')}/".lstrip("/"))]
            await asyncio.gather(*map(self.remote.delete, keys))
        await self.local.delete_dir(prefix)

    async def _chunk_keys(self, prefix: str) -> AsyncIterator[str]:
        async for key in self.remote.list_prefix(prefix):
            if separator_of(key) == self.stage.separator:
                yield key

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for keys in (self.local.list_prefix(prefix), self._chunk_keys(prefix)):
            async for key in keys:
                yield key

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.local.list_dir(prefix)
