"""Generates a Zarr store eight times the job's memory budget, and reduces it.

Run it from the repository with `python -m workflows.out_of_core`. It takes 4 GB of disk.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.synthetic import write_dense

HERE = Path(__file__).parent

parser = argparse.ArgumentParser(prog="python -m workflows.out_of_core", description=__doc__)
parser.add_argument("--rows", type=int, default=2_000_000)
parser.add_argument("--folder", type=Path, default=HERE / "data")
options = parser.parse_args()

print(f"Generating {options.rows:,} x 512 values in {options.folder}", flush=True)
write_dense(options.folder / "x.zarr", (options.rows, 512), (8192, 512))

job = [HERE / "job.yaml", "--set", f"input={options.folder / 'x.zarr'}"]
job += ["--set", f"output={options.folder / 'result'}"]
for command in (["plan"], ["run", "--overwrite"]):
    print(f"\ndimpipe {command[0]}", flush=True)
    subprocess.run([sys.executable, "-m", "dimpipe", *command, *job], check=True)
