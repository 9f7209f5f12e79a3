"""The `sweep` section: which parameters take which values, and the job at each setting."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from dimpipe.evaluation.candidates import Candidate, spelled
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


class _Alone(Section):
    sweep: Sweep = None


class SweepGrid:
    """Takes the section out of a job's document, and writes settings into what is left."""

    def __init__(self, document: Document, sections: list[str]) -> None:
        section = {"sweep": document.value.pop("sweep", None)}
        self.written = Document(document.name, section, document.origins).validated(_Alone).sweep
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
        """`validated` gives the job as the document stands. Lists are left with checked values."""
        applying = {name: self._addresses(name) for name in names}
        counts = (math.prod(len(self.values[at]) for at in some) for some in applying.values())
        if sum(counts) > MOST_SETTINGS:
            raise self.document.error(("sweep",), _TOO_MANY)
        checked: dict[str, dict[str, Any]] = {address: {} for address in self.values}
        for name, addresses in applying.items():
            seen = set()
            for positions in product(*(range(len(self.values[at])) for at in addresses)):
                setting = dict(zip(addresses, positions, strict=True))
                for address, position in setting.items():
                    self._set(address, position)
                job = validated()
                values = {at: self._checked(job, name, at, setting[at]) for at in addresses}
                for address, value in values.items():
                    checked[address][spelled(value)] = value
                if spelled(values) not in seen:
                    seen.add(spelled(values))
                    learner = job.evaluate.learner
                    yield Candidate(name, job.lists_of_steps[name], values, learner)
            for address in addresses:
                self._set(address, 0)
        for address, values in checked.items():
            if self.written and not isinstance(self.written[address], Range):
                self.written[address] = list(values.values())

    def keep_checked(self, job: Any) -> None:
        """No setting changes the paths, so they need not be looked up again for each."""
        self.document.value |= {"input": job.input, "output": job.output}
        if test := job.evaluate.test_input:
            self.document.value["evaluate"]["test"] = test

    def _addresses(self, name: str) -> list[str]:
        return [address for address in self.values if self._place(name, address)]

    def _place(self, name: str, address: str) -> KeyPath:
        own = (at for at in self.places[address] if at[0] != "compare" or at[1] == name)
        return next(own, ())

    def _set(self, address: str, position: int) -> list[KeyPath]:
        value = copy.deepcopy(self.values[address][position])
        origin = self.document.origin(("sweep", address, position))
        return override(self.document, address, value, self.sections, origin)

    def _checked(self, job: Any, name: str, address: str, position: int) -> Any:
        """The value in its declared type. A choice that was only named stays so."""
        place = self._place(name, address)
        if place[0] == "evaluate":
            value, path = job.evaluate.learner.as_written(), place[2:]
        else:
            at, _, *path = place[1 + (place[0] == "compare") :]  # type: ignore[assignment]
            value = job.lists_of_steps[name][at].saved_parameters()
        for key in path:
            value = value[key]
        written = self.values[address][position]
        return str(written) if isinstance(written, str) and isinstance(value, dict) else value


def _in_a_step(place: KeyPath) -> bool:
    return any(isinstance(key, int) for key in place)
