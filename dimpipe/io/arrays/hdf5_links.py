"""Finds the other files that hold an HDF5 file's values: by links, or as parts of a dataset."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

from dimpipe.io.arrays.hdf5_array import open_hdf5, virtual_sources
from dimpipe.storage.paths import is_remote


def linked_files(path: Path) -> list[Path]:
    """The files that this one names, those that they name, and so on."""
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
