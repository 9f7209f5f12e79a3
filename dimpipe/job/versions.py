"""Which code is running: work is shared or carried on only where it is the same."""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dimpipe

_LIBRARIES = {name: name for name in ("numpy", "scipy", "dask", "zarr")} | {
    "sklearn": "scikit-learn"
}


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(package) for name, package in _LIBRARIES.items()}
    return {"dimpipe": dimpipe.__version__, "python": platform.python_version(), **libraries}


@cache
def source_digest() -> str:
    """Two checkouts can have one version number and differ."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def named_modules(job: Any) -> Iterator[tuple[int, int]]:
    """The size and time of the module of each third-party class that a written job names."""
    if isinstance(job, dict) and isinstance(job.get("class"), str):
        with suppress(ImportError, AttributeError, TypeError, ValueError, OSError):
            spec: Any = find_spec(job["class"].rpartition(".")[0])
            status = os.stat(spec.origin)
            yield status.st_size, status.st_mtime_ns
    for part in job.values() if isinstance(job, dict) else job if isinstance(job, list) else ():
        yield from named_modules(part)
