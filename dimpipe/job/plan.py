"""What a job would do, worked out without reading its values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.engine.memory import over_budget
from dimpipe.engine.rows import output_dtype, plan_writing
from dimpipe.engine.session import current, reserving, using
from dimpipe.errors import BudgetError, DimpipeError
from dimpipe.evaluation.candidates import Candidate, largest_of
from dimpipe.evaluation.cross_validate import Contest
from dimpipe.evaluation.leakage import check_ids
from dimpipe.evaluation.options import check_apart
from dimpipe.evaluation.splits import Splits, evaluation_prescan
from dimpipe.io.dispatch import open_input
from dimpipe.io.files import input_paths
from dimpipe.job.cluster.sizing import batch_script, describe
from dimpipe.job.config.job import ClusterFile, Job, JobSource, load_job
from dimpipe.job.resources import budgeted
from dimpipe.learners.prescan import Prescan
from dimpipe.result.folder import ResultFolder
from dimpipe.result.manifest import labelled_lines
from dimpipe.storage.paths import AnyPath, as_path
from dimpipe.units import counted, format_size

# Sparse entries are sorted in runs, which stay until the rows have been merged from them.
_SORTING_COPIES = 2.5


@dataclass(frozen=True)
class Plan:
    """Printing it gives what `dimpipe plan` prints."""

    job: Job
    data: Dataset
    steps: dict[str, StepPlan]
    writing: Access | None
    memory: int
    evaluation: StepPlan | None = None
    supposing: str = ""
    """The setting whose steps are shown, if the job has several."""
    prescan: StepPlan | None = None

    @property
    def passes(self) -> int:
        return sum(step.passes for step in self._work().values()) + (self.writing is not None)

    @property
    def peak_memory(self) -> int:
        return max(access.peak for access in self._accesses())

    @property
    def scratch_bytes(self) -> int:
        return max(access.scratch for access in self._accesses())

    @property
    def parsed_bytes(self) -> int:
        """Scratch space for an input that cannot be read where it lies."""
        source = self.data.source
        copies = 0 if source.readable else 1 if source.density is None else _SORTING_COPIES
        return round(copies * source.nbytes)

    def _work(self) -> dict[str, StepPlan]:
        work = {"prescan": self.prescan, **self.steps, "evaluate": self.evaluation}
        return {name: step for name, step in work.items() if step is not None}

    def _accesses(self) -> list[Access]:
        fitting = [step.access for step in self._work().values()]
        return fitting if self.writing is None else [*fitting, self.writing]

    def __str__(self) -> str:
        data, plans = self.data, list(self.steps.values())
        rows = [("input", f"{data.name}: {data.describe()}, {format_size(data.source.nbytes)}")]
        if self.supposing:
            rows.append(("steps", f"the winner's; here the one that needs most, {self.supposing}"))
        for name, step in self._work().items():
            passes = counted(step.passes, "pass") if step.passes else "no pass of its own"
            rows += [(name, step.method), ("", ", ".join(filter(None, [passes, step.more_passes])))]
        disk = sum(step.model_bytes for step in plans)
        if self.writing:
            result = plans[-1].output
            disk += result.shape[0] * result.shape[1] * output_dtype(result).itemsize
        contents = "the model and the rows" if self.writing else "the model alone"
        rows += [
            ("output", f"{self.job.output.path}: {contents}"),
            ("passes", f"{self.passes + bool(self.scratch_bytes)}"),
            ("memory", f"{format_size(self.peak_memory)} at most, of {format_size(self.memory)}"),
            ("disk", f"about {format_size(disk)}"),
        ]
        if self.parsed_bytes:
            rows.append(
                ("", f"and {format_size(self.parsed_bytes)} of scratch for the parsed input")
            )
        if self.scratch_bytes:
            why = "the input's chunks cannot be read that way inside the budget"
            rows.append(("", f"and {format_size(self.scratch_bytes)} for a scratch copy: {why}"))
        if self.job.cluster is not None:
            rows.append(("cluster", f"{describe(self.job.cluster)}; the memory is that of each"))
        text = labelled_lines(rows + [("notice", notice) for notice in data.notices])
        script = batch_script(self.job.cluster, self.memory)
        return f"{text}\n\nEach worker is submitted as:\n\n{script}" if script else text


def plan(
    job: JobSource, overrides: Mapping[str, Any] | None = None, *, cluster: ClusterFile = None
) -> Plan:
    """Check a job and say what it would do."""
    loaded = load_job(job, overrides, cluster)
    ResultFolder(as_path(loaded.output.path), job_paths(loaded))
    with budgeted(loaded.memory, loaded.cluster):
        data = open_job_input(loaded, planning=True)
        return plan_before_prescan(loaded, data, open_test(loaded, data, planning=True))[0]


def job_paths(job: Job) -> list[AnyPath]:
    return [path for options in job.inputs for path in input_paths(options)]


def open_job_input(job: Job, *, planning: bool = False) -> Dataset:
    """If an evaluation is to divide the rows and has no groups, their ids must not repeat."""
    divides = job.evaluate is not None and job.evaluate.test_input is None
    data = open_input(job.input, planning=planning, keys=divides and job.input.groups is None)
    check_ids(data)
    return replace(data, keys={})


def open_test(job: Job, data: Dataset, *, planning: bool = False) -> Dataset | None:
    test = job.evaluate.test_input if job.evaluate else None
    if test is None:
        return None
    check_apart(job.input, test)
    with reserving(data.held_bytes):
        return open_input(test, planning=planning)


def contest_for(job: Job, data: Dataset, test: Dataset | None) -> Contest | None:
    if job.evaluate is None:
        return None
    return Contest(Splits(job.evaluate, data, test, job.seed), job.candidates, job.chooses)


def prescan_for(job: Job, data: Dataset) -> Prescan:
    """One for every setting's steps and the evaluation, so that they all agree."""
    prescan = evaluation_prescan(job.evaluate, data) if job.evaluate else Prescan()
    for candidate in job.candidates:
        if isinstance(own := Pipeline(candidate.steps).prescan(), Prescan):
            prescan |= own
    return prescan


def plan_before_prescan(
    job: Job, data: Dataset, test: Dataset | None
) -> tuple[Plan, Contest | None]:
    """If the target may yet be classes or numbers, the plan is for the one that needs more."""
    prescan = prescan_for(job, data)
    data, scanning, refusal = prescan.supposed(data), None, None
    with reserving(test.held_bytes if test else 0):
        try:
            scanning = prescan.plan(data)
        except BudgetError as error:
            # The steps may need still more, and then theirs is the figure to name.
            refusal = error
    outlines = [scanning.output if scanning else replace(data, duplicates_known=True)]
    if prescan.reads_task(data):
        outlines = [replace(outlines[0], task=task) for task in ("regression", "classification")]
    plans, errors = [], []
    for outline in outlines:
        try:
            contest = contest_for(job, outline, test)
            plans.append((replace(plan_job(job, outline, contest), prescan=scanning), contest))
        except DimpipeError as error:
            errors.append(error)
    if not plans and not (refusal and getattr(errors[0], "needed", math.inf) < refusal.needed):
        raise errors[0]
    if refusal is not None:
        raise refusal
    return max(plans, key=lambda planned: planned[0].peak_memory)


def plan_job(job: Job, data: Dataset, contest: Contest | None) -> Plan:
    try:
        return _plan(job, data, contest)
    except BudgetError as refusal:
        raise _whole_need(job, data, contest, refusal) from None


def _plan(job: Job, data: Dataset, contest: Contest | None) -> Plan:
    """Any setting may win, so the last fit is planned for the one that needs most."""
    if contest is None or not job.chooses:
        last = _plan_last_fit(job, data, job.candidates[0])
        return replace(last, evaluation=contest.plan() if contest else None)
    evaluation = contest.plan()
    plans = (_plan_last_fit(job, data, one) for one in largest_of(job.candidates))
    return replace(max(plans, key=lambda plan: plan.peak_memory), evaluation=evaluation)


def _plan_last_fit(job: Job, data: Dataset, chosen: Candidate) -> Plan:
    pipeline = Pipeline(chosen.steps)
    steps = pipeline.plan(data)
    with reserving(sum(step.model_bytes for step in steps)):
        writing = plan_writing(steps[-1].output) if job.writes_rows(chosen) else None
    named = dict(zip(pipeline.named_steps, steps, strict=True))
    return Plan(job, data, named, writing, current().memory, supposing=chosen.describe())


def _whole_need(
    job: Job, data: Dataset, contest: Contest | None, refusal: BudgetError
) -> BudgetError:
    """A later step may need more than the first that was refused; name a figure for them all."""
    needed = refusal.needed
    while True:
        try:
            with using(memory=needed):
                _plan(job, data, contest)
        except BudgetError as later:
            if later.needed <= needed:
                return refusal
            needed = later.needed
        else:
            return refusal if needed == refusal.needed else over_budget("This job", needed)
