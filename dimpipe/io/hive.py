"""The keys that Hive and Spark keep in the names of folders, such as year=2020."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.io.annotating import FILE, as_label
from dimpipe.io.request import Request
from dimpipe.storage.labels import mapped_labels

NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")  # DuckDB writes the second
_KEY = re.compile("([^=]+)=(.*)")
_INTEGER = re.compile("0|-?[1-9][0-9]{0,14}")


def keys_of(folder: Path) -> dict[str, str]:
    matches = list(takewhile(bool, map(_KEY.fullmatch, folder.parts[::-1])))
    return {unquote(match[1]): unquote(match[2]) for match in matches[::-1] if match}


def with_folder_keys(
    data: Dataset, keys: Mapping[str, dict[str, str]], request: Request
) -> Dataset:
    """Annotate the rows with the `keys` of each file, which is given by its short name."""
    if FILE in data.own_obs:
        files = data.source_obs[FILE]
    elif len(keys) == 1:
        files = Annotation.constant(next(iter(keys)), data.source.shape[0])
    else:  # the tables have a column of their own called "file"
        return data
    assert files.levels is not None
    each = [keys[name] for name in files.levels]
    own = {
        name: _annotation([one.get(name, "") for one in each], files.values)
        for name in dict.fromkeys(name for one in each for name in one)
        if name not in data.source_obs and (data.columns is None or name not in data.columns)
    }
    data = replace(data, source_obs=data.source_obs | Annotations(own))
    for label, name in request.own_labels.items():
        if name in own and getattr(data, label) is None:
            data = data.labelled(label, as_label(data.obs[name]))
    return data


def _annotation(texts: list[str], files: Array) -> Annotation:
    """Each row's value, from that of each file and the file of each row."""
    if all(map(_INTEGER.fullmatch, texts)):
        return Annotation(mapped_labels(np.array(texts).astype(np.int64).take, files))
    levels = {text: at for at, text in enumerate(sorted(set(texts).difference(NO_VALUE)))}
    codes = np.array([levels.get(text, -1) for text in texts], np.int32)
    return Annotation(mapped_labels(codes.take, files), np.array(list(levels), object))
