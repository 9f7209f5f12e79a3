"""What every worker must show before it is trusted with a job."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dimpipe.errors import ClusterError
from dimpipe.job.versions import source_digest
from dimpipe.storage.paths import AnyPath, remove


@dataclass(frozen=True)
class SharedPaths:
    inputs: Sequence[AnyPath]
    work: AnyPath
    """A folder inside the output."""


def check_workers(client: Any, addresses: list[str], needs: SharedPaths) -> None:
    probe = f"probe-{uuid.uuid4().hex}"
    answers = client.run(_look, needs, probe, workers=addresses, on_error="return")
    for address, answer in answers.items():
        if isinstance(answer, OSError):  # it has just gone, and will be replaced
            continue
        if isinstance(answer, BaseException) or answer.code != source_digest():
            cause = f" ({answer})" if isinstance(answer, BaseException) else ""
            raise ClusterError(
                f"The worker at {address} does not have the same dimpipe as this machine{cause}. "
                "Install the same version on both."
            )
        if answer.unseen:
            raise ClusterError(
                f"The worker at {address} cannot see the input {answer.unseen[0]}. Put it on a "
                "disk that every worker shares, or in an object store that they have access to."
            )
        if answer.refusal or not (needs.work / answer.wrote).exists():
            raise ClusterError(
                f"The worker at {address} cannot write to the output {needs.work.parent} "
                f"({answer.refusal or 'what it writes there does not show here'}). Put it on a "
                "disk that every worker shares, or in an object store that they have access to."
            )
        remove(needs.work / answer.wrote)


@dataclass(frozen=True)
class _Answer:
    code: str
    unseen: list[str]
    wrote: str
    refusal: str


def _look(needs: SharedPaths, probe: str) -> _Answer:
    name, refusal = f"{probe}-{uuid.uuid4().hex}", ""
    try:
        (needs.work / name).write_bytes(b"")
    except Exception as error:  # each storage library has errors of its own
        refusal = str(error)
    return _Answer(
        source_digest(), [str(at) for at in needs.inputs if not _seen(at)], name, refusal
    )


def _seen(path: AnyPath) -> bool:
    try:
        return bool(path.exists())
    except Exception:  # each storage library has errors of its own
        return False
