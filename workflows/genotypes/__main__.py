"""Generates a cohort's genotypes, finds their ancestry components, and exports them for PLINK.

Run it from the repository with `python -m workflows.genotypes`. It takes 150 MB of disk.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.genotypes import write_bed

HERE = Path(__file__).parent

parser = argparse.ArgumentParser(prog="python -m workflows.genotypes", description=__doc__)
parser.add_argument("--samples", type=int, default=5000)
parser.add_argument("--variants", type=int, default=100_000)
parser.add_argument("--folder", type=Path, default=HERE / "data")
options = parser.parse_args()
cohort, result = options.folder / "cohort.bed", options.folder / "result"

print(f"Generating {options.samples:,} x {options.variants:,} calls in {cohort}", flush=True)
write_bed(cohort, options.samples, options.variants)

job = [HERE / "job.yaml", "--set", f"input.path={cohort}", "--set", f"output={result}"]
exports = [["export", result, cohort.with_suffix(end)] for end in (".eigenvec", ".eigenval")]
for command in (["run", *job], *exports):
    print(f"\ndimpipe {command[0]}", flush=True)
    subprocess.run([sys.executable, "-m", "dimpipe", *command, "--overwrite"], check=True)
