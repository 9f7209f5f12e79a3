"""What CF attributes say of a variable: which axis it is, and in which units.

A name counts only if the attributes do not say, as in a file that Xarray wrote from bare arrays.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from dimpipe.errors import DataError, listing

Attributes = Mapping[str, Any]
Role = Literal["time", "latitude", "longitude", "y", "x", "vertical", "member"]

_BY_STANDARD_NAME: dict[str, Role] = {
    "time": "time",
    "latitude": "latitude",
    "longitude": "longitude",
    "grid_latitude": "y",
    "grid_longitude": "x",
    "projection_y_coordinate": "y",
    "projection_x_coordinate": "x",
    "air_pressure": "vertical",
    "altitude": "vertical",
    "depth": "vertical",
    "height": "vertical",
    "realization": "member",
}
_BY_AXIS: dict[str, Role] = {"T": "time", "Y": "y", "X": "x", "Z": "vertical", "E": "member"}
_USUAL_NAMES: dict[Role, tuple[str, ...]] = {
    "time": ("time", "valid_time"),
    "latitude": ("lat", "lats", "latitude", "nav_lat"),
    "longitude": ("lon", "lons", "longitude", "nav_lon"),
    "y": ("rlat",),
    "x": ("rlon",),
    "vertical": ("lev", "level", "plev", "depth", "height"),
    "member": ("member", "number", "realization", "ens"),
}
_BY_NAME = {name: role for role, names in _USUAL_NAMES.items() for name in names}
_DEGREES = re.compile("degrees?_?((?P<north>north|N)|east|E)")
_PRESSURES = ("Pa", "hPa", "mbar", "millibar", "millibars", "dbar")
# Other spellings of a unit, in lower case and without "_".
_SPELLINGS = {
    "K": "k kelvin kelvins degk degreek degreesk degreekelvin degreeskelvin",
    "degC": "degc celsius °c degreec degreesc degreecelsius degreescelsius",
    "m": "meter meters metre metres",
    "s": "sec second seconds",
    "d": "day days",
    "Pa": "pascal pascals",
    "hPa": "mb mbar millibar millibars",
    "%": "percent",
}
_SYMBOLS = {word: symbol for symbol, words in _SPELLINGS.items() for word in words.split()}


def text_of(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def attribute(attributes: Attributes, key: str) -> str:
    """An attribute as text, or "" if there is none."""
    return text_of(attributes[key]).strip() if key in attributes else ""


def description(attributes: Attributes) -> dict[str, str]:
    """The attributes that say what a variable is, rather than how it is stored."""
    keys = ("standard_name", "long_name", "units", "axis", "positive", "cf_role")
    texts = {key: attribute(attributes, key) for key in keys if key in attributes}
    return {key: text for key, text in texts.items() if text}


def stated_role(attributes: Attributes) -> Role | None:
    """What a coordinate's attributes say that it is."""
    if not attributes:
        return None
    units = attribute(attributes, "units")
    if degrees := _DEGREES.fullmatch(units):
        return "latitude" if degrees["north"] else "longitude"
    if role := _BY_STANDARD_NAME.get(attribute(attributes, "standard_name")):
        return role
    if role := _BY_AXIS.get(attribute(attributes, "axis").upper()):
        return role
    if " since " in units:
        return "time"
    return "vertical" if "positive" in attributes or units in _PRESSURES else None


def role_of(name: str, attributes: Attributes) -> Role | None:
    """What a coordinate is, by its attributes or else by its name."""
    return stated_role(attributes) or _BY_NAME.get(name.lower())


def same_units(first: str, second: str) -> bool:
    """Whether two texts spell one unit, as "m/s" and "m s-1" do."""
    return first == second or _powers(first) == _powers(second)


def _powers(units: str) -> dict[str, int]:
    powers: Counter[str] = Counter()
    units = re.sub(r"\*\*|\^", "", re.sub(r"(?i)\b(deg|degrees?) ", r"\1", units))
    for divided, factor in re.findall(r"(/?)\s*((?:\d\.\d|[^\s/*.])+)", units):
        parts = re.fullmatch(r"(\D+?)(-?\d{1,3})", factor)
        word, power = (parts[1], int(parts[2])) if parts else (factor, 1)
        powers[_SYMBOLS.get(word.lower().replace("_", ""), word)] += -power if divided else power
    return {symbol: power for symbol, power in powers.items() if power and symbol != "1"}


def check_variables(
    found: Mapping[str, Attributes], wanted: Mapping[str, Attributes], name: str, owner: str
) -> None:
    """Refuse other variables than those wanted, or other units. What is unstated may be any."""
    if not found or not wanted:
        return
    if "" not in {*found, *wanted} and list(found) != list(wanted):
        raise DataError(
            f"{name} holds {listing(found)}, but {owner} has {listing(wanted)}. Put different "
            'variables side by side with "array: [a, b]". If they are one quantity, rename one, '
            'or name it as "array" when you apply a model.'
        )
    for ours, theirs in zip(found.values(), wanted.values(), strict=False):
        units = ours.get("units"), theirs.get("units")
        if units[0] and units[1] and not same_units(units[0], units[1]):
            raise DataError(
                f'{name} is in "{units[0]}", but {owner} is in "{units[1]}". Convert it, or '
                'correct its "units".'
            )
