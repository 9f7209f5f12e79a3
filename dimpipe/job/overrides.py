"""Addresses such as `pca.n_components` and `input.path`, as `--set` uses them."""

from typing import Any

from dimpipe.catalog import unique_names
from dimpipe.declare import Place
from dimpipe.errors import JobError, suggestion
from dimpipe.job.document import Document, parse_document

# Sections that may be written as their path alone.
_PATH_SECTIONS = ("input", "output")


def parse_override(text: str) -> tuple[str, Any]:
    address, equals, value = text.partition("=")
    if not equals or not address.strip():
        raise JobError(f"--set {text}: write it as key.path=value, such as pca.n_components=10.")
    return address.strip(), parse_document(value, f"--set {address}").value


def override(document: Document, address: str, value: Any, sections: list[str]) -> Place:
    """Put a value at an address, which starts with one of the job's sections or steps."""
    origin, job = f"--set {address}", document.value
    first, *rest = address.split(".")
    steps = _steps_by_name(job)
    if first == "steps" and rest:
        first, *rest = rest
    elif first in _PATH_SECTIONS and not rest and isinstance(value, str):
        rest = ["path"]
    if first in steps:
        place: Place = (*steps[first], *rest)
    elif first in sections:
        place = (first, *rest)
    else:
        hint = suggestion(first, [*steps, *sections])
        raise JobError(f'{origin}: the job has no step or section "{first}". {hint}')

    holder: Any = job
    key: Any
    for depth, key in enumerate(place[:-1]):
        inner = holder[key] if isinstance(holder, list) else holder.get(key)
        if isinstance(inner, str):  # a shorthand: a bare path, or a choice with no parameters
            inner = {"path": inner} if depth == 0 and key in _PATH_SECTIONS else {inner: {}}
        if inner is None:
            inner = {}
        if not isinstance(inner, list if isinstance(place[depth + 1], int) else dict):
            raise JobError(f'{origin}: "{key}" has no parts to set. Set it as a whole.')
        holder[key] = holder = inner
    holder[place[-1]] = value
    for stale in [at for at in document.origins if at[: len(place)] == place]:
        del document.origins[stale]
    document.origins[place] = origin
    return place


def _steps_by_name(job: dict[str, Any]) -> dict[str, Place]:
    steps = job.get("steps")
    names = [
        next(iter(step), "") if isinstance(step, dict) else str(step)
        for step in (steps if isinstance(steps, list) else [])
    ]
    return {
        unique: ("steps", at, name)
        for at, (name, unique) in enumerate(zip(names, unique_names(names), strict=True))
    }
