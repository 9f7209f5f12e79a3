"""Held-out predictions on their way to the result.

Whoever computes a block's predictions writes them to a file in scratch, which a resumed run keeps.
The files are then read back as long vectors, a band at a time.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import current
from dimpipe.engine.writing import KEPT_SCRATCH
from dimpipe.errors import DataError
from dimpipe.learners.scoring.jackknife import Outputs
from dimpipe.learners.scoring.logits import log_softmax
from dimpipe.storage.labels import (
    BAND,
    StoredLabels,
    as_text,
    joined_labels,
    mapped_labels,
    sum_bands,
)
from dimpipe.storage.paths import AnyPath, make_folder, names_in, write_whole

ROW, TARGET, PREDICTION, OUTPUTS = "row", "target", "prediction", "outputs"
_LABELS = {"id": "ids", "groups": "groups", "weight": "weights"}


@dataclass(frozen=True)
class SplitPredictions:
    """The files of one split. Each holds some rows of one column, and is named for both."""

    folder: AnyPath
    candidate: int
    """The number of the one whose predictions they are."""

    @classmethod
    def in_scratch(cls, split: int, candidate: int) -> "SplitPredictions":
        scratch = current().remote_scratch or current().scratch
        assert scratch is not None
        # A resumed run that chooses another candidate must not find the first one's files.
        return cls(scratch / f"{KEPT_SCRATCH}predictions" / f"{split}-{candidate}", candidate)

    def write_labels(self, test: Dataset, target: Any) -> None:
        """This comes first. `target` is that of the test rows, with classes as codes."""
        make_folder(self.folder)
        columns = {name: getattr(test, field) for name, field in _LABELS.items()}
        for name, values in {ROW: test.row_numbers(), TARGET: target, **columns}.items():
            if values is not None:
                sum_bands(
                    partial(self._write_bands, name), values, StoredLabels(np.arange, len(values))
                )

    def _write_bands(self, column: str, values: Array, rows: Array) -> int:
        for start in range(0, len(values), BAND):
            self._write(column, int(rows[start]), values[start : start + BAND])
        return len(values)

    def write_outputs(self, probabilistic: bool, start: int, outputs: Outputs) -> None:
        self._write(PREDICTION, start, outputs.predicted)
        if (logits := outputs.logits) is not None:
            logits = logits.astype(float, copy=False)
            self._write(
                OUTPUTS, start, (np.exp(log_softmax(logits)) if probabilistic else logits).T
            )

    def _write(self, column: str, start: int, values: Array) -> None:
        values = values.astype(str) if values.dtype.kind in "OT" else np.asarray(values)
        path = self.folder / f"{column}.{start}.{start + len(values)}.npy"
        write_whole(path, partial(np.save, arr=values, allow_pickle=False))

    def columns(self) -> dict[str, StoredLabels]:
        spans: dict[str, list[tuple[int, int]]] = {}
        for name in names_in(self.folder):
            if name.endswith(".npy"):
                column, start, stop, _ = name.split(".")
                spans.setdefault(column, []).append((int(start), int(stop)))
        if not spans.keys() >= {ROW, PREDICTION}:
            raise _lost(self.folder)
        length = max(stop for _, stop in spans[ROW])
        return {
            column: StoredLabels(partial(_read, self.folder, column, sorted(own)), length)
            for column, own in spans.items()
        }


def _read(
    folder: AnyPath, column: str, spans: list[tuple[int, int]], start: int, stop: int
) -> Array:
    """Spans may overlap, if a resumed run cut other blocks."""
    parts = []
    while start < stop:
        begun = reversed(range(bisect_right(spans, start, key=lambda span: span[0])))
        if (span := next((spans[at] for at in begun if spans[at][1] > start), None)) is None:
            raise _lost(folder)
        with (folder / f"{column}.{span[0]}.{span[1]}.npy").open("rb") as file:
            parts.append(np.load(file)[start - span[0] : stop - span[0]])
        start = span[1]
    values = np.concatenate(parts)
    return as_text(values) if values.dtype.kind == "U" else values


def _lost(folder: AnyPath) -> DataError:
    remedy = "Remove the unfinished output, and run the job again."
    return DataError(f"{folder}: predictions that were saved there are gone. {remedy}")


@dataclass(frozen=True, eq=False)
class Predictions:
    """Those of every split, in the order of the repeats."""

    splits: Sequence[SplitPredictions]
    repeats: int
    classes: Array | None
    probabilistic: bool
    carried: Annotations
    """The `keep` columns of the tested input, for all its rows."""

    def carried_for(self, rows: Any) -> Annotations:
        """The `keep` columns at these row numbers. They stay unread if the numbers are."""
        return Annotations(
            {
                name: replace(one, values=mapped_labels(one.values.__getitem__, rows))
                for name, one in self.carried.opened(self.carried).items()
            }
        )

    def columns(self) -> dict[str, Any]:
        """Lazy vectors, and for classes the matrix `outputs`, with a row for each prediction."""
        each = [split.columns() for split in self.splits]
        columns = {name: joined_labels([one[name] for one in each]) for name in each[0]}
        lengths, numbers = [len(one[ROW]) for one in each], np.arange(len(each), dtype=np.int32)
        repeat, fold = np.divmod(numbers, len(each) // self.repeats)
        columns["fold"] = joined_labels(list(map(np.broadcast_to, fold, lengths)))
        if self.repeats > 1:
            columns["repeat"] = joined_labels(list(map(np.broadcast_to, repeat, lengths)))
        return columns
