"""A made-up daily temperature: seasons, warming, persistent patterns and weather."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray
from scipy.signal import lfilter

FIRST_YEAR = 1980
# Their variances fall as slowly as those of real daily anomalies, so no solver has an easy gap.
_PATTERNS, _DECAY = 150, 0.4
_PERSISTENCE, _NOISE = 0.8, 1.0


def years(count: int, degrees: float) -> Iterator[xarray.DataArray]:
    """One year after another, in float32 on a global grid."""
    random = np.random.default_rng(0)
    lat, lon = np.arange(degrees / 2 - 90, 90, degrees), np.arange(0, 360, degrees)
    north, east = (np.radians(one).ravel() for one in np.meshgrid(lat, lon, indexing="ij"))
    places = np.array([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])
    # Each pattern is a dipole about a random centre.
    centers, slopes = random.normal(size=(2, _PATTERNS, 3))
    centers /= np.linalg.norm(centers, axis=1, keepdims=True)
    slopes = np.cross(centers, slopes)
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True)
    patterns = np.exp(12 * (centers @ places - 1)) * (slopes @ places)
    patterns *= 30 * np.arange(1, _PATTERNS + 1)[:, None] ** -_DECAY
    climate = [250 + 50 * np.cos(north), -15 * np.sin(north), 0.02 * (1 + np.sin(north) ** 2)]
    maps = np.vstack([patterns, *climate]).astype(np.float32)
    state = np.zeros((1, _PATTERNS))
    for year in range(count):
        start = np.datetime64(str(FIRST_YEAR + year))
        days = np.arange(start, start + 1, dtype="M8[D]")
        shocks = random.normal(0, np.sqrt(1 - _PERSISTENCE**2), (len(days), _PATTERNS))
        scores, state = lfilter([1], [1, -_PERSISTENCE], shocks, axis=0, zi=state)
        phase = np.arange(len(days)) / len(days)
        cycle = np.cos(2 * np.pi * (phase - 0.04))
        amounts = np.column_stack([scores, np.ones(len(days)), cycle, year + phase])
        values = amounts.astype(np.float32) @ maps
        values += _NOISE * random.standard_normal(values.shape, np.float32)
        coordinates = {
            "time": days.astype("M8[ns]"),
            "lat": ("lat", lat, {"units": "degrees_north"}),
            "lon": ("lon", lon, {"units": "degrees_east"}),
        }
        field = values.reshape(len(days), len(lat), len(lon))
        yield xarray.DataArray(field, coordinates, list(coordinates), "tas", {"units": "K"})


def write_years(folder: Path, count: int = 40, degrees: float = 1.0) -> None:
    """A NetCDF file for each year, with a chunk for each day, as archives have them."""
    folder.mkdir(parents=True, exist_ok=True)
    for year, field in enumerate(years(count, degrees), FIRST_YEAR):
        encoding = {"tas": {"chunksizes": (1, *field.shape[1:])}}
        field.to_netcdf(folder / f"tas_{year}.nc", engine="h5netcdf", encoding=encoding)
