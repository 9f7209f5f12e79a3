"""The job that `dimpipe init` writes."""

from pathlib import Path

from dimpipe.errors import JobError

STARTER = """\
# Check this job with "dimpipe plan", and run it with "dimpipe run".
# Paths are relative to this file.

input: example:digits   # put the path of your data here: rows are samples, columns are features
# input: {path: survey.csv, target: diagnosis, exclude: [visit_number]}   # or a path with options

steps:                  # "dimpipe steps" lists every step and parameter
  - standardize         # remove this if all columns share one unit
  - pca:
      n_components: 0.95   # a count, or the fraction of the variance to keep

output: results/digits  # a folder; "dimpipe export" writes its rows as CSV or Parquet

# evaluate: true        # score the steps on held-out rows
# memory: 4GB           # peak for the whole process; by default, half of what it may use
# seed: 0
"""


def write_new_job(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise JobError(f"{path} exists already. Give a new name.") from None
