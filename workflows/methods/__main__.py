"""Compares every family of method on the digits, and prints the table of docs/guide/choosing.md."""

import argparse
from pathlib import Path

import dimpipe

JOB = Path(__file__).with_name("job.yaml")
JUDGES = {"accuracy": {"learner": "knn"}, "trustworthiness": {"scoring": "trustworthiness"}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m workflows.methods", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results/methods"))
    parser.add_argument("--folds", type=int, default=5)
    options = parser.parse_args()
    tables = []
    for name, judge in JUDGES.items():
        overrides = {
            "evaluate": judge | {"cv": options.folds},
            "output": str(options.output / name),
        }
        with dimpipe.settings(progress=True):
            tables.append(
                dimpipe.run(JOB, overrides, overwrite=True).manifest["evaluation"]["rows"]
            )
    print("| Step | Accuracy | Trustworthiness | Reconstruction error | Seconds a fold |")
    print("|---|--:|--:|--:|--:|")
    for taught, alone in zip(*tables, strict=True):
        error = alone["reconstruction_error"]
        accuracy = f"{taught['score']:.1%} ± {100 * taught['standard_error']:.1f}"
        print(
            f"| `{taught['candidate']}` | {accuracy} "
            f"| {alone['score']:.3f} | {'' if error is None else round(error)} "
            f"| {alone['seconds'] / options.folds:.2f} |"
        )


if __name__ == "__main__":
    main()
