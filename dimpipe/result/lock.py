"""Lets one run at a time write to a result folder."""

import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
from filelock import FileLock, Timeout

from dimpipe.errors import JobError
from dimpipe.storage.paths import AnyPath, is_remote, make_folder, remove

LOCK = "lock"

_RENEWAL_SECONDS, _LEASE_SECONDS = 10.0, 60.0
# Long enough for a rival's claim, made at the same moment, to land.
_SETTLING_SECONDS = 0.3


@contextmanager
def locked(folder: AnyPath, output: AnyPath) -> Iterator[None]:
    make_folder(folder)
    busy = JobError(f"Another run is writing to {output}. Wait for it, or choose another output.")
    with ExitStack() as stack:
        if is_remote(folder) or not _lock_file(folder / LOCK, busy, stack):
            stack.enter_context(_leased(folder / LOCK, busy))
        yield


def _lock_file(path: AnyPath, busy: JobError, stack: ExitStack) -> bool:
    """Take a file lock. False if the file system has none, as on some clusters."""
    try:
        stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
    except Timeout:
        raise busy from None
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            return False
        raise
    return True


@contextmanager
def _leased(path: AnyPath, busy: JobError) -> Iterator[None]:
    """A lease, for storage without locks. It expires unless its holder keeps renewing it."""
    ours = {"token": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
    released = threading.Event()

    def claim() -> None:
        path.write_text(json.dumps(ours | {"time": time.time()}))

    def renew() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with suppress(OSError):
                claim()

    if _alive(_holder(path)):
        raise busy
    claim()
    time.sleep(_SETTLING_SECONDS)
    if _holder(path).get("token") != ours["token"]:
        raise busy
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        remove(path)


def _holder(path: AnyPath) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _alive(holder: dict[str, Any]) -> bool:
    if not holder or time.time() - holder["time"] > _LEASE_SECONDS:
        return False
    return holder["host"] != socket.gethostname() or psutil.pid_exists(holder["pid"])
