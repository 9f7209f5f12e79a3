"""Leaves out, or asks about, the rows at a text table's head and foot that may be no samples."""

from collections.abc import Sequence
from dataclasses import replace

from dimpipe.errors import DataError
from dimpipe.io.csv.cells import is_number
from dimpipe.io.csv.file import ParsedLines
from dimpipe.io.csv.lines import Extent
from dimpipe.io.options import Input
from dimpipe.io.tables.summaries import Suspect
from dimpipe.units import counted

_FINDINGS = {
    "total": "is the sum of the other rows",
    "partial": "is the sum of the other rows in most columns",
    "mean": "is the mean of the other rows",
    "far": "lies far outside the other rows, as an axis or a summary would",
}


def judge_edges(
    suspects: Sequence[Suspect], lines: ParsedLines, options: Input
) -> tuple[Extent, list[str]]:
    """The lines to read, with notices. Totals go; other suspects need an option to settle them."""
    extent, notices = lines.file.dialect.extent, []
    for suspect in suspects:
        said = f"{lines.file.name}: {lines.place(suspect.row)} {_FINDINGS[suspect.finding]}"
        option = "skip_rows" if suspect.at_head else "skip_footer"
        skips = getattr(options, option)
        if suspect.certain and skips != 0:
            extent = _without(suspect, extent, lines)
            rows = counted(suspect.count, "row")
            notices.append(f'{said}: {rows} left out as a summary; "{option}: 0" undoes it.')
        elif skips is not None or (suspect.at_head and _settled_by_header(lines, options)):
            notices.append(f'{said}, but is read as data. "{option}" can leave it out.')
        else:
            raise DataError(f'{said}. Under "input", {_remedy(suspect, lines)}.')
    return extent, notices


def _settled_by_header(lines: ParsedLines, options: Input) -> bool:
    """A header of numbers needs `header: true` itself, which then says nothing of the next row."""
    names = [column.name for column in lines.file.dialect.columns]
    numbered = 2 * sum(map(is_number, names)) > len(names)
    return options.header is not None and not (options.header and numbered)


def _without(suspect: Suspect, extent: Extent, lines: ParsedLines) -> Extent:
    if not suspect.at_head:
        return replace(extent, stop=lines.stop(lines.height - suspect.count - 1))
    head = range(lines.file.dialect.lines_above + 1, lines.line(suspect.count - 1) + 1)
    return replace(extent, skipped=extent.skipped.union(head))


def _remedy(suspect: Suspect, lines: ParsedLines) -> str:
    file, rows = lines.file, "the row" if suspect.count == 1 else f"{suspect.count} rows"
    if not suspect.at_head:
        count = file.lines_below(lines.stop(lines.height - suspect.count - 1))
        return f'set "skip_footer: {count}" to leave out {rows}, or "skip_footer: 0" if it is data'
    earlier, head = sorted(file.dialect.extent.skipped), list(map(lines.line, range(suspect.count)))
    leave_out = f'"skip_rows: {earlier + head}" to leave out {rows}'
    if file.dialect.heading:
        return f'set {leave_out}, or "skip_rows: 0" if it is data'
    rest = f', and set "skip_rows: {earlier + head[1:]}",' if head[1:] else ""
    return (
        f'set "header: true"{rest} if it is the header; or {leave_out}; or "header: false" if it '
        "is data"
    )
