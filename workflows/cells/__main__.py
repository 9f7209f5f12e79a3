"""Generates counts for several donors, reduces them, and exports the result for Scanpy.

It needs anndata. A million cells take 8 GB of disk.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from workflows.cells.samples import write_samples

JOB = Path(__file__).with_name("job.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m workflows.cells", description=__doc__)
    parser.add_argument("--cells", type=int, default=20_000)
    parser.add_argument("--donors", type=int, default=4)
    parser.add_argument("--memory", default="2GB")
    parser.add_argument("--folder", type=Path, default=JOB.with_name("data"))
    options = parser.parse_args()
    write_samples(options.folder / "samples", options.cells, options.donors)
    shutil.copy(JOB, options.folder)
    for command in (
        ["run", JOB.name, "--set", f"memory={options.memory}"],
        ["export", "results/cells", "cells.h5ad"],
    ):
        program = [sys.executable, "-m", "dimpipe", *command, "--overwrite"]
        subprocess.run(program, cwd=options.folder, check=True)


if __name__ == "__main__":
    main()
