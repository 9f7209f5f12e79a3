"""Runs a piece of work into a result folder, inside its budget, and records what happened."""

import errno
import hashlib
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dimpipe.base.pipeline import Pipeline
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity, current_client
from dimpipe.engine.session import current, using
from dimpipe.errors import BudgetError, DataError, JobError, listing
from dimpipe.evaluation.results import Evaluation
from dimpipe.io.files import fingerprint
from dimpipe.job.cluster.checks import SharedPaths
from dimpipe.job.cluster.config import ClusterSection, Queue, Running
from dimpipe.job.resources import Resources, budgeted, offered_by, peak_memory, worker_peaks
from dimpipe.job.resume import ResumeState, is_others_work
from dimpipe.job.versions import named_modules, source_digest, versions
from dimpipe.result.folder import ResultFolder, check_integrity
from dimpipe.result.manifest import Result, step_records
from dimpipe.storage.paths import AnyPath, as_path, is_remote


class RunContext:
    """One attempt at a result, from the checks on its folder to its manifest."""

    def __init__(
        self, output: str, inputs: list[AnyPath], work: Any, revisions: dict[str, int] | None = None
    ) -> None:
        """`work` is whatever, besides the inputs' contents and the methods' revisions, decides
        the answer.
        """
        self.revisions = revisions or {}
        self.folder, self.inputs = ResultFolder(as_path(output), inputs), inputs
        self.fingerprint = _hashed(work, fingerprint(inputs))
        code = source_digest(), versions(), list(named_modules(work))
        self._identity = _hashed(self.fingerprint, code)[:32]
        self._started, self._clock = datetime.now(UTC), time.perf_counter()
        self._waited, self._begun = 0.0, False

    def earlier_result(self, *, overwrite: bool) -> Result | None:
        """The same work's result, if it is there. Refuses to go on over any other."""
        self.folder.finish_interrupted_move()
        manifest = self.folder.manifest()
        if manifest is None or overwrite:
            return None
        self._refuse_outdated(manifest)
        if self.folder.holds(self.fingerprint):
            try:
                check_integrity(self.folder.path, manifest)
            except DataError as damage:
                raise DataError(f"{damage} Add --overwrite to run the job again.") from None
            if self.folder.work.exists() and not is_others_work(self.folder, self._identity):
                with self.folder.writing():  # its run was killed while clearing up
                    pass
            return Result(self.folder.path, manifest, reused=True)
        same = manifest["fingerprint"] == self.fingerprint
        why = "part of it has been removed" if same else "the job or its input has changed since"
        raise JobError(
            f"{self.folder.path} holds a finished result, and {why}. "
            "Add --overwrite to replace it, or choose another output."
        )

    def _refuse_outdated(self, manifest: dict[str, Any]) -> None:
        stored = manifest.get("revisions", {})
        if "revisions" in manifest and manifest["fingerprint"] != self.fingerprint:
            return  # another job's result, which may well lack these methods
        if revised := [name for name, now in self.revisions.items() if stored.get(name, 0) < now]:
            raise JobError(
                f"{self.folder.path} holds a result of an earlier dimpipe, and the answers of "
                f"{listing(revised)} have been corrected since. Add --overwrite to run the job "
                "again, or choose another output."
            )

    @contextmanager
    def writing(self, memory: int | None, cluster: ClusterSection | None) -> Iterator[AnyPath]:
        """Holds the folder and sets the budget; yields the folder to fill."""
        with self.folder.writing(), budgeted(memory, cluster) as session, ExitStack() as stack:
            self._memory = session.memory
            self._attempt = ResumeState(self.folder, self._identity)
            self._journal = self._attempt.journal
            try:
                stack.enter_context(self._scratch(shared=isinstance(cluster, Queue)))
                offered = Resources(session.memory, session.reserved, capacity())
                if cluster is not None:
                    stack.enter_context(self._cluster(cluster))
                if isinstance(cluster, Running):  # only it can say what it has
                    offered = offered_by(current_client(), offered, memory)
                self._planned = self._attempt.resources(offered)
                with using(journal=self._journal, **vars(self._planned)):
                    yield self.folder.draft
            except BaseException as error:
                self._stop(error)
                raise

    def start_workers(self) -> None:
        """Call this once the job is known to be sound, and before writing to the folder."""
        self._attempt.begin(self._planned)
        self._begun = True
        started = time.perf_counter()
        current_client()
        self._waited = time.perf_counter() - started

    @contextmanager
    def _cluster(self, section: ClusterSection) -> Iterator[None]:
        from dimpipe.job.cluster.start import JobCluster

        needs = SharedPaths([source.absolute() for source in self.inputs], self.folder.work)
        with ExitStack() as stack, using(cluster=JobCluster(section, needs, self._memory, stack)):
            yield

    @contextmanager
    def _scratch(self, *, shared: bool) -> Iterator[None]:
        scratch = self._attempt.scratch
        if not is_remote(scratch):
            with using(scratch=scratch):
                yield
            return
        # Keys and parsed text need a disk. A queue's workers share the working directory.
        parent = Path.cwd() if shared else None
        with (
            tempfile.TemporaryDirectory(prefix=".dimpipe-", dir=parent) as local,
            using(scratch=Path(local), remote_scratch=scratch),
        ):
            yield

    def _stop(self, error: BaseException) -> None:
        self._attempt.set_aside(bad_data=isinstance(error, DataError))
        if isinstance(error, BudgetError) and self._begun:  # more memory must give another plan
            self._attempt.forget_resources()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "the disk is full. Free some space and run the same command to carry on"
            raise OSError(error.errno, advice, str(self.folder.path)) from None

    def describe(
        self,
        job: dict[str, Any],
        data: Dataset,
        pipeline: Pipeline,
        rows: Dataset | None,
        evaluation: Evaluation | None = None,
    ) -> dict[str, Any]:
        """What the manifest will hold."""
        session = current()
        return {
            "job": job,
            "fingerprint": self.fingerprint,
            "revisions": self.revisions,
            "input": {"name": data.name, "shape": data.shape, "description": data.describe()},
            "steps": step_records(pipeline),
            "output_shape": rows and rows.shape,
            "evaluation": evaluation and evaluation.record(),
            "notices": [
                *data.notices,
                *pipeline.notices(),
                *(evaluation.notices if evaluation else ()),
            ],
            "started": self._started.isoformat(timespec="seconds"),
            "startup_seconds": round(self._waited, 3),
            "passes": len(session.passes),
            "resumed_passes": self._journal.reused,
            "memory": self._memory,
            **self._spent(),
            "versions": versions(),
        }

    def finish(self, record: dict[str, Any]) -> Result:
        self.folder.commit(record | self._spent())
        return Result(self.folder.path, self.folder.manifest() or {})

    def _spent(self) -> dict[str, Any]:
        seconds = round(time.perf_counter() - self._clock, 3)
        return {"seconds": seconds, "peak_memory": max([peak_memory(), *worker_peaks()])}


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
