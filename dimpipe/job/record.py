"""Runs a piece of work into a result folder, inside its budget, and records what happened."""

import hashlib
import json
import math
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

import dimpipe
from dimpipe.core.dataset import Dataset
from dimpipe.core.pipeline import Pipeline
from dimpipe.core.session import Session, current, using
from dimpipe.errors import JobError
from dimpipe.evaluation.table import Evaluation
from dimpipe.readers.dispatch import fingerprint
from dimpipe.result.folder import ResultFolder
from dimpipe.result.summary import summarize
from dimpipe.units import MB

_LIBRARIES = ("numpy", "scipy", "dask", "zarr", "sklearn")
_BASELINE_STEP = 32 * MB


@dataclass(frozen=True)
class Result:
    """A finished result folder. Printing it gives the summary."""

    path: Path
    manifest: dict[str, Any] = field(repr=False)
    """The contents of `run.json`."""
    reused: bool = False
    """Whether the same work on the same input had been done already."""

    def __str__(self) -> str:
        summary = summarize(self.path, self.manifest)
        if not self.reused:
            return summary
        return f"Already done, and the input is unchanged. --overwrite runs it again.\n{summary}"

    def __fspath__(self) -> str:
        return str(self.path)


class Recording:
    """One attempt at a result, from the checks on its folder to its manifest."""

    def __init__(self, output: Path, inputs: list[Path], work: Any) -> None:
        """`work` is whatever, besides the inputs' contents, decides the answer."""
        self.folder = ResultFolder(output, inputs)
        described = json.dumps([work, fingerprint(inputs)], sort_keys=True)
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()
        self._started, self._clock = datetime.now(UTC), time.perf_counter()

    def earlier_result(self, *, overwrite: bool) -> Result | None:
        """The same work's result, if it is there. Refuses to go on over any other."""
        self.folder.finish_interrupted_move()
        manifest = self.folder.manifest()
        if manifest is None or overwrite:
            return None
        if self.folder.holds(self.fingerprint):
            return Result(self.folder.path, manifest, reused=True)
        same = manifest["fingerprint"] == self.fingerprint
        why = "part of it has been removed" if same else "the job or its input has changed since"
        raise JobError(
            f"{self.folder.path} holds a finished result, and {why}. "
            "Add --overwrite to replace it, or choose another output."
        )

    @contextmanager
    def writing(self, memory: int | None) -> Iterator[Path]:
        with self.folder.writing() as draft, budgeted(memory), using(scratch=self.folder.scratch):
            yield draft

    def finish(
        self,
        job: dict[str, Any],
        data: Dataset,
        pipeline: Pipeline,
        rows: Dataset | None,
        evaluation: Evaluation | None = None,
    ) -> Result:
        session = current()
        versions = {name: sys.modules[name].__version__ for name in _LIBRARIES}
        self.folder.commit(
            {
                "job": job,
                "fingerprint": self.fingerprint,
                "input": {"name": data.name, "shape": data.shape, "description": data.describe()},
                "steps": _steps(pipeline),
                "output_shape": rows and rows.shape,
                "evaluation": evaluation and evaluation.record(),
                "notices": [
                    *data.notices,
                    *pipeline.notices(),
                    *(evaluation.notices if evaluation else ()),
                ],
                "started": self._started.isoformat(timespec="seconds"),
                "seconds": round(time.perf_counter() - self._clock, 3),
                "passes": len(session.passes),
                "memory": session.memory,
                "peak_memory": peak_memory(),
                "versions": {
                    "dimpipe": dimpipe.__version__,
                    "python": platform.python_version(),
                    **versions,
                },
            }
        )
        return Result(self.folder.path, self.folder.manifest() or {})


def _steps(pipeline: Pipeline) -> list[dict[str, Any]]:
    records = []
    for position, (name, step) in enumerate(pipeline.named_steps.items()):
        scalars = {key: value for key, value in step.learned().items() if _is_scalar(value)}
        effort = asdict(pipeline.efforts[position]) if pipeline.efforts else {}
        records.append({"name": name, **effort, "findings": step.findings(), **scalars})
    return records


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


@contextmanager
def budgeted(memory: int | None) -> Iterator[Session]:
    """A job's budget, with a count of passes of its own."""
    outer = current()
    reserved = outer.reserved
    if outer.whole_process:
        # In coarse steps, so that the same job gets the same plan each time.
        steps = math.ceil(psutil.Process().memory_info().rss / _BASELINE_STEP + 0.5)
        reserved = max(reserved, steps * _BASELINE_STEP)
    with using(memory=memory or outer.memory, reserved=reserved, passes=[]) as session:
        yield session
    outer.passes.extend(session.passes)


def peak_memory() -> int:
    """The most that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # its rusage carries over the peak of the parent process
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
