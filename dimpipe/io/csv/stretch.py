"""Parses one span of a text table, as a task does, and keeps the outcome for a resumed run."""

import math
import pickle
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import google_crc32c
import numpy as np
import pyarrow as pa

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.engine import serialization
from dimpipe.errors import DataError
from dimpipe.io.csv.file import Stretch
from dimpipe.io.csv.lines import Piece
from dimpipe.io.csv.parsing import Above, Parser
from dimpipe.io.csv.splitting import Span
from dimpipe.io.prefetch import prefetch_map
from dimpipe.io.request import Request
from dimpipe.io.tables.arrow import unchunked
from dimpipe.io.tables.summaries import Tally
from dimpipe.storage.paths import write_whole
from dimpipe.storage.scratch import Room, ScratchFile, ScratchFolder, Spilled, Spool
from dimpipe.storage.stored import Loaded, Stored
from dimpipe.units import MB


@dataclass(frozen=True)
class Values:
    """The rows of a stretch."""

    features: Stored
    cells: Stored
    """The labels' text: each piece's as an Arrow record batch, after its length."""
    sample: Stored
    """The rows that its `Tally` kept."""


@dataclass(frozen=True)
class Parsed:
    """What a task gives back. Unless the table is small, its values are only files' names."""

    above: Above
    """What the task took to hold above it."""
    below: Above
    fault: str = ""
    doubts: tuple[bool, bool] = (False, False)
    """Whether the fault may come only of the cut at its start, and of that at its stop."""
    ended: bool = False
    """Whether the table ends in it, before the file does."""
    stretch: Stretch = field(default_factory=Stretch)
    share: float = 1.0
    """How much of the file it is: less than 1 if a plan stopped early."""
    longest: int = 0
    """The bytes of its longest piece."""
    sums: Any = None
    """Its `Tally`'s sums and counts."""
    notices: tuple[str, ...] = ()
    values: Any = None
    last_piece: Piece | None = None
    """If the caller parsed it. In a compressed file, it is found again only by reading all."""

    @property
    def height(self) -> int:
        return sum(self.stretch.heights)

    def lies_above(self, byte: int | None) -> bool:
        """Whether it would be the same if the table ended at this byte."""
        return not self.fault and (self.stretch.stop or math.inf) < (byte or 0)

    def without_last(self, count: int) -> Self | None:
        """As if it ended so many rows sooner; or None, if they may have done more than add rows."""
        *earlier, last = self.stretch.heights or (0,)
        if last <= count or self.below.edge_fault or self.below.text:
            return None
        features, sample = self.values.features, self.values.sample.whole()
        if isinstance(features, Spilled):
            shape = self.height - count, features.shape[1]
            shorter: Stored = Spilled(features.file, shape, features.dtype)
        else:
            shorter = Loaded(features.values[:-count])
        sums = np.stack([np.nansum(sample[-count:], axis=0), (~np.isnan(sample[-count:])).sum(0)])
        return replace(
            self,
            stretch=replace(self.stretch, heights=(*earlier, last - count)),
            sums=self.sums - sums,
            values=Values(shorter, self.values.cells, Loaded(sample[:-count])),
        )

    def is_stale(self, above: Above) -> bool:
        """Whether it might have come out otherwise, had it known which columns hold text."""
        assumed, found = self.above, self.below
        if (assumed.undecided, assumed.text) == (above.undecided, above.text):
            return False
        if self.fault or not (assumed.text <= above.text and above.undecided <= assumed.undecided):
            return True
        decided_twice = assumed.undecided - found.undecided - above.undecided
        return decided_twice & found.text != decided_twice & above.text

    def needs_redoing_under(self, above: Above) -> bool:
        """Whether it is stale, or has a message with the wrong line in it."""
        has_message = bool(self.fault) or self.below.edge_fault != self.above.edge_fault
        return self.is_stale(above) or (has_message and self.above != above)

    def cells(self, labels: list[str]) -> Iterator[dict[str, Any]]:
        """For each piece, an Arrow column of each label."""
        schema, stored, at = (
            pa.schema(dict.fromkeys(labels, pa.string())),
            self.values.cells,
            0,
        )
        for height in self.stretch.heights:
            start, at = at + 8, at + 8 + int.from_bytes(stored.span(at, at + 8).tobytes())
            batch = pa.ipc.read_record_batch(pa.py_buffer(stored.span(start, at)), schema)
            yield dict(zip(labels, batch[:height].columns, strict=True))


@dataclass(frozen=True)
class Work:
    """What the tasks of one file share."""

    parser: Parser
    request: Request
    room: Room
    key: str | None = None
    """Stands for the file and the way it is parsed, if a resumed run may use the outcomes."""
    label: str = ""
    """Given if the file is parsed by the caller, as one span. It names the progress."""
    threads: int = 1
    """For that span's pieces, which are found only by reading on."""


def parse_span(work: Work, task: tuple[Span, Above]) -> Parsed:
    """The rows that start in a span, from an earlier run if it left them whole."""
    if work.key is None:
        return _parse(work, *task)[0]
    folder = work.room.folder
    assert isinstance(folder, ScratchFolder)
    record = folder.path / f"{serialization.digest((work.key, task[0]))}.record"
    if (earlier := _recalled(record, folder)) and not earlier.needs_redoing_under(task[1]):
        return earlier
    parsed, checksums = _parse(work, *task)
    if not parsed.fault and isinstance(parsed.values.features, Spilled):
        arrays = map(_saved, vars(parsed.values).values(), checksums)
        write_whole(
            record,
            partial(serialization.dump, replace(parsed, values=list(arrays), last_piece=None)),
        )
    return parsed


def _parse(work: Work, span: Span, above: Above) -> tuple[Parsed, list[int]]:
    """The outcome, and the checksums of its values."""
    parser, file = work.parser.under(above), work.parser.file
    planning = work.request.planning
    tally, checked = Tally(len(parser.features)), work.key is not None
    features = _Checked(work.room, FLOAT64, (len(parser.features),), checked)
    # What the caller itself will read again, and drop, need be no file if it is small.
    aside = replace(work.room, memory=max(work.room.memory, MB)) if work.label else work.room
    cells = _Checked(aside, np.dtype(np.uint8), (), checked)
    stretch, heights, piece, share, longest = Stretch(), [], None, 1.0, 0
    try:
        stretch = file.stretch(span, above.lines)
        pieces = file.pieces(stretch, label="" if planning else work.label, ahead=not planning)
        with closing(pieces), closing(prefetch_map(parser.attempt, pieces, work.threads)) as tried:
            for piece, text, attempt in tried:
                parsed = parser.finish(piece, text, attempt)
                heights.append(len(parsed.features))
                features.append(parsed.features)
                tally.add(parsed.features)
                if parsed.labels:
                    _store(parsed.labels, cells)
                longest = max(longest, len(piece.text))
                if parser.ended:
                    break
                read = piece.stop - stretch.start
                if planning and not piece.last and work.request.skips(round(read / piece.share)):
                    share = piece.share
                    break
    except DataError as error:
        at_start = span[0] != file.dialect.bytes_above and not heights
        at_stop = span[1] is not None and (piece is None or piece.stop == stretch.stop)
        return Parsed(above, above, str(error), (at_start, at_stop)), []
    sample = _Checked(aside, FLOAT64, tally.first.shape[1:], checked)
    sample.append(np.concatenate([tally.first, tally.last]))
    outcome = Parsed(
        above,
        parser.above(above.lines if piece is None else piece.line + piece.lines),
        ended=parser.ended,
        stretch=replace(stretch, heights=tuple(heights)),
        share=share,
        longest=longest,
        sums=np.stack([tally.sums, tally.counts]),
        notices=tuple(parser.notices),
        values=Values(features.finish(), cells.finish(), sample.finish()),
        last_piece=piece if work.label else None,
    )
    return outcome, [features.checksum, cells.checksum, sample.checksum]


def _store(labels: dict[str, Any], cells: Spool) -> None:
    batch = pa.record_batch(list(map(unchunked, labels.values())), list(labels)).serialize()
    for raw in (len(batch).to_bytes(8), batch):
        cells.append(np.frombuffer(raw, np.uint8))


class _Checked(Spool):
    """A spool with a checksum, since after a crash a file may not hold what was written to it."""

    def __init__(self, room: Room, dtype: DType, row: tuple[int, ...], checked: bool) -> None:
        super().__init__(room, dtype, row)
        self.checksum, self._checked = 0, checked

    def append(self, values: Array) -> None:
        values = np.ascontiguousarray(values)
        if self._checked:
            self.checksum = google_crc32c.extend(self.checksum, values.reshape(-1).view(np.uint8))
        super().append(values)


@dataclass(frozen=True)
class _SavedFile:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    checksum: int


def _saved(values: Stored, checksum: int) -> Array | _SavedFile:
    if isinstance(values, Spilled):
        return _SavedFile(values.path.name, values.shape, values.dtype, checksum)
    return values.whole()


def _recalled(record: Path, folder: ScratchFolder) -> Parsed | None:
    with suppress(OSError, EOFError, pickle.UnpicklingError), record.open("rb") as file:
        parsed: Parsed = serialization.load(file)
        arrays = [_restored(saved, folder) for saved in parsed.values]
        return replace(parsed, values=Values(*arrays))
    return None


def _restored(saved: Array | _SavedFile, folder: ScratchFolder) -> Stored:
    if not isinstance(saved, _SavedFile):
        return Loaded(saved)
    file, checksum = ScratchFile(folder, name=saved.name), 0
    with file.path.open("rb") as stream:
        while chunk := stream.read(MB):
            checksum = google_crc32c.extend(checksum, chunk)
    if checksum != saved.checksum:
        raise EOFError(f"{file.path} is damaged")
    return Spilled(file, saved.shape, saved.dtype)
