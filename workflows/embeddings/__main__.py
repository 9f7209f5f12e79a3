"""Generates shards of float16 embeddings, shortens them, and merges in a tenth as many more.

Run it from the repository with `python -m workflows.embeddings`. It takes 5 GB of disk.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from workflows.embeddings.shards import write_shards

JOB = Path(__file__).with_name("job.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m workflows.embeddings", description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--folder", type=Path, default=JOB.with_name("data"))
    options = parser.parse_args()
    folder, rows = options.folder.absolute(), options.rows
    print(f"Generating {rows:,} vectors in {folder}", flush=True)
    write_shards(folder / "shards", rows)
    write_shards(folder / "later", rows // 10, first=rows)

    job = shlex.quote(str(JOB.absolute()))
    for command in (
        f"run {job} --set input.path=shards/*.parquet --set output=result",
        "export result short.parquet/ --vector embedding --dtype float16 --memory 1GB",
        "export result projection.npz --what projection",
        "update result later/*.parquet updated --memory 1GB",
    ):
        print(f"\ndimpipe {command}", flush=True)
        program = [sys.executable, "-m", "dimpipe", *shlex.split(command), "--overwrite"]
        subprocess.run(program, cwd=folder, check=True)


if __name__ == "__main__":
    main()
