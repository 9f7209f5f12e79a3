"""Reads YAML into plain values that remember their lines. Every scalar stays text.

What a scalar means is for the schema to say, so YAML's own guesses (`no` is false, `010` is 8,
`12:00:00` is 43200) never apply.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from dimpipe.errors import JobError
from dimpipe.params import KeyPath, Mistake, Scalar, Section
from dimpipe.units import MB

LARGEST_BYTES = 1 * MB
DEEPEST = 32

_TOO_DEEP = f"the job is over {DEEPEST} levels deep. Flatten it."
_EMPTY = {"", "~", "null", "Null", "NULL"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

S = TypeVar("S", bound=Section)


@dataclass
class Document:
    """A job's plain values before validation, with the place where each was written."""

    name: str
    value: Any
    origins: dict[KeyPath, str] = field(default_factory=dict)
    """Such as "job.yaml, line 6", by the path of keys to a value."""

    def validated(self, section: type[S]) -> S:
        try:
            return section.model_validate(self.value)
        except ValidationError as error:
            mistake = Mistake.of(error)
            raise self.error(mistake.place, mistake.message) from None

    def error(self, place: KeyPath, message: str) -> JobError:
        return JobError(f"{self.origin(place)}: {message}")

    def origin(self, place: KeyPath) -> str:
        """Where this value was written, or else its nearest parent that was."""
        known = (place[:length] for length in range(len(place), -1, -1))
        return next((self.origins[at] for at in known if at in self.origins), self.name)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            text = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise JobError(
            f'{path} cannot be read: {error.strerror}. "dimpipe init" writes a starter job.'
        ) from None
    if len(text) > LARGEST_BYTES:
        raise JobError(f"{path} is over 1 MB, too large for a job. Is it a data file?")
    return parse_document(text, str(path), os.path.dirname(path))


def parse_document(text: bytes | str, name: str, folder: str = "") -> Document:
    try:
        root = _Composer(name, folder, yaml.parse(text, _LOADER)).root()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        if "nesting depth" in str(error.problem):  # the parser looks ahead, and has its own limit
            raise JobError(f"{name}, line {line}: {_TOO_DEEP}") from None
        raise JobError(
            f"{name}, line {line}: this is not valid YAML ({error.problem})."
            " Indent with spaces, close every bracket, and quote text that holds : # * or {."
        ) from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        raise JobError(f"{name} is not readable as text ({reason}). Save it as UTF-8.") from None
    document = Document(name, None)
    document.value = _plain(root, (), document)
    return document


@dataclass
class _Node:
    content: Any
    """A scalar, a list of nodes, or a dictionary of (line, node)."""
    line: int
    size: int = 1
    """Roughly its length in bytes, aliases expanded."""
    depth: int = 0


class _Composer:
    """Builds nodes from YAML events. It tracks their size, so aliases cannot expand unchecked."""

    def __init__(self, name: str, folder: str, events: Iterator[Any]) -> None:
        self.name, self.folder, self.events = name, folder, events
        self.anchors: dict[str, _Node] = {}

    def root(self) -> _Node:
        root = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, level=0)
                if root is not None and node.content is not None:
                    raise self._error(node.line, 'a file holds one job. Remove the "---" above.')
                root = root or node
        return root or _Node(None, 1)

    def _node(self, event: Any, level: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(line, f'no finished value is named "&{event.anchor}". Quote it.')
            return self._within_limits(self.anchors[event.anchor], level, line)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(line, f'a job has no use for the tag "{event.tag}". Remove it.')
        if isinstance(event, yaml.ScalarEvent):
            text = Scalar(event.value)
            text.folder, text.quoted = self.folder, bool(event.style or event.tag)
            is_null = text in _EMPTY and not text.quoted
            node = _Node(None if is_null else text, line, len(text) + 1)
        else:
            node = self._collection(isinstance(event, yaml.MappingStartEvent), line, level)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _collection(self, mapping: bool, line: int, level: int) -> _Node:
        node = self._within_limits(_Node([], line, depth=1), level, line)
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            child = self._node(event, level + 1)
            node.content.append(child)
            node.size += child.size
            node.depth = max(node.depth, child.depth + 1)
            self._within_limits(node, level, event.start_mark.line + 1)
        if mapping:
            node.content = self._entries(node.content)
        return node

    def _entries(self, nodes: list[_Node]) -> dict[str, tuple[int, _Node]]:
        entries: dict[str, tuple[int, _Node]] = {}
        for key, value in zip(nodes[::2], nodes[1::2], strict=True):
            if not isinstance(key.content, str):
                raise self._error(key.line, "a key must be a name. Check colons and braces.")
            if key.content in entries:
                first = entries[key.content][0]
                raise self._error(
                    key.line, f'"{key.content}" is already on line {first}. Keep one.'
                )
            entries[str(key.content)] = key.line, value
        if "<<" in entries:
            line, merged = entries.pop("<<")
            for part in merged.content if isinstance(merged.content, list) else [merged]:
                if not isinstance(part.content, dict):
                    raise self._error(line, '"<<" merges mappings, and nothing else.')
                entries = part.content | entries
        return entries

    def _within_limits(self, node: _Node, level: int, line: int) -> _Node:
        if level + node.depth > DEEPEST:
            raise self._error(line, _TOO_DEEP)
        if node.size > LARGEST_BYTES:
            raise self._error(line, "with its aliases expanded, the job is over 1 MB. Use fewer.")
        return node

    def _error(self, line: int, message: str) -> JobError:
        return JobError(f"{self.name}, line {line}: {message}")


def _plain(node: _Node, place: KeyPath, document: Document, line: int | None = None) -> Any:
    """The node as lists, dictionaries and scalars. Their lines go into `document.origins`."""
    document.origins[place] = f"{document.name}, line {line or node.line}"
    if isinstance(node.content, list):
        return [_plain(item, (*place, at), document) for at, item in enumerate(node.content)]
    if isinstance(node.content, dict):
        entries = node.content.items()
        return {key: _plain(item, (*place, key), document, at) for key, (at, item) in entries}
    return node.content
