"""Passes inside a task, over rows that are in its memory."""

from contextlib import AbstractContextManager
from typing import Any

from dimpipe.engine.progress import Silent
from dimpipe.engine.session import Capacity, Session, using


class _NoCluster:
    """Hides any current client, to which a task must not send work of its own."""

    def client(self) -> None:
        return None

    def supervise(self) -> None:
        pass


def in_this_thread(**limits: Any) -> AbstractContextManager[Session]:
    """The task is journaled and followed as a whole, so its passes are neither."""
    alone = {"threads": 1, "capacity": Capacity(1, 1), "cluster": _NoCluster()}
    return using(**alone, journal=None, progress=Silent(), passes=[], **limits)
