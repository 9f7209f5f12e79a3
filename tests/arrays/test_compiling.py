"""Kernels from a read-only install, run by a user who has no home to write to."""

import os
import shutil
import subprocess
import sys

import pytest

KERNEL = """
from dimpipe.arrays.compiling import compiled

@compiled()
def twice(x):
    return 2 * x

print(twice(21), "cached" if twice.stats.cache_hits else "compiled")
"""
NOBODY = 65534
# Root can write anywhere. This user cannot, but may read a Python that lies in root's home.
AS_NOBODY = [
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


@pytest.fixture
def run_kernel(tmp_path):
    root = os.getuid() == 0
    if root and (not shutil.which("setpriv") or subprocess.run([*AS_NOBODY, "true"]).returncode):
        pytest.skip("setpriv cannot give up root's rights here")
    install, scratch = tmp_path / "install", tmp_path / "tmp"
    for folder in (install, scratch):
        folder.mkdir()
    (install / "kernel.py").write_text(KERNEL)
    install.chmod(0o555)
    scratch.chmod(0o1777)
    command = [*AS_NOBODY * root, sys.executable, install / "kernel.py"]
    environment = {"HOME": install, "TMPDIR": scratch, "PATH": os.environ["PATH"]}
    environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    return lambda: subprocess.check_output(command, env=environment, text=True).strip()


def test_a_kernel_is_cached_with_no_writable_install_or_home(run_kernel, tmp_path):
    assert [run_kernel(), run_kernel()] == ["42 compiled", "42 cached"]
    [cache] = (tmp_path / "tmp").iterdir()
    assert cache.stat().st_mode & 0o777 == 0o700

    cache.chmod(0o777)  # now anyone could have changed the code in it
    assert run_kernel() == "42 compiled"
