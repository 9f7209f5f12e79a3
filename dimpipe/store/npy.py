"""NPY files, read a tile at a time. A memory map would count as resident once touched."""

import math
from pathlib import Path

import numpy as np

from dimpipe.errors import DataError
from dimpipe.numerics.arrays import Array, Workspace
from dimpipe.store.source import Source, Tile, check_matrix

# Shorter reads than this cost more in calls than in bytes.
_SHORTEST_READ = 4096


class NpySource(Source):
    read_rate = 6e9

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path.absolute(), name
        try:
            header = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError) as error:
            raise DataError(
                f"{name} is not a whole NPY file of numbers ({error}). "
                "Copy it again, or write it with numpy.save."
            ) from None
        self.shape = check_matrix(name, header.shape, header.dtype)
        self._stored, self.dtype = header.dtype, header.dtype.newbyteorder("=")
        self._offset, self._column_major = header.offset, not header.flags.c_contiguous
        run = math.ceil(_SHORTEST_READ / self.dtype.itemsize)
        self.grain = (run, 1) if self._column_major else (1, run)

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        lines, part, length = tile.rows, tile.columns, self.shape[1]
        if self._column_major:
            lines, part, length = tile.columns, tile.rows, self.shape[0]
        shape = (lines.stop - lines.start, part.stop - part.start)
        values = workspace.array("tile", shape, self._stored)
        runs = values.reshape(1, -1) if shape[1] == length else values
        with self.path.open("rb") as file:
            for line, run in enumerate(runs, lines.start):
                file.seek(self._offset + (line * length + part.start) * values.itemsize)
                if file.readinto(run.view(np.uint8).data) != run.nbytes:
                    raise DataError(f"{self.name} was cut short while it was read. Run again.")
        if not self._stored.isnative:
            values = values.byteswap(inplace=True).view(self.dtype)
        return values.T if self._column_major else values
