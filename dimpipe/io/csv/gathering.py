"""Parses a text table's spans side by side, to the same effect as reading it from start to end.

A task cannot know what lies above its span, so it assumes the usual: that no quote is open, and
that no column has changed its kind. The outcomes are checked in order, and any that assumed wrongly
is parsed again. So is one with a fault, once the number of its first line is known.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from dimpipe.errors import DataError
from dimpipe.io.csv.parsing import Above
from dimpipe.io.csv.splitting import Span
from dimpipe.io.csv.stretch import Parsed, Work, parse_span
from dimpipe.io.parts import joined_source, map_parts
from dimpipe.io.tables.annotations import class_words
from dimpipe.io.tables.arrow import from_texts
from dimpipe.io.tables.labels import collectors
from dimpipe.io.tables.roles import OBS
from dimpipe.io.tables.summaries import SAMPLE_ROWS, Tally
from dimpipe.io.tables.texts import plain_text
from dimpipe.storage.labels import concatenate_labels
from dimpipe.storage.source import Source


def parse_spans(
    work: Work, spans: list[Span], known: dict[Span, Parsed], threads: int
) -> tuple[list[Parsed], Above]:
    """The parts that hold anything, and what holds below them. Outcomes are kept in `known`."""
    spans, parts, states = list(spans), list[Parsed](), [work.parser.above()]
    while len(parts) < len(spans) and not (parts and parts[-1].ended):
        at, above = len(parts), states[-1]
        found = known.get(spans[at])
        if found is None or found.is_stale(above):
            stale = [one for one in spans[at:] if one not in known or known[one].is_stale(above)]
            known |= _parsed(work, stale, above, threads)
        elif any(found.doubts):
            first, last = at - found.doubts[0], at + found.doubts[1]
            spans[first : last + 1] = [(spans[first][0], spans[last][1])]
            del parts[first:], states[first + 1 :]
        elif found.needs_redoing_under(above):
            known |= _parsed(work, [spans[at]], above, threads)
        elif found.fault:
            raise DataError(found.fault)
        else:
            parts.append(replace(found, stretch=replace(found.stretch, line=above.lines)))
            states.append(above.followed_by(found.above, found.below))
    return [part for part in parts if part.height or part.notices], states[-1]


def _parsed(work: Work, spans: list[Span], above: Above, threads: int) -> dict[Span, Parsed]:
    tasks = [(span, above) for span in spans]
    if work.label:  # it shows its own progress, and has threads of its own
        return {spans[0]: parse_span(work, tasks[0])}
    label = f"parsing {work.parser.file.path.name}"
    outcomes = map_parts(
        parse_span, work, tasks, room=work.room, threads=threads, label=label, is_final=_is_final
    )
    return {span: one for span, one in zip(spans, outcomes, strict=True) if one is not None}


def _is_final(parsed: Parsed) -> bool:
    return parsed.ended or (bool(parsed.fault) and not any(parsed.doubts))


def features_of(parts: Sequence[Parsed], name: str) -> Source:
    return joined_source([part.values.features for part in parts if part.height], name)


def tally_of(parts: Sequence[Parsed], width: int) -> Tally:
    tally, top, height = Tally(width), 0, sum(part.height for part in parts)
    for part in parts:
        if top < SAMPLE_ROWS or top + part.height > height - SAMPLE_ROWS:
            tally.keep(part.values.sample.whole())
        top += part.height
    tally.sums, tally.counts = np.sum([part.sums for part in parts], axis=0)
    tally.height = height
    return tally


def labels_of(work: Work, parts: Sequence[Parsed], threads: int) -> dict[str, Any]:
    """The labels and annotations.

    Each part's labels are read by a task. If the parts then differ in type, one task reads the
    whole column, as it does an annotation, whose type any cell may decide.
    """
    labels = list(work.parser.roles.labels)
    if not labels:
        return {}
    if work.label:
        return _collected(replace(work, room=work.request.room), (labels, parts))
    apart, found = [one for one in labels if not one.startswith(OBS)], {}
    if apart:
        request = replace(work.request, files=work.request.files * len(parts))
        tasks = [(apart, [part]) for part in parts if part.height]
        each = _mapped(_collected_apart, replace(work, request=request), tasks, threads)
        for label in apart:
            own = [one.get(label) for one in each]
            if all(one is not None and one.dtype == own[0].dtype for one in own):
                found[label] = concatenate_labels(own)
    if rest := [([label], parts) for label in labels if label not in found]:
        for one in _mapped(_collected, work, rest, threads):
            found |= one
    return {label: found[label] for label in labels}


def _mapped(function: Any, work: Work, items: list[Any], threads: int) -> list[Any]:
    return map_parts(function, work, items, room=work.room, threads=threads, label="reading labels")


def _collected(work: Work, task: tuple[list[str], Sequence[Parsed]]) -> dict[str, Any]:
    (labels, parts), dialect = task, work.parser.dialect
    request = replace(work.request, own_room=work.room)
    gathering = collectors(labels, request, dialect.missing, dialect.decimal)
    for part in parts:
        for cells in part.cells(list(work.parser.roles.labels)):
            for label, collector in gathering.items():
                collector.append(cells[label])
    return {label: collector.finish() for label, collector in gathering.items()}


def _collected_apart(work: Work, task: tuple[list[str], Sequence[Parsed]]) -> dict[str, Any]:
    """One part's labels, but for those with a word that other parts may show to be a class."""
    labels, [part] = task
    words = from_texts(class_words(work.request, work.parser.dialect.missing))
    doubtful = {
        label
        for cells in part.cells(list(work.parser.roles.labels))
        for label in {"target", "groups"}.intersection(labels)
        if pc.any(pc.is_in(plain_text(cells[label]), words)).as_py()
    }
    return _collected(work, ([one for one in labels if one not in doubtful], [part]))
