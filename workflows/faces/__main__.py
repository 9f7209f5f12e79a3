"""How many eigenfaces, or Fisherfaces, does it take to recognise a person?

PATH is a folder of images with a folder for each person; a MATLAB file with a face in each row of
X (or fea) and the people in Y (or gnd); or a MATLAB file with faces in the columns of train_fea and
test_fea, and an array of labels for each, whose name has "train" or "test" in it.
"""

import argparse
import math
import sys
from pathlib import Path

import dimpipe
from dimpipe.errors import DataError, listing

JOB = Path(__file__).with_name("job.yaml")
FISHERFACES = JOB.with_name("fisherfaces.yaml")
MOST_COMPONENTS = 100


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m workflows.faces", description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--output", default="results/faces")
    parser.add_argument("--per-class", type=int, default=3, help="faces of each person to test on")
    parser.add_argument("--height", type=int, help="in pixels, if a MATLAB face is not square")
    parser.add_argument("--fisherfaces", action="store_true", help="follow pca with lda")
    options = parser.parse_args()
    try:
        job = FISHERFACES if options.fisherfaces else JOB
        overrides = settings(options.path, options.per_class, options.height, options.fisherfaces)
        result = dimpipe.run(job, overrides | {"output": options.output}, overwrite=True)
    except dimpipe.DimpipeError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    print(f"{result}\n\ncomponents  recognised")
    swept = "lda.n_components" if options.fisherfaces else "pca.n_components"
    for row in result.manifest["evaluation"]["rows"]:
        print(f"{row[swept]:>10}  {row['correct']} of {row['total']}")
    print(f"\nThe plot and the eigenfaces are in {result.path / 'report.html'}")


def settings(path: Path, per_class: int, height: int | None, fisherfaces: bool = False) -> dict:
    source, test = {"path": str(path)}, {"per_class": per_class}
    if path.suffix.lower() == ".mat" and path.is_file():
        names = variables(path)
        if {"train_fea", "test_fea"} <= set(names):
            train, test = (labelled(path, names, part) for part in ("train", "test"))
            source |= train | {"transpose": True}
        else:
            source |= {"array": one_of(path, names, "X", "fea")}
            source |= {"target": one_of(path, names, "Y", "gnd")}
    faces = dimpipe.read(**source)
    rows, pixels = faces.shape
    people = 0 if faces.target is None else len(set(faces.target.tolist()))
    if "per_class" in test:
        rows -= per_class * people
    height = height or math.isqrt(pixels)
    if faces.grid is None and pixels % height == 0:
        source["shape"] = {"x": pixels // height, "y": height}  # MATLAB goes down each column
    shared = {"input": source, "evaluate.test": test}
    if not fisherfaces:
        return shared | {"sweep.pca.n_components.to": max(min(MOST_COMPONENTS, rows, pixels), 1)}
    # As in the paper, pca keeps as many columns as the scatter within the classes has rank.
    kept = max(min(rows - people, pixels), 1)
    steps = [{"pca": {"n_components": kept}}, "lda"]
    return shared | {"steps": steps, "sweep.lda.n_components.to": max(min(people - 1, kept), 1)}


def variables(path: Path) -> list[str]:
    import h5py
    from scipy.io.matlab import MatReadError, whosmat

    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return list(file)
    try:
        return [name for name, _, _ in whosmat(path)]
    except (MatReadError, ValueError) as error:
        raise DataError(f"{path} is not a MATLAB file ({error}). Check the path.") from None


def labelled(path: Path, names: list[str], part: str) -> dict:
    array = f"{part}_fea"
    labels = [name for name in names if part in name.lower() and name != array]
    if len(labels) != 1:
        labels = [one_of(path, names, f"{part}_label", f"{part}_gnd")]
    return {"array": array, "target": labels[0]}


def one_of(path: Path, names: list[str], *usual: str) -> str:
    for name in usual:
        if name in names:
            return name
    raise DataError(f"{path} holds {listing(names)}, but none of {listing(usual)}. Rename one.")


if __name__ == "__main__":
    main()
