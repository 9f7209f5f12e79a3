"""What is to be scored, arranged as a tree so that shared leading steps are fitted once."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

from dimpipe.base.step import Role, Step
from dimpipe.learners.learner import Learner

STEPS_ALONE = "steps"
ALL_FEATURES = "all features"


@dataclass(frozen=True, eq=False)
class Candidate:
    """A list of steps at one setting."""

    name: str
    steps: Sequence[Step]
    values: dict[str, Any] = field(default_factory=dict)
    """Of the swept parameters, by address."""
    learner: Learner | None = None
    """In place of the evaluation's own."""
    optional: bool = False
    """Whether the run goes on if it cannot be scored."""

    def describe(self, without: str = "") -> str:
        values = [f"{key} = {spelled(one)}" for key, one in self.values.items() if key != without]
        named = "" if self.name == STEPS_ALONE else self.name
        return " at ".join(filter(None, [named, ", ".join(values)]))

    @cached_property
    def fits(self) -> list["FitKey"]:
        return [FitKey.of(step) for step in self.steps]


def spelled(value: Any) -> str:
    """A parameter's value as a job would have it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {spelled(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(spelled, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def preparing(steps: Sequence[Step]) -> list[Step]:
    """The leading steps that only ready the columns, such as `standardize`."""
    return list(takewhile(lambda step: step.role is Role.PREPARES, steps))


@dataclass(frozen=True)
class ReferenceSpace:
    """With no target, the one space in which all candidates' rows are compared with the input's."""

    steps: int = 0
    """How many leading steps, which all candidates share, lead there."""
    standardized: bool = False
    """Whether the columns are then standardized, as the candidates go on in different ways."""

    @classmethod
    def of(cls, candidates: Sequence[Candidate]) -> "ReferenceSpace":
        ways = {tuple(one.fits[: len(preparing(one.steps))]) for one in candidates}
        shared = takewhile(lambda fits: len(set(fits)) == 1, zip(*ways, strict=False))
        return cls(len(list(shared)), standardized=len(ways) > 1)


@dataclass(frozen=True)
class FitKey:
    """Steps of one identity need only one fit between them, at the largest size."""

    identity: str
    size: int
    """0 unless its answers nest."""

    @classmethod
    def of(cls, step: Step) -> "FitKey":
        parameters, nested = step.saved_parameters(), step.nested_parameter()
        size = parameters.pop(nested) if nested else 0
        return cls(json.dumps([step.name, parameters], sort_keys=True), size)


@dataclass(frozen=True, eq=False)
class Leaf:
    """Candidates that one learner scores after some of a branch's steps."""

    depth: int
    learner: Learner | None
    optional: bool
    sizes: dict[int, int]
    """By each candidate's number; 0 for all the columns."""


@dataclass(frozen=True, eq=False)
class Branch:
    """A run of steps that some candidates share. Only the last may be wanted at several sizes."""

    name: str
    steps: list[Step]
    ends: list[Leaf]
    forks: dict[int, list["Branch"]]
    """What goes on from each size; 0 for all the columns."""


def largest_of(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Without those that differ from another only by a smaller size of their last step."""
    ordered = sorted(candidates, key=lambda one: one.fits[-1].size)
    return list({(*one.fits[:-1], one.fits[-1].identity): one for one in ordered}.values())


def branches(candidates: dict[int, Candidate], start: int = 0) -> list[Branch]:
    """For the steps from `start` on. A candidate with none joins the first branch."""
    groups: dict[str, dict[int, Candidate]] = {}
    for number, one in sorted(candidates.items(), key=lambda item: len(item[1].steps) == start):
        identity = one.fits[start].identity if one.fits[start:] else next(iter(groups))
        groups.setdefault(identity, {})[number] = one
    return [_branch(group, start) for group in groups.values()]


def _branch(group: dict[int, Candidate], start: int) -> Branch:
    def at(depth: int) -> list[FitKey]:
        return [one.fits[depth] for one in group.values() if len(one.steps) > depth]

    stop = start + 1
    while len(set(at(stop - 1))) == 1 and len({fit.identity for fit in at(stop)}) == 1:
        stop += 1
    reaching = (one for one in group.values() if len(one.steps) >= stop)
    largest = max(reaching, key=lambda one: one.fits[stop - 1].size)
    several = len(set(at(stop - 1))) > 1
    ends: dict[tuple[int, str], Leaf] = {}
    going_on: dict[int, dict[int, Candidate]] = {}
    for number, one in group.items():
        size = one.fits[stop - 1].size if several and len(one.steps) >= stop else 0
        if len(one.steps) > stop:
            going_on.setdefault(size, {})[number] = one
            continue
        end = Leaf(len(one.steps) - start, one.learner, one.optional, {})
        kind = end.depth, repr((one.learner, one.optional))
        ends.setdefault(kind, end).sizes[number] = size
    forks = {size: branches(some, stop) for size, some in going_on.items()}
    return Branch(largest.describe(), list(largest.steps[start:stop]), list(ends.values()), forks)
