"""Addresses such as `pca.n_components` and `input.path`, as `--set` and `sweep` use them."""

from collections.abc import Mapping
from typing import Any

from dimpipe.errors import JobError, suggestion
from dimpipe.io.options import Input
from dimpipe.job.config.document import Document, parse_document
from dimpipe.params import KeyPath
from dimpipe.registry import STEPS, step_class, unique_names

# Sections that may be written as their path alone.
_PATH_SECTIONS = ("input", "output")


def parse_override(text: str) -> tuple[str, Any]:
    address, equals, value = text.partition("=")
    if not equals or not address.strip():
        raise JobError(f"--set {text}: write it as key.path=value, such as pca.n_components=10.")
    return address.strip(), parse_document(value, f"--set {address}").value


def overridden(
    document: Document, overrides: Mapping[str, Any] | None, sections: list[str]
) -> Document:
    """Apply the overrides to the document in place, and return it."""
    for address, value in (overrides or {}).items():
        override(document, address, value, sections)
        if isinstance(swept := document.value.get("sweep"), dict):
            swept.pop(address, None)  # a parameter that is set is no longer swept
    return document


def override(
    document: Document, address: str, value: Any, sections: list[str], origin: str = ""
) -> list[KeyPath]:
    """Put a value at an address, which starts with one of the job's sections or steps.

    Returns the paths that were set: under `compare`, one in each list that has the step.
    """
    origin = origin or f"--set {address}"
    first, *rest = address.split(".")
    steps = _steps_by_name(document.value)
    if first == "steps" and rest:
        first, *rest = rest
    elif first in _PATH_SECTIONS and not rest and isinstance(value, str):
        rest = ["path"]
    elif first == "sweep" and rest:  # its keys are addresses themselves
        end = rest[-1:] if rest[-1] in ("from", "to") else []
        rest = [".".join(rest[: len(rest) - len(end)]), *end]
    if first not in steps and first not in sections:
        hint = suggestion(first, [*steps, *sections])
        if owner := owner_of(first, document.value):
            hint = f'Did you mean "{owner}.{address}"?'
        raise JobError(f'{origin}: the job has no step or section "{first}". {hint}')
    places = [(*start, *rest) for start in steps.get(first, [(first,)])]
    for place in places:
        _put(document, place, value, origin)
    return places


def owner_of(parameter: str, job: dict[str, Any]) -> str | None:
    """The input, or the job's first step, that takes a parameter of this name."""
    kinds = {name: places[0][-1] for name, places in _steps_by_name(job).items()}
    owners = {"input": Input} | {
        name: step_class(kind).parameters() for name, kind in kinds.items() if kind in STEPS
    }
    for name, section in owners.items():
        if parameter in (field.alias or key for key, field in section.model_fields.items()):
            return name
    return None


def _put(document: Document, place: KeyPath, value: Any, origin: str) -> None:
    """Set one value, expanding any shorthand on the way to it."""
    holder: Any = document.value
    key: Any
    for depth, key in enumerate(place[:-1]):
        inner = holder[key] if isinstance(holder, list) else holder.get(key)
        if inner is None or (key == "evaluate" and isinstance(inner, str | bool)):
            inner = {}
        if isinstance(inner, str):  # a shorthand: a bare path, or a choice with no parameters
            inner = {"path": inner} if depth == 0 and key in _PATH_SECTIONS else {inner: {}}
        if not isinstance(inner, list if isinstance(place[depth + 1], int) else dict):
            raise JobError(f'{origin}: "{key}" has no parts to set. Set it as a whole.')
        holder[key] = inner
        holder = inner
    holder[place[-1]] = value
    for stale in [at for at in document.origins if at[: len(place)] == place]:
        del document.origins[stale]
    document.origins[place] = origin


def _steps_by_name(job: dict[str, Any]) -> dict[str, list[KeyPath]]:
    """The paths of the job's steps, by their unique names, such as `pca` and `pca_2`."""
    lists: dict[KeyPath, Any] = {("steps",): job.get("steps")}
    if isinstance(compared := job.get("compare"), dict):
        lists |= {("compare", name): steps for name, steps in compared.items()}
    places: dict[str, list[KeyPath]] = {}
    for start, steps in lists.items():
        names = [
            next(iter(step), "") if isinstance(step, dict) else str(step)
            for step in (steps if isinstance(steps, list) else [])
        ]
        for at, (name, unique) in enumerate(zip(names, unique_names(names), strict=True)):
            places.setdefault(unique, []).append((*start, at, name))
    return places
