"""Lists what an HDF5 file holds: plain, NetCDF-4, `.h5ad`, 10x Genomics' or MATLAB's 7.3."""

import posixpath
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.cf import stated_role, text_of
from dimpipe.io.arrays import matlab73
from dimpipe.io.arrays.hdf5_array import (
    LINKS_REMEDY,
    located,
    open_dataset,
    open_hdf5,
    read_texts,
    stored_array,
    virtual_sources,
)
from dimpipe.io.arrays.hierarchy import assembled
from dimpipe.io.arrays.variable import Variable, unreadable
from dimpipe.io.files import reading
from dimpipe.io.request import Request
from dimpipe.storage.labels import as_text
from dimpipe.storage.paths import is_remote
from dimpipe.storage.stored import Loaded

# NetCDF-4 stores a dimension that has no coordinates as an empty dataset of this description.
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
# Before version 0.7, AnnData kept each of these as one array of records.
_OLD_FRAMES = ("obs", "var", "obsm", "raw.var")
# HDF5's own links between datasets and their dimensions, which are slow to read as attributes.
_SCALE_LINKS = ("DIMENSION_LIST", "REFERENCE_LIST")
# A coordinate up to this long is held in memory, even for thousands of files.
_SHORT_COORDINATE = 2048
_MOST_LINKS = 16  # in a chain, as in HDF5


def hdf5_variables(path: Path, request: Request) -> dict[str, Variable]:
    contents = _contents(path)
    return assembled(str(path), contents.arrays, contents.groups)


@dataclass
class _Contents:
    """What has been found in a file, by key."""

    path: Path
    arrays: dict[str, Variable] = field(default_factory=dict)
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The attributes of each group."""

    def add(self, key: str, node: Any) -> bool:
        """Note a group or a dataset. Returns whether there are members to look at."""
        attributes = _attributes(node)
        if "pandas_type" in attributes:
            remedy = "Load it with pandas.read_hdf, and save it with to_parquet"
            self.arrays[key] = unreadable("a pandas store", remedy, may_be_data=True)
        elif isinstance(node, h5py.Group) and not matlab73.is_one_variable(attributes):
            self.groups[key] = attributes
            return True
        elif "MATLAB_class" in attributes:
            self.arrays[key] = matlab73.variable(node, self.path, key, attributes)
        elif isinstance(node, h5py.Dataset) and (node.shape or _is_scalar(node, attributes)):
            self._add_dataset(key, node, attributes)
        return False

    def _add_dataset(self, key: str, node: Any, attributes: dict[str, Any]) -> None:
        if key in _OLD_FRAMES and (names := node.dtype.names):
            self.groups[key] = {"_index": names[0], "column-order": names[1:]}
            self.arrays.update({f"{key}/{one}": _field(node, self.path, one) for one in names})
        elif not text_of(attributes.get("NAME", "")).startswith(_BARE_DIMENSION):
            self.arrays[key] = _variable(node, self.path, key, attributes)

    def add_aliases(self, aliases: dict[str, str]) -> None:
        """Give each thing that links lead to its other keys as well."""
        for found in (self.arrays, self.groups):
            table: dict[str, Any] = found
            table.update(
                {alias: table[first] for alias, first in aliases.items() if first in table}
            )
            originals = dict(table)
            for alias, first in aliases.items():
                if first in self.groups and not alias.startswith(f"{first}/"):
                    inside = (key for key in originals if key.startswith(f"{first}/"))
                    table.update({alias + key[len(first) :]: originals[key] for key in inside})


def _contents(path: Path) -> _Contents:
    """Walk a file, following links of every kind, and looking at each object once."""
    contents, aliases = _Contents(path), {}
    with reading(path, "HDF5 file", OSError, RuntimeError, KeyError), open_hdf5(path) as file:
        first_keys, waiting = {_identity(file): ""}, deque([("", file)])
        linked = []  # HDF5 numbers another file anew, unless something in it stays open
        contents.add("", file)
        while waiting:
            parent, group = waiting.popleft()
            for name in group:
                if not isinstance(name, str) or name in matlab73.INTERNAL_GROUPS:
                    continue
                key = posixpath.join(parent, name)
                if group.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD:
                    node = group[name]
                elif is_remote(path) and _leaves_the_file(group, name):
                    what = "a link to another file, which a URL does not lead to"
                    contents.arrays[key] = unreadable(what, LINKS_REMEDY, may_be_data=True)
                    continue
                elif (node := _followed(group, name)) is None:
                    contents.arrays[key] = _broken(group.get(name, getlink=True))
                    continue
                else:
                    linked.append(node)
                if (first := first_keys.setdefault(_identity(node), key)) != key:
                    aliases[key] = first
                elif contents.add(key, node):
                    waiting.append((key, node))
    contents.add_aliases(aliases)
    return contents


def _is_scalar(node: Any, attributes: dict[str, Any]) -> bool:
    """Whether it is a coordinate of one value, such as the time of a NetCDF map."""
    described = attributes.keys() & {"units", "axis", "standard_name"}
    return node.shape == () and node.dtype.kind in "iuf" and bool(described)


def _identity(node: Any) -> tuple[Any, Any]:
    status = h5py.h5g.get_objinfo(node.id)
    return status.fileno, status.objno


def _leaves_the_file(group: Any, name: str, depth: int = 0) -> bool:
    """Whether a link is external, or leads through one. h5py would look in the same file object."""
    link = group.get(name, getlink=True)
    if not isinstance(link, h5py.SoftLink) or depth > _MOST_LINKS:
        return isinstance(link, h5py.ExternalLink)
    target = PurePosixPath(group.name, name).parent / link.path
    steps = (*reversed(target.parents[:-1]), target)
    return any(_leaves_the_file(group, str(step), depth + 1) for step in steps)


def _followed(group: Any, name: str) -> Any:
    """What a soft or external link leads to, if anything."""
    try:
        return group[name]
    except (KeyError, RuntimeError):
        return None


def _broken(link: Any) -> Variable:
    where = f" in {link.filename}" if isinstance(link, h5py.ExternalLink) else ""
    what = f'a link to "{link.path}"{where}, which cannot be opened'
    return unreadable(what, "Restore it, or close it if it is open", may_be_data=True)


def _attributes(node: Any) -> dict[str, Any]:
    attributes = {}
    for key in (key for key in node.attrs if key not in _SCALE_LINKS):
        with suppress(OSError, TypeError):  # of a type that h5py cannot show
            attributes[key] = node.attrs[key]
    return attributes


def _variable(node: Any, path: Path, key: str, attributes: dict[str, Any]) -> Variable:
    named = "DIMENSION_LABELS" in attributes or h5py.h5a.exists(node.id, b"DIMENSION_LIST")
    axes = node.dims if named else ()
    names = [posixpath.basename(axis[0].name) if len(axis) else axis.label for axis in axes]
    dimensions = tuple(names) if all(names) else ()
    variable = Variable(node.shape, node.dtype, attributes=attributes, dimensions=dimensions)
    if node.dtype.kind in "iuf" and _is_plain_coordinate(node, attributes):
        # Coordinates are always read, and this is quicker than opening the file again for each.
        short = node.size <= _SHORT_COORDINATE
        values = Loaded(node[...]) if short else located(node, path, key)
        return replace(variable, stored=partial(copy, values))
    if node.dtype.kind in "iuf" and node.ndim > 1 and node.id.get_offset() is not None:
        return replace(variable, stored=partial(copy, located(node, path, key)))  # likewise
    if node.dtype.kind in "biufc":
        return replace(variable, stored=partial(stored_array, path, key))
    if h5py.check_string_dtype(node.dtype):
        return replace(variable, items=partial(read_texts, path.absolute(), key))
    what = "a table of records" if node.dtype.names else "an array of arrays or references"
    return unreadable(what, "Save its numbers as one matrix, or as Parquet")


def _is_plain_coordinate(node: Any, attributes: dict[str, Any]) -> bool:
    if text_of(attributes.get("CLASS")) != "DIMENSION_SCALE" and not stated_role(attributes):
        return False
    return not (node.is_virtual or node.id.get_create_plist().get_nfilters())


def _field(node: Any, path: Path, field: str) -> Variable:
    """One field of an array of records."""
    kind, load = node.dtype[field], partial(_field_values, path.absolute(), node.name, field)
    if kind.base.kind in "biuf":
        return Variable(node.shape + kind.shape, kind.base, partial(_loaded, load))
    return Variable(node.shape, np.dtype(object), items=load)


def _loaded(load: Callable[[int, None], Array]) -> Loaded:
    return Loaded(load(0, None))


def _field_values(path: Path, key: str, field: str, start: int, stop: int | None) -> Array:
    with open_dataset(path, key) as dataset:
        values = dataset.fields(field)[start:stop]
    return values if values.dtype.kind in "biuf" else as_text(values.astype(bytes))


def linked_files(path: Path) -> list[Path]:
    """The other files that hold its values, by links or as parts of a dataset; and theirs."""
    if is_remote(path):  # links are not followed from there
        return []
    found, waiting = {path.resolve(): path}, [path]
    while waiting:
        for file in filter(Path.is_file, _named_in(waiting.pop())):
            if file.resolve() not in found:
                found[file.resolve()] = file
                waiting.append(file)
    return list(found.values())[1:]


def _named_in(path: Path) -> list[Path]:
    files: list[Path] = []
    if not h5py.is_hdf5(path):
        return files
    with suppress(OSError, RuntimeError), open_hdf5(path) as file:  # its reader reports damage
        links: dict[bytes, int] = {}
        file.id.links.visit(lambda name, link: links.update({name: link.type}), info=True)
        for name, kind in links.items():
            with suppress(KeyError, RuntimeError):  # a link that leads nowhere
                files += _holders(file[name], external=kind == h5py.h5l.TYPE_EXTERNAL)
    return files


def _holders(node: Any, *, external: bool) -> list[Path]:
    if external:
        return [Path(node.file.filename)]
    if not isinstance(node, h5py.Dataset):
        return []
    raw = [Path(name) for name, _, _ in node.external or ()]
    return [*raw, *(file for file, _ in virtual_sources(node))]
