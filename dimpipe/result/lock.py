"""Lets one run at a time write to a result folder."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from filelock import FileLock, Timeout

from dimpipe.errors import JobError
from dimpipe.store.places import Place, is_remote, make_folder, remove

LOCK = "lock"

_RENEWAL_SECONDS, _LEASE_SECONDS = 10.0, 60.0
# Long enough for a rival's claim, made at the same moment, to land.
_SETTLING_SECONDS = 0.3


@contextmanager
def locked(folder: Place, output: Place) -> Iterator[None]:
    make_folder(folder)
    busy = JobError(f"Another run is writing to {output}. Wait for it, or choose another output.")
    with (_leased if is_remote(folder) else _file_locked)(folder / LOCK, busy):
        yield


@contextmanager
def _file_locked(path: Place, busy: JobError) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise busy from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _leased(path: Place, busy: JobError) -> Iterator[None]:
    """An object store has no locks. The holder of this one keeps saying that it is alive."""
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


def _holder(path: Place) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _alive(holder: dict[str, Any]) -> bool:
    if not holder or time.time() - holder["time"] > _LEASE_SECONDS:
        return False
    return holder["host"] != socket.gethostname() or psutil.pid_exists(holder["pid"])
