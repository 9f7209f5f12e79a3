"""Measures time and memory, of a call or of a whole process."""

import os
import resource
import subprocess
import sys
import time

RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# These pin OpenBLAS to old kernels, which would slow every contestant.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class Stopwatch:
    """`with Stopwatch() as watch: ...`, and then `watch.seconds`."""

    def __enter__(self) -> "Stopwatch":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started


def touch_memory() -> None:
    """Use and free `BENCHMARK_TOUCH_MB`, in another process.

    Some virtual machines take back memory that has been free for a few seconds. Its next use is
    then thirty times as slow, and falls on whichever contestant happens to meet it.
    """
    if megabytes := int(os.environ.get("BENCHMARK_TOUCH_MB", 0)):
        touch = [sys.executable, "-c", f"import numpy; numpy.ones({megabytes}_000_000, 'u1')"]
        # As an orphan it counts in no peak. Its output closes when it ends.
        subprocess.run(["sh", "-c", '"$@" &', "sh", *touch], capture_output=True, check=True)


def execute(*command: object) -> tuple[float, int]:
    """Runs a process, and returns its wall time and peak resident bytes."""
    arguments = list(map(str, command))
    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    touch_memory()
    environment["BENCHMARK_STARTED"] = str(time.time())
    with Stopwatch() as watch:
        process = subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {' '.join(arguments)}")
    return watch.seconds, usage.ru_maxrss * RSS_UNIT


def seconds_since_start() -> float:
    """The age of this process, which `execute` started."""
    return time.time() - float(os.environ["BENCHMARK_STARTED"])


def peak_bytes() -> int:
    """The largest resident size so far of this process, or of any child of it that has ended."""
    both = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return max(resource.getrusage(who).ru_maxrss for who in both) * RSS_UNIT
