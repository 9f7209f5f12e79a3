"""What a result remembers of the inputs in its model, so that none is merged twice.

A file is known by its path, and a copy of a whole input, in any format, by its moments.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dimpipe.arrays.moments import Moments
from dimpipe.errors import DataError, listing
from dimpipe.io.changes import data_files
from dimpipe.io.options import Input
from dimpipe.storage.paths import without_secrets

FILES, SIGNATURES = "input_files", "input_signatures"
"""Keys of the manifest."""

# Signatures of the same rows differ by no more than this, even if products were in float32.
_ROUNDING = 3e-6


def file_digests(options: Input) -> dict[str, str]:
    """An input's files, by digests of their paths, so that a shared result names none."""
    names = map(without_secrets, data_files(options.paths))
    return {hashlib.sha256(os.fsencode(name)).hexdigest()[:16]: name for name in names}


def check_new_files(model: str, manifest: dict[str, Any], files: dict[str, str]) -> None:
    known = set(manifest.get(FILES, ()))
    if repeated := [name for digest, name in files.items() if digest in known]:
        raise DataError(
            f"{model} already holds rows of {listing(repeated, 3)}, which would count twice. "
            "Give only new rows, in files of their own under new names."
        )


def signature(columns: Moments, whole: Moments) -> list[float]:
    """A few numbers that tell one set of rows from another.

    `whole` may have a scatter matrix, of the same columns under any shift and scale.
    """
    width = len(columns.mean)
    probe = np.cos(np.arange(width) ** 2.0) / np.sqrt(width)
    spreads = np.sqrt(np.where(columns.varies, columns.variance, 1))
    numbers = [columns.count, probe @ np.arcsinh(columns.mean / spreads), probe @ np.log(spreads)]
    if whole.has_matrix:
        scaled = probe / np.sqrt(np.where(whole.varies, whole.squares, np.inf))
        numbers.append(scaled @ whole.scatter @ scaled)
    return list(map(float, numbers))


def check_new_rows(
    model: str, name: str, known: Sequence[Sequence[float]], new: Sequence[float]
) -> None:
    if any(np.allclose(one, new, rtol=0, atol=_ROUNDING) for one in known):
        raise DataError(
            f"{name} has the count, means and spreads of rows that {model} already holds, so it "
            "is a copy of them and would count twice. Give only new rows."
        )
