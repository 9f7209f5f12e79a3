import numpy as np
import pandas as pd
import pytest

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io.csv import reader as text

LONG = 2**60


def saved(path, values):
    frame = pd.DataFrame({"0": [1, 2, 4], "1": pd.array(values)})
    if path.suffix == ".npy":
        np.save(path, frame.to_numpy(np.int64))
    elif path.suffix == ".csv":
        frame.rename(columns={"0": "a", "1": "b"}).to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    return path


@pytest.mark.parametrize("name", ["x.csv", "x.parquet", "x.npy"])
def test_a_feature_does_not_lose_digits_unnoticed(tmp_path, name):
    path = saved(tmp_path / name, [LONG, LONG + 1, LONG + 5])
    with pytest.raises(DimpipeError, match=f"such as {LONG + 5}, differ only in their last digits"):
        dimpipe.read(path)
    assert dimpipe.read(path, exclude=1).notices == ()
    assert "rounded to 16 digits" in dimpipe.read(saved(path, [LONG, 2 * LONG, 7])).notices[0]
    assert dimpipe.read(saved(path, [2**53, 2**53 - 1, 2**53 - 5])).notices == ()


@pytest.mark.parametrize("name", ["x.csv", "x.parquet"])
@pytest.mark.parametrize("gap", [None, -99])
def test_long_labels_stay_distinct_beside_a_gap(tmp_path, name, gap):
    path = saved(tmp_path / name, [LONG, gap, LONG + 1])
    data = dimpipe.read(path, groups=1, missing_values=-99, drop_incomplete_rows=True)
    assert list(map(int, data.groups)) == [LONG, LONG + 1]


@pytest.mark.parametrize("first", [LONG, 10**20])
def test_long_labels_stay_distinct_from_piece_to_piece(tmp_path, monkeypatch, first):
    monkeypatch.setattr(text, "LARGEST_PIECE", 200)
    labels = [*range(first, first + 40), *range(100)]
    rows = "".join(f"1.5,{label}\n" for label in labels)
    (tmp_path / "x.csv").write_text(f"a,site\n{rows}2.5,\n")
    data = dimpipe.read(tmp_path / "x.csv", groups="site", drop_incomplete_rows=True)
    assert list(map(int, data.groups)) == labels
