"""Compiles loops with Numba, and keeps the machine code wherever this user may write."""

import gc
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# Loading Numba makes a great many lasting objects, which the collector would scan again and again.
_collecting = gc.isenabled()
gc.disable()
try:
    import numba
    import numba.core.registry
    import numba.extending

    numba.core.registry.cpu_target.target_context.refresh()  # as the first compiled call would
finally:
    if _collecting:
        gc.enable()

_redirecting = threading.Lock()

intrinsic: Any = numba.extending.intrinsic
"""Numba's own types for it count the typing context among a caller's arguments."""


def compiled(*, allocates: bool = True, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, releasing the GIL and cached.

    Numba caches in `NUMBA_CACHE_DIR`, beside the source, or in the home folder, and raises if it
    can write to none, as on many cluster nodes. There the cache goes to the temporary folder.

    A loop that never `allocates` an array is spared Numba's counting of references, which costs
    two atomic operations wherever an array is handed to a function.
    """
    options["_nrt"] = allocates

    def decorate(function: Callable[..., Any]) -> Any:
        with _redirecting:
            with suppress(RuntimeError):
                return numba.njit(nogil=True, cache=True, **options)(function)
            usual = numba.config.CACHE_DIR  # type: ignore[attr-defined]
            try:
                vars(numba.config)["CACHE_DIR"] = str(_private_folder())
                return numba.njit(nogil=True, cache=True, **options)(function)
            except (OSError, RuntimeError):
                return numba.njit(nogil=True, **options)(function)
            finally:
                vars(numba.config)["CACHE_DIR"] = usual

    return decorate


def _private_folder() -> Path:
    """Cached code is run, so nobody else may be able to put it there."""
    folder = Path(tempfile.gettempdir(), f"dimpipe-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder
