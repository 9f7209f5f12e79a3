"""What a job would do, worked out without reading its values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Step, StepPlan
from dimpipe.data.categories import with_indicators, with_unseen_levels
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access
from dimpipe.engine.memory import over_budget
from dimpipe.engine.rows import output_bytes, plan_writing, writing_passes
from dimpipe.engine.session import current, holding, reserving, using
from dimpipe.errors import BudgetError, DataError, DimpipeError, JobError
from dimpipe.evaluation.candidates import Candidate, largest_of
from dimpipe.evaluation.cross_validate import EvaluationPlan, plan_evaluation
from dimpipe.evaluation.leakage import check_disjoint, check_ids, check_rows_disjoint
from dimpipe.evaluation.results import EVALUATION
from dimpipe.io.changes import check_unmatched
from dimpipe.io.dispatch import open_input
from dimpipe.io.files import input_paths
from dimpipe.io.missing import first_gap
from dimpipe.job.allowance import unused_allowance
from dimpipe.job.cluster.checks import check_dashboard
from dimpipe.job.cluster.config import Queue, describe_cluster
from dimpipe.job.cluster.launch import batch_script
from dimpipe.job.config.job import ClusterFile, Job, JobSource, load_job
from dimpipe.job.resources import job_session
from dimpipe.learners.prescan import Prescan
from dimpipe.result.folder import ResultFolder
from dimpipe.result.manifest import MANIFEST, labelled_lines
from dimpipe.result.model import MODEL
from dimpipe.result.rows import DATA
from dimpipe.storage.paths import AnyPath, as_path
from dimpipe.storage.scratch import Unparsed
from dimpipe.units import counted, format_size

# Parsing a sparse file sorts its entries on disk, and keeps the sorted runs until they are merged.
_SORTING_COPIES = 2.5


@dataclass(frozen=True)
class Plan:
    """What a job will do. Printing it gives what `dimpipe plan` prints."""

    job: Job
    data: Dataset
    candidate: Candidate
    """Whose steps are planned. If the job has several, it is the one that needs most memory."""
    steps: dict[str, StepPlan]
    writing: Access | None
    memory: int
    prescan: StepPlan | None = None
    cross_validation: EvaluationPlan | None = None
    opening: int = 0
    """The passes that opening the inputs takes."""
    unused: int = 0
    """Memory that the budget keeps for libraries which this job does not load."""

    @property
    def evaluation(self) -> StepPlan | None:
        return self.cross_validation.cost if self.cross_validation else None

    @property
    def passes(self) -> int:
        writing = sum(map(writing_passes, _written(self.job, self.candidate, self.steps)))
        fitting = sum(step.passes for step in self._stages().values())
        return self.opening + bool(self.scratch_bytes) + fitting + writing

    @property
    def peak_memory(self) -> int:
        return max(access.peak for access in self._accesses()) - self.unused

    @property
    def scratch_bytes(self) -> int:
        return max(access.scratch for access in self._accesses())

    @property
    def parsed_bytes(self) -> int:
        """Scratch space for an input that cannot be read where it lies."""
        source = self.data.source
        if source.readable:
            return 0
        return source.nbytes if source.density is None else round(_SORTING_COPIES * source.nbytes)

    def _stages(self) -> dict[str, StepPlan]:
        stages = {"prescan": self.prescan, **self.steps, "evaluate": self.evaluation}
        return {name: step for name, step in stages.items() if step is not None}

    def _accesses(self) -> list[Access]:
        fitting = [step.access for step in self._stages().values()]
        return fitting if self.writing is None else [*fitting, self.writing]

    def __str__(self) -> str:
        data, plans = self.data, list(self.steps.values())
        rows = [("input", f"{data.name}: {data.describe()}, {format_size(data.source.nbytes)}")]
        if setting := self.candidate.describe():
            rows.append(("steps", f"the winner's; here the one that needs most, {setting}"))
        for name, step in self._stages().items():
            passes = counted(step.passes, "pass") if step.passes else "no pass of its own"
            rows += [(name, step.method), ("", ", ".join(filter(None, [passes, step.more_passes])))]
        disk = sum(step.model_bytes for step in plans)
        disk += sum(map(output_bytes, _written(self.job, self.candidate, self.steps)))
        contents = "the model and the rows" if self.writing else "the model alone"
        rows += [
            ("output", f"{self.job.output.path}: {contents}"),
            ("passes", f"{self.passes}"),
            ("memory", f"{format_size(self.peak_memory)} at most, of {format_size(self.memory)}"),
            ("disk", f"about {format_size(disk)}"),
        ]
        if self.parsed_bytes:
            size = format_size(self.parsed_bytes)
            rows.append(("", f"and {size} of scratch for the parsed input"))
        if self.scratch_bytes:
            why = "the input's chunks cannot be read that way inside the budget"
            rows.append(("", f"and {format_size(self.scratch_bytes)} for a scratch copy: {why}"))
        if self.job.cluster is not None:
            rows.append(
                ("cluster", f"{describe_cluster(self.job.cluster)}; the memory is that of each")
            )
        text = labelled_lines(rows + [("notice", notice) for notice in data.notices])
        if isinstance(self.job.cluster, Queue):
            script = batch_script(self.job.cluster, self.memory)
            text += f"\n\nEach worker is submitted as:\n\n{script}"
        return text


def plan(
    job: JobSource, overrides: Mapping[str, Any] | None = None, *, cluster: ClusterFile = None
) -> Plan:
    """Check a job and say what it would do."""
    loaded = load_job(job, overrides, cluster)
    check_dashboard(loaded.cluster)
    ResultFolder(as_path(loaded.output.path), job_paths(loaded))
    with job_session(loaded.memory, loaded.cluster) as session:
        data = open_job_input(loaded, planning=True)
        data = data.with_notices(*_gap_notices(loaded, data))
        if isinstance(data.source, Unparsed):
            data.source.start = None  # which frees its scratch file
        plans = plan_job(loaded, data, open_test(loaded, data, planning=True))
        unused = unused_allowance(loaded, data)
    # A plan does not search a long input for incomplete rows.
    searched = sum(options.drop_incomplete_rows for options in loaded.inputs)
    opening = max(len(session.passes), searched if data.dtype.kind == "f" else 0)
    return replace(max(plans, key=lambda plan: plan.peak_memory), opening=opening, unused=unused)


def _gap_notices(job: Job, data: Dataset) -> list[str]:
    """A warning, if the rows that a plan has seen hold a gap that a step might refuse."""
    if job.input.drop_incomplete_rows or (job.input.where and not data.source.readable):
        return []
    lists = [candidate.steps for candidate in job.candidates]
    if not any(map(_may_refuse_gaps, lists)) or (gap := first_gap(data)) is None:
        return []
    # A filter may drop the gap first, and a selector's learner may take it.
    verb = "may" if all(steps[0].passes_missing for steps in lists) else "would"
    return [f"the run {verb} stop at {gap}"]


def _may_refuse_gaps(steps: Sequence[Step]) -> bool:
    for step in steps:
        if step.name == "impute" or getattr(step, "max_missing", None) == 0:
            return False
        if not step.takes_missing:
            return True
    return False


def job_paths(job: Job) -> list[AnyPath]:
    """What the job reads. Its patterns may not match what it writes."""
    entries = [MANIFEST, MODEL]
    if job.output.rows:
        entries.append(DATA)
    if job.evaluate:
        entries.append(EVALUATION)
    check_unmatched(job.patterns, as_path(job.output.path), entries)
    return [path for options in job.inputs for path in input_paths(options)]


def open_job_input(job: Job, *, planning: bool = False) -> Dataset:
    """Open the input. If its rows are to be split without groups, refuse ids that repeat."""
    keys = job.evaluate is not None and job.evaluate.splits_input and job.input.groups is None
    data = open_input(job.input, planning=planning, keys=keys, steps=job.all_steps)
    check_ids(data)
    return replace(data, keys={})


def open_test(job: Job, data: Dataset, *, planning: bool = False) -> Dataset | None:
    """Open the evaluation's separate test input, if it has one."""
    test = job.evaluate.test_input if job.evaluate else None
    if test is None:
        return None
    check_disjoint(job.input, test)
    with reserving(data.held_bytes):
        rows = open_input(test, planning=planning, steps=job.all_steps)
    if not planning:  # a plan may not have applied the conditions
        check_rows_disjoint(job.input, test, data, rows)
    return rows


def prescan_for(job: Job, data: Dataset) -> Prescan:
    """One prescan for the evaluation and every candidate's steps, so that they all agree."""
    prescan = job.evaluate.prescan(data) if job.evaluate else Prescan()
    for candidate in job.candidates:
        if isinstance(own := Pipeline(candidate.steps).prescan(), Prescan):
            prescan |= own
    return prescan


def plan_job(job: Job, data: Dataset, test: Dataset | None) -> list[Plan]:
    """The job's plan; or two, if only the prescan can tell whether the target is classes.

    Planning stops at the first part that is over the budget, but a later one may need more still.
    So a refused job is planned again with more memory, to name a budget that suffices for it all.
    """
    try:
        return _plan_each_task(job, data, test)
    except BudgetError as error:
        refusal = error
    except (DataError, JobError):
        # A plan may have seen only the first few levels of a long sorted file.
        most = job.input.max_levels
        if data.source.readable or all(len(one.levels) >= most for one in data.categories):
            raise
        categories = [with_unseen_levels(one, most) for one in data.categories]
        wider = with_indicators(data, categories)
        return plan_job(job, wider, test and with_indicators(test, categories))
    needed = refusal.needed
    while True:
        try:
            with using(memory=needed):
                _plan_each_task(job, data, test)
            break
        except BudgetError as later:
            if later.needed <= needed:
                raise refusal from None
            needed = later.needed
    raise refusal if needed == refusal.needed else over_budget("This job", needed)


def _plan_each_task(job: Job, data: Dataset, test: Dataset | None) -> list[Plan]:
    """A plan for each way of taking the target that is still open, and that would work."""
    prescan = prescan_for(job, data)
    data = prescan.with_named_task(data)
    with holding(test or data):
        scanning = prescan.plan(data)
    tasks: Any = ["regression", "classification"] if prescan.reads_task(data) else [data.task]
    plans, errors = [], []
    for task in tasks:
        # Until the prescan shows otherwise, no two rows are identical.
        scanned = replace(data, task=task, duplicates_known=True)
        try:
            plans.append(replace(_plan_scanned(job, scanned, test), prescan=scanning))
        except DimpipeError as error:
            errors.append(error)
    if not plans:
        raise errors[0]
    return plans


def _plan_scanned(job: Job, data: Dataset, test: Dataset | None) -> Plan:
    """Plan the evaluation and the last fit. Any candidate may win, so each must fit the budget."""
    # The order decides the wording of an error. A lone candidate's should be about the whole
    # input, not about a fold. With several, the evaluation's errors name the one at fault.
    if not job.chooses:
        plan = _plan_last_fit(job, data, job.candidates[0])
        return replace(plan, cross_validation=_plan_evaluation(job, data, test))
    evaluation = _plan_evaluation(job, data, test)
    plans = (_plan_last_fit(job, data, one) for one in largest_of(job.candidates))
    return replace(max(plans, key=lambda plan: plan.peak_memory), cross_validation=evaluation)


def _plan_evaluation(job: Job, data: Dataset, test: Dataset | None) -> EvaluationPlan | None:
    if job.evaluate is None:
        return None
    return plan_evaluation(
        job.evaluate, job.candidates, data, test, seed=job.seed, choosing=job.chooses
    )


def _plan_last_fit(job: Job, data: Dataset, candidate: Candidate) -> Plan:
    pipeline = Pipeline(candidate.steps)
    steps = pipeline.plan(data)
    named = dict(zip(pipeline.named_steps, steps, strict=True))
    with reserving(sum(step.model_bytes for step in steps)):
        ways = map(plan_writing, _written(job, candidate, named))
        writing = max(ways, key=lambda way: way.peak, default=None)
    return Plan(job, data, candidate, named, writing, current().memory)


def _written(job: Job, candidate: Candidate, steps: dict[str, StepPlan]) -> list[Dataset]:
    """The metas of the rows that the result will hold."""
    names = [*job.earlier_rows(candidate), list(steps)[-1]] if job.writes_rows(candidate) else []
    return [steps[name].output for name in names]
