"""Reads many text tables side by side: a task for each, but for those that are worth splitting."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.errors import DataError, DimpipeError
from dimpipe.io.csv.dialect import sniff
from dimpipe.io.csv.footer import stated_extent
from dimpipe.io.csv.lines import can_seek
from dimpipe.io.csv.parsing import Parser
from dimpipe.io.csv.reader import parsing_threads, piece_bytes, read_csv
from dimpipe.io.files import NoRowsError
from dimpipe.io.parts import map_parts, room_of_each, rounds
from dimpipe.io.prefetch import SHORT_FILE
from dimpipe.io.request import Request
from dimpipe.io.signatures import misnamed
from dimpipe.units import MB

# A task's files take about a second to parse, if they are many.
_BATCH_BYTES = 100 * MB


@dataclass(frozen=True)
class _File:
    path: Path
    """Absolute, since a worker may have another working directory."""
    name: str
    size: int
    leads: bool = False
    """Whether it is the one with which the others are compared."""


@dataclass(frozen=True)
class _Read:
    """A task's tables up to any fault, with what it filled in of the request."""

    tables: dict[_File, Dataset | DimpipeError | None]
    guessed: set[str]
    label_columns: dict[int, str]
    table_order: list[str]


def read_tables(paths: list[Path], request: Request) -> list[Dataset | None]:
    """Each file's table, or None if it has no rows. Of several faults, the first is raised."""
    files = [_File(path.absolute(), str(path), path.stat().st_size) for path in paths]
    tables: list[Dataset | None] = []
    while files and not request.dialects:
        if _is_sniffed(files[0], request):
            files[0] = replace(files[0], leads=True)
        else:
            tables.append(_table(files.pop(0), request, []))
    done = _side_by_side(files, request) if files else {}
    earlier: list[Parser] = []
    for file in files:
        if (read := done.get(file)) is None:
            tables.append(_table(file, request, earlier))
            continue
        if isinstance(table := read.tables[file], DimpipeError):
            raise table
        tables.append(table)
        request.guessed.update(read.guessed)
        request.label_columns.update(read.label_columns)
        known = set(request.table_order)
        request.table_order.extend(name for name in read.table_order if name not in known)
    return tables


def _is_sniffed(file: _File, request: Request) -> bool:
    """Take the dialect from a long first file's start, so that the others need not wait for it."""
    if file.size >= SHORT_FILE and not misnamed(file.path):
        with suppress(DataError):  # reading it will say why
            extent = stated_extent(file.path, file.name, request)
            dialect = sniff(file.path, file.name, request.options, extent, [])
            if 2 * dialect.sampled < file.size:  # or else totals at its foot may have misled
                request.dialects.append(dialect)
    return bool(request.dialects)


def _side_by_side(files: list[_File], request: Request) -> dict[_File, _Read]:
    """Read the files that are a task each."""
    piece, total = piece_bytes(len(request.dialects[0].columns)), sum(one.size for one in files)
    threads = parsing_threads(piece)
    slots = threads * capacity().workers
    # One that is split takes all the threads, but has to wait for its turn.
    longest = max(total / slots, len(files) * piece)
    splits = not request.planning and slots > 1
    whole = [
        one
        for one in files
        if not (splits and one.size > longest and can_seek(one.path, request.options.encoding))
    ]
    if len(whole) < 2 or (capacity().cluster and total < SHORT_FILE):
        return {}
    room = room_of_each(replace(request, files=1), request.files)
    # Short files share a task, and so what is worked out from their columns.
    count = max(slots * rounds(threads), sum(one.size for one in whole) // _BATCH_BYTES)
    edges = sorted({len(whole) * number // count for number in range(count + 1)})
    outcomes = map_parts(
        _read,
        replace(request, own_room=room),
        [whole[start:stop] for start, stop in pairwise(edges)],
        room=room,
        threads=threads,
        label=f"parsing {len(whole):,} files",
        is_final=_has_fault,
    )
    return {file: read for read in outcomes if read for file in read.tables}


def _has_fault(read: _Read) -> bool:
    return any(isinstance(table, DimpipeError) for table in read.tables.values())


def _read(request: Request, files: list[_File]) -> _Read:
    own = replace(request, guessed=set(), label_columns={}, table_order=[])
    read, earlier = _Read({}, own.guessed, own.label_columns, own.table_order), list[Parser]()
    for file in files:
        try:
            read.tables[file] = _table(file, own, earlier)
        except DimpipeError as error:
            read.tables[file] = error
            break
    return read


def _table(file: _File, request: Request, earlier: list[Parser]) -> Dataset | None:
    if file.leads:
        request, earlier = replace(request, dialects=[]), []
    try:
        if fault := misnamed(file.path):  # almost anything parses as text
            raise DataError(fault)
        return read_csv(file.path, request, file.name, earlier=earlier)
    except NoRowsError:
        if not file.size:  # a file of no bytes at all is a failed copy
            raise
        return None
    except DataError as error:
        raise DataError(str(error).replace(str(file.path), file.name)) from None
