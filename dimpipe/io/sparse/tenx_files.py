"""Finds the three files of each 10x Genomics sample. GEO keeps many in one folder, by prefix."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dimpipe.errors import JobError
from dimpipe.io.files import natural_order
from dimpipe.storage.paths import is_remote, names_in

_NAME = re.compile(r"(?!\.)(.*)(matrix|barcodes|features|genes)(.*?)\.(mtx|tsv)(\.gz|\.bz2|\.xz)?")
_ROLES = {"matrix.mtx": "matrix", "barcodes.tsv": "barcodes"}
_ROLES |= {"features.tsv": "features", "genes.tsv": "features"}


def matrices_in(folder: Path) -> list[Path]:
    """The matrix of each sample, unless there are several and no lists of names."""
    found = _files(folder)
    lone = [suffix for _, suffix in found["matrix"]] == [""]
    named = found["barcodes"] or found["features"]
    return natural_order(found["matrix"].values()) if lone or named else []


def is_sample(matrix: Path) -> bool:
    """Whether a Matrix Market file is 10x's, by the names that lie beside it."""
    return bool(names_beside(matrix) and _files(matrix.parent)["barcodes"])


def names_beside(matrix: Path) -> dict[str, Path]:
    """Whichever of its "barcodes" and "features" a matrix has. Samples may share features."""
    if not (name := _NAME.fullmatch(matrix.name)) or name[2] != "matrix":
        return {}
    found, sample = _files(matrix.parent), (name[1], name[3])
    beside = {}
    for role in ("barcodes", "features"):
        unowned = [path for owner, path in found[role].items() if owner not in found["matrix"]]
        if sample in found[role]:
            beside[role] = found[role][sample]
        elif len(unowned) == 1 and (role == "features" or len(found["matrix"]) == 1):
            beside[role] = unowned[0]
    return beside


def _names_in(folder: Path) -> Iterable[str]:
    if not is_remote(folder):
        return os.listdir(folder)
    with suppress(JobError):  # there may be no right to list beside one file
        return names_in(folder)
    return ()


def _files(folder: Path) -> dict[str, dict[tuple[str, str], Path]]:
    """For each role, each sample's file. One that is also there unpacked counts once."""
    found: dict[str, dict[tuple[str, str], Path]] = {role: {} for role in _ROLES.values()}
    for file in sorted(_names_in(folder)):
        if (name := _NAME.fullmatch(file)) and (role := _ROLES.get(f"{name[2]}.{name[4]}")):
            found[role].setdefault((name[1], name[3]), folder / file)
    return found
