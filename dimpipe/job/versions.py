"""Identifies the running code, so that no job reuses work that other code did."""

import hashlib
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dimpipe
from dimpipe.base.step import Step

_PACKAGES = {
    "numpy": "numpy",
    "scipy": "scipy",
    "dask": "dask",
    "zarr": "zarr",
    "sklearn": "scikit-learn",
}

# Raise a number whenever the same job gives another answer. What is not listed is at 0.
_REVISIONS = {
    "evaluate": 4,
    "select_filter": 2,
    "select_wrapper": 3,
    "select_embedded": 4,
    "factor_analysis": 1,
    "ica": 1,
    "whiten": 1,
    "weight": 1,
    "isomap": 2,
    "lle": 2,
    "laplacian_eigenmaps": 2,
}


def revisions(steps: Sequence[Step], evaluates: bool) -> dict[str, int]:
    """The revisions of a job's methods. A stored result with a lower one is out of date."""
    used = {step.name for step in steps}
    if any(getattr(step, "whiten", False) for step in steps):
        used.add("whiten")
    if evaluates:
        used.add("evaluate")
    return {name: revision for name, revision in _REVISIONS.items() if name in used}


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(package) for name, package in _PACKAGES.items()}
    return {"dimpipe": dimpipe.__version__, "python": platform.python_version(), **libraries}


@cache
def source_digest() -> str:
    """A hash of dimpipe's source, since two checkouts of one version can differ."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def named_modules(job: Any) -> Iterator[tuple[int, int]]:
    """The file size and modification time of each module that a job names under `class`."""
    if isinstance(job, dict) and isinstance(job.get("class"), str):
        with suppress(ImportError, AttributeError, TypeError, ValueError, OSError):
            spec: Any = find_spec(job["class"].rpartition(".")[0])
            status = os.stat(spec.origin)
            yield status.st_size, status.st_mtime_ns
    if isinstance(job, dict | list):
        for part in job.values() if isinstance(job, dict) else job:
            yield from named_modules(part)
