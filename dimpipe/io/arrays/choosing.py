"""Tells which of a file's arrays is the data, and which of its features."""

import posixpath
from collections import Counter

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.data.where import columns_meeting
from dimpipe.errors import DataError, suggestion
from dimpipe.io.arrays.cf import referenced
from dimpipe.io.arrays.coordinates import has_scalar_time, is_location
from dimpipe.io.arrays.variable import Variables
from dimpipe.io.request import Request

_MOST_LISTED = 20


def choose_matrix(name: str, variables: Variables, request: Request) -> tuple[str, list[str]]:
    """The key of the matrix that was asked for, or else of the only plausible one; and notices."""
    if (wanted := request.array(variables)) is not None and "" not in variables:
        return _named(name, variables, wanted), []
    if variables.keys() == {""} and not variables[""].unreadable:
        return "", []
    main = [key for key, variable in variables.items() if variable.is_main or not key]
    unread = [key for key, variable in variables.items() if variable.unreadable]
    unread_data = [key for key in unread if (why := variables[key].unreadable) and why.may_be_data]
    matrices = _matrices(variables, request)
    # MATLAB keeps a vector as a matrix of one row or column.
    plausible = main or [key for key in matrices if variables[key].length is None]
    if not plausible and not unread:
        plausible = matrices
    if len(plausible) == 1 and (main or not unread_data):
        check_readable(name, variables, plausible[0])
        skipped = f"{name}: {plausible[0]} is taken as the data. {_causes(variables, unread)}"
        return plausible[0], [skipped] if unread and not main else []
    if unread_data or (unread and not plausible):
        readable = _shapes(variables, plausible or matrices)
        otherwise = f' Or name one of these as "array": {readable}.' if readable else ""
        raise DataError(f"{name}: {_causes(variables, unread_data or unread)}{otherwise}")
    if not plausible:
        held = f", only {_shapes(variables, list(variables))}" if variables else ""
        raise DataError(f"{name} holds no matrix{held}. Save the data in it as one.")
    raise DataError(
        f'{name} holds several matrices: {_shapes(variables, plausible)}. Name one as "array" '
        'under "input".'
    )


def with_usual_features(data: Dataset, name: str, level: str, request: Request) -> Dataset:
    """Of features of several kinds, those of the usual one, such as genes and not antibodies.

    All are left if `where` names the annotation, or if the options pick none of that kind.
    """
    in_rows = request.options.transpose
    table = data.obs if in_rows else data.var
    where = {key.rpartition("/")[2]: value for key, value in request.options.where.items()}
    if name in where or name not in table or (request.wanted is not None and not in_rows):
        return data
    kinds = table[name].texts()
    if (usual := kinds == level).all():
        return data
    on_columns = {key: value for key, value in where.items() if key in data.var and not in_rows}
    if not (usual & columns_meeting(data, on_columns) if on_columns else usual).any():
        return data
    others = Counter(kinds[~usual].tolist())
    left_out = ", ".join(f'{count:,} of "{kind}"' for kind, count in others.items())
    notice = (
        f'{data.name}: the features of "{level}" are taken, and not the {left_out}. '
        f'"where: {{{name}: ...}}" picks others.'
    )
    data = data.select_rows(usual) if in_rows else data.select_columns(np.flatnonzero(usual))
    return data.with_notices(notice)


def check_readable(name: str, variables: Variables, key: str) -> None:
    """Refuse a key that is, or lies inside, something that cannot be read."""
    for other, variable in variables.items():
        if variable.unreadable and (key == other or key.startswith(f"{other}/")):
            raise DataError(f"{name}: {_causes(variables, [other])}")


def _named(name: str, variables: Variables, wanted: str) -> str:
    key = wanted.strip("/")
    if key not in variables and key.replace(".", "/") in variables:  # as MATLAB writes a field
        key = key.replace(".", "/")
    check_readable(name, variables, key)
    if key not in variables:
        raise DataError(f'{name} has no array "{wanted}". {suggestion(wanted, variables)}')
    return key


def _matrices(variables: Variables, request: Request) -> list[str]:
    """The arrays of numbers with two axes or more. One that links give several keys counts once."""
    auxiliary = {other for one in variables.values() for other in referenced(one.attributes)}
    auxiliary |= set(request.own_labels.values())
    keys = {
        variable: key
        for key, variable in reversed(list(variables.items()))
        if variable.dtype.kind in "biufc" and 0 not in variable.shape
        if posixpath.basename(key) not in auxiliary and not is_location(variable)
        if len(variable.shape) > 1 or (variable.shape and has_scalar_time(variables, key))
    }
    return sorted(keys.values())


def _causes(variables: Variables, keys: list[str]) -> str:
    causes = [
        f'"{key or "/"}" is not read, as it is {why.what}. {why.remedy}.'
        for key in keys
        if (why := variables[key].unreadable)
    ]
    more = [f"Nor are {len(causes) - 3:,} more."] if len(causes) > 3 else []
    return " ".join(causes[:3] + more)


def _shapes(variables: Variables, keys: list[str]) -> str:
    shapes = ", ".join(f"{key} {variables[key].shape}" for key in keys[:_MOST_LISTED])
    more = len(keys) - _MOST_LISTED
    return f"{shapes} and {more:,} more" if more > 0 else shapes
