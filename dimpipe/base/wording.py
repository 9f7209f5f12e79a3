"""Messages are written for jobs. This puts their remedies in the terms of a Python caller."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from dimpipe.errors import DimpipeError
from dimpipe.registry import STEPS

# Only what follows these words is a setting: other quotes may hold the user's own text.
_SETTING = re.compile(r'(\b(?:[Ss]et|[Uu]se|or|needs|it|in|for|one,) |[.;] |^)"([a-z_]+): ([^"]+)"')
_STEP = re.compile(r'"([a-z_0-9]+)" step')
_CONSTANT = re.compile(r"[-+]?[0-9.]+|\[.*\]")
_PHRASES = {
    'Name the column or array to predict as "target" under "input".': "Pass y.",
    ' under "input", or give it to dimpipe.read': " in dimpipe.read",
    'under "input"': "in dimpipe.read",
    'Under "input"': "In dimpipe.read",
}


def for_python(message: str) -> str:
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return _STEP.sub(_class_name, _SETTING.sub(_keyword, message))


def _keyword(match: re.Match[str]) -> str:
    before, key, value = match.groups()
    if value in ("true", "false"):
        value = value.title()
    elif not _CONSTANT.fullmatch(value):
        value = f'"{value}"'
    return before + (f"dimpipe.settings(memory={value})" if key == "memory" else f"{key}={value}")


def _class_name(match: re.Match[str]) -> str:
    return f"{STEPS[match[1]].rpartition('.')[2]} step" if match[1] in STEPS else match[0]


@contextmanager
def in_python_terms() -> Iterator[None]:
    """Reword the errors raised inside. It also serves as a decorator."""
    try:
        yield
    except DimpipeError as error:
        if error.args:
            error.args = (for_python(str(error.args[0])), *error.args[1:])
        raise
