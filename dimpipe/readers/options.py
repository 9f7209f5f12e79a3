"""The `input` section of a job, which is also the keywords of `dimpipe.read`."""

from typing import Annotated

from dimpipe.declare import Location, PathSection, doc


class Input(PathSection, title="input"):
    """Where the data is and how to read it."""

    path: Annotated[Location, doc("A Zarr store, an NPY file or example:digits.")]
    array: Annotated[str | None, doc("The array to take from a container.")] = None
    accept_absent_rows: Annotated[
        bool, doc("Read rows for which a Zarr store holds no chunk as its fill value.")
    ] = False
