"""The `sweep` section: which parameters take which values, and the job at each setting."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from dimpipe.evaluation.candidates import Candidate, as_yaml
from dimpipe.job.config.document import Document
from dimpipe.job.config.overrides import override
from dimpipe.params import KeyPath, Range, Section, doc, mistake_at

MOST_SETTINGS = 10_000

_TOO_MANY = f"a sweep may have at most {MOST_SETTINGS:,} settings. List fewer values."


def _values(written: Any) -> list[Any] | Range:
    if isinstance(written, dict | Range):
        span = Range.model_validate(written)
        if span.last - span.first >= MOST_SETTINGS:
            raise mistake_at((), _TOO_MANY)
        return span
    if isinstance(written, str) or not hasattr(written, "__len__") or not len(written):
        raise mistake_at((), "sweep over a list, such as [1, 2, 5], or a range, {from: 1, to: 9}.")
    if len(written) > MOST_SETTINGS:
        raise mistake_at((), _TOO_MANY)
    return list(written)


def _as_written(values: list[Any] | Range) -> Any:
    return values.model_dump(by_alias=True) if isinstance(values, Range) else values


Sweep = Annotated[
    dict[
        str,
        Annotated[
            Any,
            PlainValidator(_values),
            PlainSerializer(_as_written),
            WithJsonSchema({"type": ["array", "object"]}),
        ],
    ]
    | None,
    doc("A list or a range for each of some parameters, such as pca.n_components."),
]


class _SweepSection(Section):
    sweep: Sweep = None


class SweepGrid:
    """The settings of a sweep, like scikit-learn's `ParameterGrid`.

    It removes `sweep` from the job's document. Each setting is then written into the document as
    `--set` would write it, and so is validated like any other job.
    """

    def __init__(self, document: Document, sections: list[str]) -> None:
        section = {"sweep": document.value.pop("sweep", None)}
        self.written = (
            Document(document.name, section, document.origins).validated(_SweepSection).sweep
        )
        self.document, self.sections = document, sections
        self.values = {
            address: range(one.first, one.last + 1) if isinstance(one, Range) else one
            for address, one in (self.written or {}).items()
        }
        self.places = {address: self._set(address, 0) for address in self.values}
        for address, places in self.places.items():
            if places[0][:2] != ("evaluate", "learner") and not _in_a_step(places[0]):
                raise document.error(
                    ("sweep", address),
                    f'"{address}" cannot be swept, since all settings are scored on the same rows '
                    "in the same way. Sweep the parameters of steps, or of evaluate.learner.",
                )

    def candidates(self, names: list[str], validated: Callable[[], Any]) -> Iterator[Candidate]:
        """Each named list of steps at each distinct setting that applies to it.

        `validated` gives the job as the document stands. Afterwards, the lists in `written` hold
        their values in their declared types.
        """
        applying = {name: self._addresses(name) for name in names}
        counts = (math.prod(len(self.values[at]) for at in some) for some in applying.values())
        if sum(counts) > MOST_SETTINGS:
            raise self.document.error(("sweep",), _TOO_MANY)
        typed: dict[str, dict[str, Any]] = {address: {} for address in self.values}
        for name, addresses in applying.items():
            seen = set()
            for positions in product(*(range(len(self.values[at])) for at in addresses)):
                setting = dict(zip(addresses, positions, strict=True))
                for address, position in setting.items():
                    self._set(address, position)
                job = validated()
                values = {at: self._typed_value(job, name, at, setting[at]) for at in addresses}
                for address, value in values.items():
                    typed[address][as_yaml(value)] = value
                if as_yaml(values) not in seen:
                    seen.add(as_yaml(values))
                    yield Candidate(name, job.lists_of_steps[name], values, job.evaluate.learner)
            for address in addresses:
                self._set(address, 0)
        for address, values in typed.items():
            if self.written and not isinstance(self.written[address], Range):
                self.written[address] = list(values.values())

    def reuse_paths(self, job: Any) -> None:
        """Put the job's validated paths in the document, so that no setting checks them again."""
        self.document.value |= {"input": job.input, "output": job.output}
        if test := job.evaluate.test_input:
            self.document.value["evaluate"]["test"] = test

    def _addresses(self, name: str) -> list[str]:
        return [address for address in self.values if self._place(name, address)]

    def _place(self, name: str, address: str) -> KeyPath:
        """The path of a swept parameter in this list of steps; empty if the list lacks it."""
        own = (at for at in self.places[address] if at[0] != "compare" or at[1] == name)
        return next(own, ())

    def _set(self, address: str, position: int) -> list[KeyPath]:
        value = copy.deepcopy(self.values[address][position])
        origin = self.document.origin(("sweep", address, position))
        return override(self.document, address, value, self.sections, origin)

    def _typed_value(self, job: Any, name: str, address: str, position: int) -> Any:
        """A swept value as the validated job holds it. A choice given by name stays a name."""
        place = self._place(name, address)
        if place[0] == "evaluate":
            value, path = job.evaluate.learner.as_written(), place[2:]
        else:
            start = 2 if place[0] == "compare" else 1
            value = job.lists_of_steps[name][place[start]].saved_parameters()
            path = place[start + 2 :]  # after the step's position and its name
        for key in path:
            value = value[key]
        written = self.values[address][position]
        return str(written) if isinstance(written, str) and isinstance(value, dict) else value


def _in_a_step(place: KeyPath) -> bool:
    return any(isinstance(key, int) for key in place)
