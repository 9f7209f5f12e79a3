"""Runs the real command, for promises about a whole process."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from dimpipe.units import parse_size


def require(*programs, root=False):
    """Skips the test, saying why, on a machine that lacks any of these."""
    lacking = [program for program in programs if not shutil.which(program)]
    if root and os.geteuid():
        lacking.append("root's rights")
    if lacking:
        pytest.skip(f"this machine lacks {', '.join(lacking)}")


def dimpipe_process(*arguments):
    command = [sys.executable, "-m", "dimpipe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def assert_inside_budget(folder, job, most_excess=math.inf):
    """Runs a job; its peak must be within both its budget and what `plan` projected.

    The projection may be at most `most_excess` times the peak.
    """
    (folder / "job.yaml").write_text(json.dumps({**job, "output": "out"}))
    plan = dimpipe_process("plan", folder / "job.yaml")
    run = dimpipe_process("run", folder / "job.yaml")
    assert run.returncode == 0, run.stderr
    projected = parse_size(re.search(r"memory +(.*) at most", plan.stdout)[1])
    manifest = json.loads((folder / "out/run.json").read_text())
    assert manifest["peak_memory"] <= min(projected, parse_size(job["memory"]))
    assert projected <= most_excess * manifest["peak_memory"]
    return manifest


class Background:
    """`dimpipe run` on a job, started and left running."""

    def __init__(self, folder, job, *options, prefix=(), env=None):
        (folder / "job.yaml").write_text(json.dumps(job))
        self.log = folder / "run.log"
        command = [*prefix, sys.executable, "-m", "dimpipe", "run", folder / "job.yaml", *options]
        with self.log.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait()

    def wait_until(self, condition, seconds=120):
        """What `condition` gives once that is something; None if the run ends first."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            if found := condition():
                return found
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)
        return None

    def has_progress(self):
        with suppress(FileNotFoundError):  # it is clearing up
            return any(self.log.parent.glob("*/.dimpipe-unfinished/*/journal/*.zip"))
        return False

    def wait_for_progress(self):
        assert self.wait_until(self.has_progress), self.log.read_text()

    def open_files(self):
        with suppress(psutil.Error):
            return self.process.open_files()
        return []

    def kill(self):
        """Whether it was still running."""
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        return self.process.wait() != 0

    def finish(self, status=0):
        assert self.process.wait(timeout=240) == status, self.log.read_text()
        assert "Traceback" not in self.log.read_text()
        return self.log.read_text()


def stored_arrays(result):
    """Every array of a result, as bytes, to compare two results exactly."""
    chunks = (path for path in Path(result).glob("*.zarr/**/*") if path.is_file())
    return {
        path.relative_to(result): path.read_bytes() for path in chunks if path.suffix != ".json"
    }
