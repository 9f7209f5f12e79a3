"""A job, typed and checked. Nothing here reads data."""

import copy
import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

from dimpipe.base.step import Role, Step
from dimpipe.errors import JobError, suggestion
from dimpipe.evaluation.candidates import STEPS_ALONE, Candidate
from dimpipe.evaluation.options import EvaluateSection, complete_test_input, with_step_defaults
from dimpipe.io.options import Input
from dimpipe.io.writers import ending_of
from dimpipe.job.cluster.config import Cluster
from dimpipe.job.config.document import Document, read_document
from dimpipe.job.config.overrides import overridden, owner_of
from dimpipe.job.config.sweep import Sweep, SweepGrid
from dimpipe.params import (
    Location,
    Natural,
    PathSection,
    Section,
    Size,
    doc,
    expecting,
    mistake_at,
    split_choice,
    validated_choice,
)
from dimpipe.registry import STEPS, step_class, unique_names

ClusterFile = str | os.PathLike[str] | None
JobSource = str | os.PathLike[str] | Mapping[str, Any]

MOST_STEPS = 1000


class Output(PathSection, title="output"):
    """Where the result goes."""

    path: Annotated[Location, doc("A new or empty folder, or an earlier result.")]
    rows: Annotated[
        bool | Annotated[list[str], Field(min_length=1)],
        expecting("true, false or a list of steps"),
        doc("Write the last step's rows, and any listed step's; false keeps the model alone."),
    ] = True

    @model_validator(mode="after")
    def _is_a_folder(self) -> "Output":
        if ending_of(self.path):
            raise mistake_at(
                ("path",),
                f"output is a folder, not a file such as {Path(self.path).name}. Name a folder; "
                '"dimpipe export" then writes its rows to a file.',
            )
        return self


def _step(value: Any) -> Any:
    name, parameters = split_choice(value, list(STEPS), "step")
    kind = step_class(name)
    if kind.shorthand and not isinstance(parameters, dict):
        parameters = {kind.shorthand: parameters}
    counts = {"n_components", "n_features"} & set(kind.parameters().model_fields)
    if counts and isinstance(parameters, str | int | float):
        example = f"{name}: {{{counts.pop()}: {parameters}}}"
        raise mistake_at((name,), f'{name} takes its parameters by name, as in "{example}".')
    checked = validated_choice(name, parameters, kind.parameters().model_validate)
    step = kind(**{key: getattr(checked, key) for key in checked.model_fields_set})
    try:
        step.saved_parameters()
    except JobError as error:
        raise mistake_at((name,), str(error)) from None
    return step


def _step_as_written(step: Any) -> dict[str, Any]:
    return {step.name: step.saved_parameters()}


def _list_of_steps(value: Any) -> Any:
    if not isinstance(value, list) or not value:
        raise mistake_at((), 'steps should be a list, with each step on a line such as "- pca".')
    return value


Steps = Annotated[
    list[Annotated[Any, PlainValidator(_step), PlainSerializer(_step_as_written)]],
    BeforeValidator(_list_of_steps),
]


class Job(Section, title="a job"):
    """What to read, what to do with it, and where to put the result."""

    input: Annotated[Input, doc("The data: a path, or a mapping with a path and options.")]
    steps: Annotated[Steps | None, doc("What to do, in order.")] = None
    compare: Annotated[
        Annotated[dict[str, Steps], Field(min_length=1)] | None,
        doc("In place of steps: named lists of steps, of which the best is kept."),
    ] = None
    sweep: Sweep = None
    output: Annotated[Output, doc("The result folder: a path, or a mapping with a path.")]
    evaluate: EvaluateSection = False  # type: ignore[assignment]
    memory: Annotated[
        Size | None, doc("Peak memory of the process. By default, half of what it may use.")
    ] = None
    seed: Annotated[Natural, doc("Seeds every random draw.")] = 0
    cluster: Annotated[Cluster, doc("Where passes run. By default, on threads here.")] = None

    _candidates: list[Candidate] = PrivateAttr(default_factory=list)

    @model_validator(mode="after")
    def _check_and_seed_steps(self) -> "Job":
        if self.steps and self.compare:
            raise mistake_at(
                ("compare",), 'a job takes "steps" or "compare", not both. Remove one.'
            )
        if not self.steps and not self.compare:
            raise mistake_at((), '"steps" is missing. Add it.')
        for step in chain(*self.lists_of_steps.values()):
            if getattr(step, "random_state", 0) is None:
                step.random_state = self.seed
        return self

    @model_validator(mode="after")
    def _check_kept_rows(self) -> "Job":
        lists = self.lists_of_steps.values()
        known = [name for steps in lists for name in unique_names([one.name for one in steps])]
        for name in self.output.rows if isinstance(self.output.rows, list) else ():
            if name not in known:
                problem = f'the job has no step "{name}". {suggestion(name, known)}'
                raise mistake_at(("output", "rows"), problem)
        return self

    @model_validator(mode="before")
    @classmethod
    def _complete_test_input(cls, written: Any) -> Any:
        return complete_test_input(written)

    @model_validator(mode="after")
    def _complete_evaluation(self) -> "Job":
        is_set = "evaluate" in self.model_fields_set
        every_step = list(chain(*self.lists_of_steps.values()))
        vars(self)["evaluate"] = with_step_defaults(self.evaluate, is_set, every_step)
        return self

    @property
    def lists_of_steps(self) -> dict[str, list[Any]]:
        return self.compare or {STEPS_ALONE: self.steps or []}

    @property
    def chooses(self) -> bool:
        """Whether the evaluation picks one of several candidates."""
        return bool(self.sweep or self.compare)

    @property
    def candidates(self) -> list[Candidate]:
        """Each list of steps at each setting of the sweep."""
        return self._candidates or [Candidate(*named) for named in self.lists_of_steps.items()]

    def with_steps_of(self, chosen: Candidate) -> "Job":
        """The same job, with the swept parameters of steps at their chosen values."""
        if self.compare is None:
            return self.model_copy(update={"steps": chosen.steps})
        return self.model_copy(update={"compare": self.compare | {chosen.name: chosen.steps}})

    @property
    def all_steps(self) -> list[Step]:
        """Those of every candidate."""
        return [step for candidate in self.candidates for step in candidate.steps]

    @property
    def inputs(self) -> list[Input]:
        """The input, and the evaluation's test input if it has one."""
        test = self.evaluate and self.evaluate.test_input
        return [self.input, test] if test else [self.input]

    @property
    def patterns(self) -> list[str]:
        return [pattern for options in self.inputs for pattern in options.paths]

    def writes_rows(self, chosen: Candidate) -> bool:
        changed = any(step.role is not Role.DESCRIBES for step in chosen.steps)
        return isinstance(self.output.rows, list) or (self.output.rows and changed)

    def earlier_rows(self, chosen: Candidate) -> list[str]:
        """The steps before the last whose rows are written too."""
        listed = self.output.rows if isinstance(self.output.rows, list) else []
        names = unique_names([step.name for step in chosen.steps])
        return [name for name in names[:-1] if name in listed]


def load_job(
    source: JobSource, overrides: Mapping[str, Any] | None = None, cluster: ClusterFile = None
) -> Job:
    """Read and validate a job.

    Paths in a file are relative to it; those in a mapping or an override, to the working directory.
    """
    if isinstance(source, Mapping):
        document = Document("job", copy.deepcopy(dict(source)))
    else:
        document = read_document(Path(source))
    if not isinstance(document.value, dict):
        raise JobError(
            f'{document.name}: a job is a mapping with "input", "steps" and "output". '
            '"dimpipe init" writes one to start from.'
        )
    use_cluster_file(document, cluster)
    _refuse_misplaced_parameters(document)
    _refuse_too_many_steps(document)
    overridden(document, overrides, list(Job.model_fields))
    if document.value.get("sweep") or document.value.get("compare"):
        return _job_with_candidates(document)
    return document.validated(Job)


def _refuse_misplaced_parameters(document: Document) -> None:
    for key in document.value:
        if key not in Job.model_fields and (owner := owner_of(key, document.value)):
            path = "path: ..., " if owner == "input" and key != "path" else ""
            example = f"{owner}: {{{path}{key}: ...}}"
            raise document.error((key,), f'"{key}" belongs under {owner}. Write "{example}".')


def _refuse_too_many_steps(document: Document) -> None:
    compared = document.value.get("compare")
    key = "compare" if isinstance(compared, dict) else "steps"
    lists = document.value[key].values() if key == "compare" else [document.value.get(key)]
    count = sum(len(steps) for steps in lists if isinstance(steps, list))
    if count > MOST_STEPS:
        problem = (
            f"the job has {count:,} steps, and may have {MOST_STEPS:,}. Split it into several."
        )
        raise document.error((key,), problem)


def _job_with_candidates(document: Document) -> Job:
    """A job with `sweep` or `compare`, validated at every setting. Its steps have the first."""
    document.value.setdefault("evaluate", True)
    grid = SweepGrid(document, list(Job.model_fields))
    job = document.validated(Job)
    if job.evaluate is None:
        problem = "a sweep or a comparison chooses by the scores of evaluate. Leave it on."
        raise document.error(("evaluate",), problem)
    grid.reuse_paths(job)
    candidates = list(grid.candidates(list(job.lists_of_steps), lambda: document.validated(Job)))
    job = job.model_copy(update={"sweep": grid.written})
    job._candidates = candidates
    return job


def use_cluster_file(document: Document, file: ClusterFile) -> None:
    """Replace the job's cluster section with a file's, in which `cluster:` may be left out."""
    if file is None:
        return
    site = read_document(Path(file))
    wrapped = isinstance(site.value, dict) and list(site.value) == ["cluster"]
    if site.value is None:
        raise JobError(f'{file} is empty. Write a cluster section in it, such as "local: {{}}".')
    document.value["cluster"] = site.value["cluster"] if wrapped else site.value
    document.origins = {at: line for at, line in document.origins.items() if at[:1] != ("cluster",)}
    for at, line in site.origins.items():
        inside = at[1:] if wrapped else at
        document.origins["cluster", *inside] = line
