"""Runs the real command, for promises about a whole process."""

import json
import re
import subprocess
import sys

from dimpipe.units import parse_size


def dimpipe_process(*arguments):
    command = [sys.executable, "-m", "dimpipe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def assert_inside_budget(folder, job):
    """Runs a job; its peak must be within both its budget and what `plan` projected."""
    (folder / "job.yaml").write_text(json.dumps({**job, "output": "out"}))
    plan = dimpipe_process("plan", folder / "job.yaml")
    run = dimpipe_process("run", folder / "job.yaml")
    assert run.returncode == 0, run.stderr
    projected = parse_size(re.search(r"memory +(.*) at most", plan.stdout)[1])
    manifest = json.loads((folder / "out/run.json").read_text())
    assert manifest["peak_memory"] <= min(projected, parse_size(job["memory"]))
    return manifest
