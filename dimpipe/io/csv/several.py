"""Reads many text tables side by side: a task for each, but for those that are worth splitting."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.errors import DataError, DimpipeError
from dimpipe.io.csv.dialect import sniff
from dimpipe.io.csv.footer import stated_extent
from dimpipe.io.csv.lines import can_seek
from dimpipe.io.csv.reader import parsing_threads, piece_bytes, read_csv
from dimpipe.io.files import NoRowsError
from dimpipe.io.parts import map_parts, room_of_each
from dimpipe.io.prefetch import SHORT_FILE
from dimpipe.io.request import Request
from dimpipe.io.signatures import misnamed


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
    """A task's table or fault, with what it filled in of the request."""

    table: Dataset | DimpipeError | None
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
            tables.append(_table(files.pop(0), request))
    done = _side_by_side(files, request) if files else {}
    for file in files:
        if (read := done.get(file)) is None:
            tables.append(_table(file, replace(request, dialects=[]) if file.leads else request))
            continue
        if isinstance(read.table, DimpipeError):
            raise read.table
        tables.append(read.table)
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


def _side_by_side(files: list[_File], request: Request) -> dict[_File, _Read | None]:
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
    outcomes = map_parts(
        _read,
        replace(request, own_room=room),
        whole,
        room=room,
        threads=threads,
        label=f"parsing {len(whole):,} files",
        is_final=_has_fault,
    )
    return dict(zip(whole, outcomes, strict=True))


def _has_fault(read: _Read) -> bool:
    return isinstance(read.table, DimpipeError)


def _read(request: Request, file: _File) -> _Read:
    dialects = [] if file.leads else list(request.dialects)
    own = replace(request, dialects=dialects, guessed=set(), label_columns={}, table_order=[])
    try:
        table: Dataset | DimpipeError | None = _table(file, own)
    except DimpipeError as error:
        table = error
    return _Read(table, own.guessed, own.label_columns, own.table_order)


def _table(file: _File, request: Request) -> Dataset | None:
    try:
        if fault := misnamed(file.path):  # almost anything parses as text
            raise DataError(fault)
        return read_csv(file.path, request, file.name)
    except NoRowsError:
        if not file.size:  # a file of no bytes at all is a failed copy
            raise
        return None
    except DataError as error:
        raise DataError(str(error).replace(str(file.path), file.name)) from None
