"""What `run`, `apply` and `update` share: a result folder, its manifest, a budget and a cluster."""

import errno
import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from datetime import UTC, datetime
from functools import partial
from typing import Any

from dimpipe.base.pipeline import Pipeline
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import current_client
from dimpipe.engine.session import current, using
from dimpipe.errors import BudgetError, DataError, JobError, listing
from dimpipe.evaluation.results import Evaluation
from dimpipe.io.changes import InputChangedError, Snapshot
from dimpipe.job.cluster.config import ClusterSection
from dimpipe.job.resources import (
    Resources,
    job_session,
    on_cluster,
    peak_memory,
    scratch_in,
    worker_peaks,
)
from dimpipe.job.resume import ResumeState, has_other_jobs_work
from dimpipe.job.versions import named_modules, source_digest, versions
from dimpipe.result.folder import check_integrity, result_folder
from dimpipe.result.manifest import Result, step_records
from dimpipe.storage.paths import AnyPath, as_path, names_in


class RunContext:
    """One run into a result folder, from the checks on that folder to its manifest."""

    def __init__(
        self,
        output: str,
        inputs: list[AnyPath],
        patterns: list[str],
        work: Any,
        revisions: dict[str, int] | None = None,
    ) -> None:
        """`inputs` are what the `patterns` match. `work` is the JSON of what decides the answer."""
        self.revisions = revisions or {}
        self.folder, self.inputs = result_folder(as_path(output), inputs), inputs
        self._snapshot, self._checked = Snapshot(inputs, patterns), False
        self.fingerprint = _hashed(work, self._snapshot.fingerprint)
        code = source_digest(), versions(), list(named_modules(work))
        # Saved work is of no use if it may have come from other values.
        attempt = uuid.uuid4().hex if self._snapshot.unknown else ""
        self._identity = _hashed(self.fingerprint, code, attempt)[:32]
        self._started, self._clock = datetime.now(UTC), time.perf_counter()
        self._begun = False
        self._workers: Any = None
        self._whole_job: Context | None = None

    def earlier_result(self, *, overwrite: bool) -> Result | None:
        """The folder's result, if it is of this same work. Any other result there is an error."""
        self.folder.finish_interrupted_move()
        manifest = self.folder.manifest()
        if manifest is None or overwrite:
            return None
        self._refuse_outdated(manifest)
        same = manifest["fingerprint"] == self.fingerprint
        if same and names_in(self.folder.path).issuperset(manifest["entries"]):
            if self._snapshot.unknown:
                raise JobError(
                    f"{self.folder.path} holds a finished result of this job, but the server does "
                    f"not show whether {self._snapshot.unknown} has changed since. Add --overwrite "
                    "to run it again, or keep the result if you know that it has not."
                )
            try:
                check_integrity(self.folder.path, manifest)
            except DataError as damage:
                raise DataError(f"{damage} Add --overwrite to run the job again.") from None
            if self.folder.work.exists() and not has_other_jobs_work(self.folder, self._identity):
                # Its run was killed while clearing up. Releasing the folder finishes that.
                with self.folder.writing():
                    pass
            return Result(self.folder.path, manifest, reused=True)
        why = "part of it has been removed" if same else "the job or its input has changed since"
        raise JobError(
            f"{self.folder.path} holds a finished result, and {why}. "
            "Add --overwrite to replace it, or choose another output."
        )

    def _refuse_outdated(self, manifest: dict[str, Any]) -> None:
        """Refuse a result whose methods have been corrected since it was made."""
        stored = manifest.get("revisions", {})
        if "revisions" in manifest and manifest["fingerprint"] != self.fingerprint:
            return  # another job's result, which may well lack these methods
        revised = [name for name, now in self.revisions.items() if stored.get(name, 0) < now]
        filled_in = any("chunks are absent" in notice for notice in manifest["notices"])
        if filled_in and "revisions" not in manifest:
            revised.append("reading absent chunks")
        if revised:
            raise JobError(
                f"{self.folder.path} holds a result of an earlier dimpipe, and the answers of "
                f"{listing(revised)} have been corrected since. Add --overwrite to run the job "
                "again, or choose another output."
            )

    @contextmanager
    def writing(
        self,
        memory: int | None,
        cluster: ClusterSection | None,
        plan: Callable[[], object] | None = None,
    ) -> Iterator[AnyPath]:
        """Lock the folder and set the budget. Yields the draft folder to fill.

        If opening the input needs the workers, as text does, the job must first pass `plan`.
        """
        with self.folder.writing(), job_session(memory, cluster) as session, ExitStack() as stack:
            self._memory = session.memory
            self._state = ResumeState(self.folder, self._identity)
            try:
                stack.enter_context(scratch_in(self._state.scratch, cluster))
                if cluster is not None:
                    early = partial(self._begin_early, plan)
                    workers = on_cluster(cluster, self.inputs, self.folder.work, memory, early)
                    self._workers = stack.enter_context(workers)
                self._planned = self._state.resources(Resources.of_session())
                with using(journal=self._state.journal, **vars(self._planned)):
                    self._whole_job = copy_context()
                    yield self.folder.draft
            except BaseException as error:
                self._handle_failure(self._input_change(error) or error)
                raise

    def start_workers(self) -> None:
        """Start any cluster. Call it after the job is planned, and before writing to the folder."""
        self._begin()
        current_client()

    def _begin_early(self, plan: Callable[[], object] | None) -> None:
        """For a reader that starts the workers. Plan under the job's budget, not the reader's."""
        if self._whole_job is not None:
            self._whole_job.run(self._begin, plan)

    def _begin(self, plan: Callable[[], object] | None = None) -> None:
        """Make the work folder this job's, once, and only if it passes `plan`."""
        if self._begun:
            return
        if plan is not None:
            with using(journal=None, passes=[]):
                plan()
        self._state.begin(self._planned)
        self._begun = True

    def _input_change(self, error: BaseException) -> InputChangedError | None:
        """The real cause, if the input seems damaged because it was rewritten during the run."""
        if isinstance(error, DataError):
            try:
                self._snapshot.check()
            except InputChangedError as change:
                return change
            except JobError:  # the store cannot be asked
                pass
        return None

    def _handle_failure(self, error: BaseException) -> None:
        if isinstance(error, InputChangedError):
            self._state.discard()
            raise error from None
        self._state.save_after_failure(bad_data=isinstance(error, DataError))
        # So that a rerun with more memory makes a new plan.
        if isinstance(error, BudgetError) and self._begun:
            self._state.forget_resources()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "the disk is full. Free some space and run the same command to carry on"
            raise OSError(error.errno, advice, str(self.folder.path)) from None

    def record(
        self,
        job: dict[str, Any],
        data: Dataset,
        pipeline: Pipeline,
        rows: Dataset | None,
        evaluation: Evaluation | None = None,
    ) -> dict[str, Any]:
        """The contents of `run.json`."""
        return {
            "job": job,
            "fingerprint": self.fingerprint,
            "revisions": self.revisions,
            "input": {"name": data.name, "shape": data.shape, "description": data.describe()},
            "steps": step_records(pipeline),
            "output_shape": rows.shape if rows else None,
            "evaluation": evaluation.record() if evaluation else None,
            "notices": [
                *data.notices,
                *pipeline.notices(),
                *(evaluation.notices if evaluation else ()),
            ],
            "started": self._started.isoformat(timespec="seconds"),
            "startup_seconds": round(self._workers.startup_seconds if self._workers else 0.0, 3),
            "passes": len(current().passes),
            "resumed_passes": self._state.journal.reused,
            "memory": self._memory,
            **self._time_and_memory(),
            "versions": versions(),
        }

    def check_input(self) -> None:
        """Refuse an input that has changed. Call it after the last read; `finish` does if not."""
        if not self._checked:
            self._snapshot.check()
        self._checked = True

    def finish(self, record: dict[str, Any]) -> Result:
        self.check_input()
        self.folder.commit(record | self._time_and_memory())
        return Result(self.folder.path, self.folder.manifest() or {})

    def _time_and_memory(self) -> dict[str, Any]:
        seconds = round(time.perf_counter() - self._clock, 3)
        return {"seconds": seconds, "peak_memory": max([peak_memory(), *worker_peaks()])}


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
