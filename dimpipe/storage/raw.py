"""Values that lie in a file as they would in memory. A memory map would count as resident."""

import math
from itertools import product
from pathlib import Path

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.errors import DataError
from dimpipe.storage.regions import Region, extent
from dimpipe.storage.stored import Stored, native

# Shorter reads than this cost more in calls than in bytes.
_SHORTEST_READ = 4096


class RawArray(Stored):
    """In C order from `offset`. A `record` is the bytes from one row to the next, if not packed."""

    read_rate = 6e9

    def __init__(
        self, path: Path, offset: int, shape: tuple[int, ...], dtype: DType, record: int = 0
    ) -> None:
        self.name, self.path, self.offset = str(path), path.absolute(), offset
        self.shape, self._stored, self.dtype = shape, dtype, dtype.newbyteorder("=")
        packed = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self._strides = [record, *packed[1:]] if record else packed
        self._gapped = self._strides != packed
        self.chunks = tuple(-(-_SHORTEST_READ // max(stride, 1)) for stride in packed)

    def read(self, region: Region, workspace: Workspace) -> Array:
        values = workspace.array("tile", extent(region), self._stored)
        if not values.size:
            return native(values)
        # One read covers the last axis that is cut, and all the whole ones after it.
        cut = [axis for axis, size in enumerate(self.shape) if values.shape[axis] < size]
        outer = max([int(self._gapped), *cut])
        inside = region[outer].start * self._strides[outer] if outer < len(region) else 0
        steps = [
            range(part.start * stride, part.stop * stride, stride)
            for part, stride in zip(region[:outer], self._strides, strict=False)
        ]
        runs = values.reshape(math.prod(values.shape[:outer]), -1).view(np.uint8)
        with self.path.open("rb") as file:
            for place, run in zip(product(*steps), runs, strict=True):
                file.seek(self.offset + inside + sum(place))
                if file.readinto(run.data) != run.nbytes:
                    raise DataError(f"{self.name} is cut short. Copy it again.")
        return native(values)
