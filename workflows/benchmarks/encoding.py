"""Peers write their rows as dimpipe does: raw, with a checksum."""


def _raw() -> dict:
    from zarr.codecs import Crc32cCodec

    return {"compressors": [Crc32cCodec()]}


def write_rows(path, rows) -> None:
    import zarr

    zarr.create_array(path, data=rows, **_raw())


def rows_array(path, shape: tuple[int, int], height: int, dtype):
    """An empty array, to be filled a chunk of this many rows at a time."""
    import zarr

    return zarr.create_array(path, shape=shape, chunks=(height, shape[1]), dtype=dtype, **_raw())


def store_rows(path, rows, **options):
    """For a Dask array, whose blocks become the chunks."""
    array = rows_array(path, rows.shape, rows.chunksize[0], rows.dtype)
    return rows.rechunk(array.chunks).store(array, lock=False, **options)
