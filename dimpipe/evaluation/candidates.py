"""The lists of steps that an evaluation scores, as a tree in which shared steps are fitted once."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, Self

from dimpipe.base.step import Role, Step
from dimpipe.learners.learner import Learner

STEPS_ALONE = "steps"
ALL_FEATURES = "all features"
NESTED = "nested"


@dataclass(frozen=True)
class FitKey:
    """Identifies a fit. Steps with equal `parameters` share one, made at the largest size."""

    parameters: str
    """The step's name and parameters, except its `nested_parameter`."""
    size: int
    """The value of its `nested_parameter`, such as `n_components`, or 0 if it has none."""

    @classmethod
    def of(cls, step: Step) -> Self:
        parameters, nested = step.saved_parameters(), step.nested_parameter()
        size = parameters.pop(nested) if nested else 0
        return cls(json.dumps([step.name, parameters], sort_keys=True), size)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A list of steps at one setting of the sweep."""

    name: str
    steps: Sequence[Step]
    values: dict[str, Any] = field(default_factory=dict)
    """The values of the swept parameters, by address."""
    learner: Learner | None = None
    """The learner that scores it, if that is not the evaluation's default."""
    optional: bool = False
    """Whether the run goes on if it cannot be scored."""

    def describe(self, without: str = "") -> str:
        values = [f"{key} = {as_yaml(one)}" for key, one in self.values.items() if key != without]
        named = "" if self.name == STEPS_ALONE else self.name
        return " at ".join(filter(None, [named, ", ".join(values)]))

    @cached_property
    def keys(self) -> list[FitKey]:
        return [FitKey.of(step) for step in self.steps]

    @property
    def row_keys(self) -> list[FitKey]:
        """Those of the steps that decide which rows it has."""
        last = max((at for at, step in enumerate(self.steps) if step.drops_rows), default=-1)
        return self.keys[: last + 1]


def as_yaml(value: Any) -> str:
    """A parameter's value as it would be written in a job."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_yaml(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def preprocessing_steps(steps: Sequence[Step]) -> list[Step]:
    """The leading steps that only prepare the columns, such as `standardize`."""
    return list(takewhile(lambda step: step.role is Role.PREPARES, steps))


def largest_of(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates, less those that differ from another only by a smaller last step."""
    largest = {}
    for one in sorted(candidates, key=lambda one: one.keys[-1].size):
        *earlier, last = one.keys
        largest[*earlier, last.parameters] = one
    return list(largest.values())


@dataclass(frozen=True, eq=False)
class Leaf:
    """The candidates that end after the same step of a branch, and have the same learner."""

    depth: int
    """How many of the branch's steps they have."""
    learner: Learner | None
    optional: bool
    sizes: dict[int, int]
    """The size to which each cuts the last step, by the candidate's number; 0 leaves it whole."""
    refusal: str = ""
    """Why an optional one is not scored, if planning finds no memory for it."""


@dataclass(frozen=True, eq=False)
class Branch:
    """Consecutive steps that some candidates share. They may want the last at different sizes."""

    name: str
    steps: list[Step]
    leaves: list[Leaf]
    children: list[tuple[int, "Branch"]]
    """The branches that follow, each with the size to which it cuts the last step, or 0."""
    keeps_rows: bool = False
    """Whether its output is computed once for its children. Planning sets this, and the next."""
    later_peak: int = 0
    """The memory for scoring its leaves and fitting its children."""


def build_tree(candidates: dict[int, Candidate], start: int = 0) -> list[Branch]:
    """The branches for these numbered candidates' steps, from position `start` on."""
    groups: dict[str, dict[int, Candidate]] = {}
    for number, one in candidates.items():
        if len(one.steps) > start:
            groups.setdefault(one.keys[start].parameters, {})[number] = one
    # "All features" may have no step at all. It becomes a leaf at the root of the first branch.
    first = next(iter(groups.values()))
    # `first` is one of the groups, and is changed in place.
    first |= {number: one for number, one in candidates.items() if len(one.steps) == start}
    return [_branch(group, start) for group in groups.values()]


def _branch(group: dict[int, Candidate], start: int) -> Branch:
    def keys_at(position: int) -> set[FitKey]:
        return {one.keys[position] for one in group.values() if len(one.steps) > position}

    # Take in the next step while all agree on this one, and differ in the next by size at most.
    last = start
    while len(keys_at(last)) == 1 and len({key.parameters for key in keys_at(last + 1)}) == 1:
        last += 1
    sizes = {number: one.keys[last].size for number, one in group.items() if len(one.steps) > last}
    largest = group[max(sizes, key=sizes.__getitem__)]
    sizes_differ = len(keys_at(last)) > 1

    leaves: dict[tuple[int, str, bool], Leaf] = {}
    continuing: dict[int, dict[int, Candidate]] = {}
    for number, one in group.items():
        size = sizes.get(number, 0) if sizes_differ else 0
        if len(one.steps) > last + 1:
            continuing.setdefault(size, {})[number] = one
        else:
            leaf = Leaf(len(one.steps) - start, one.learner, one.optional, {})
            leaf = leaves.setdefault((leaf.depth, repr(leaf.learner), leaf.optional), leaf)
            leaf.sizes[number] = size
    children = [
        (size, child) for size, some in continuing.items() for child in build_tree(some, last + 1)
    ]
    steps = list(largest.steps[start : last + 1])
    if sizes_differ:
        steps[-1] = steps[-1].covering(min(sizes.values()))
    return Branch(largest.describe(), steps, list(leaves.values()), children)
