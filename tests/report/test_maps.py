"""Where the cells of a map, and the scores of a time series, are drawn."""

import base64
import io
from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose
from PIL import Image

from dimpipe.base.inputs import as_dataset
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.grid import Grid
from dimpipe.report.maps import TimeSeries, map_figures
from dimpipe.result.rows import save_rows


def test_a_region_across_the_meridian_is_one_piece_with_north_up():
    places = {
        "level": np.array([500, 850]),
        "lat": np.array([60, 50]),
        "lon": np.arange(0, 360, 30),
    }
    grid = Grid(tuple(places), (2, 2, 12), places, np.array([0, 11, 12, 24]))
    [plot] = map_figures(grid, np.array([[2.0, -2, 0, 9]]), np.array(["pca0"]), None, None)
    assert (plot.x.low, plot.x.high, plot.y.low, plot.y.high) == (-45, 15, 45, 65)
    assert (plot.color_bar, plot.caption) == (("-2", "2"), "At level 500.")
    image = Image.open(io.BytesIO(base64.b64decode(plot.picture.split(",")[1]))).convert("RGBA")
    (north_west, north_east), (south_west, _) = np.array(image)[np.ix_([0, -1], [0, -1])]
    assert north_west[2] > north_west[0] and north_east[0] > north_east[2] and south_west[3] == 0


def test_a_long_series_keeps_its_extremes_and_is_put_in_order(tmp_path):
    days = np.random.default_rng(0).permutation(2400)
    obs = Annotations({"day": Annotation.of(np.datetime64("2001-01-01", "s") + 86400 * days)})
    rows = replace(as_dataset(1.0 * days[:, None]), source_obs=obs, own_obs=("day",))
    save_rows(rows, tmp_path / "rows")
    series = TimeSeries.of(tmp_path / "rows/X", rows)
    found = np.hstack([series.lows, series.means, series.highs])
    assert_allclose(found, np.arange(0, 2400, 10)[:, None] + [0, 4.5, 9])
    assert [label for _, label in series.axis.ticks()] == ["2001", "2003", "2005", "2007"]
