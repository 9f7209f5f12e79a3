"""Checks that a cluster can serve its dashboard, and that each new worker can do the job."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from dimpipe.errors import ClusterError, needs_extra
from dimpipe.job.cluster.config import ClusterSection, Local, Queue
from dimpipe.job.versions import source_digest
from dimpipe.storage.paths import AnyPath, remove

_SHARE_IT = (
    "Put it on a disk that every worker shares, or in an object store that they have access to."
)


@dataclass(frozen=True)
class SharedPaths:
    """The paths that every worker must reach."""

    inputs: Sequence[AnyPath]
    work: AnyPath
    """A folder inside the output."""


def check_dashboard(section: ClusterSection | None) -> None:
    if isinstance(section, Local | Queue) and section.dashboard and find_spec("bokeh") is None:
        raise ClusterError(needs_extra("dashboard", "dashboard"))


def check_workers(client: Any, addresses: list[str], paths: SharedPaths) -> None:
    """Each must have the same dimpipe, see the input, and be able to write the output."""
    answers = client.run(_probe, paths, workers=addresses, on_error="return")
    for address, answer in answers.items():
        if isinstance(answer, OSError):  # the worker has just died, and will be replaced
            continue
        if isinstance(answer, BaseException) or answer.source_digest != source_digest():
            cause = f" ({answer})" if isinstance(answer, BaseException) else ""
            raise ClusterError(
                f"The worker at {address} does not have the same dimpipe as this machine{cause}. "
                "Install the same version on both."
            )
        if answer.missing_inputs:
            path = answer.missing_inputs[0]
            raise ClusterError(f"The worker at {address} cannot see the input {path}. {_SHARE_IT}")
        if answer.write_error or not (paths.work / answer.written).exists():
            raise ClusterError(
                f"The worker at {address} cannot write to the output {paths.work.parent} "
                f"({answer.write_error or 'what it writes there does not show here'}). {_SHARE_IT}"
            )
        remove(paths.work / answer.written)


@dataclass(frozen=True)
class _ProbeResult:
    source_digest: str
    missing_inputs: list[str]
    written: str
    write_error: str


def _probe(paths: SharedPaths) -> _ProbeResult:
    """Runs on a worker: looks for the inputs, and writes an empty file for the client to find."""
    name, write_error = f"probe-{uuid.uuid4().hex}", ""
    try:
        (paths.work / name).write_bytes(b"")
    except Exception as error:  # each storage library has errors of its own
        write_error = str(error)
    missing = [str(path) for path in paths.inputs if not _exists(path)]
    return _ProbeResult(source_digest(), missing, name, write_error)


def _exists(path: AnyPath) -> bool:
    try:
        return bool(path.exists())
    except Exception:  # each storage library has errors of its own
        return False
