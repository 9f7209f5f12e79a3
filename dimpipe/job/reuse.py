"""Reads new rows the way that a result's own input was read, as far as that makes sense."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.dispatch import open_request
from dimpipe.io.files import extension
from dimpipe.io.options import Input
from dimpipe.io.request import Request

_OF_THE_DATA = ("array", "missing_values", "drop_incomplete_rows", "id", "target", "groups")
_OF_THE_FORMAT = ("transpose",)
# The wrong one of these could misread a file that is plain without them.
_OF_ONE_FILE = ("encoding", "separator", "decimal", "skip_rows", "header")


def open_like(options: Input, training: Mapping[str, Any], features: Features) -> Dataset:
    """`options` that were set win over those of `training`. The model chooses the columns."""
    trained = Input.model_validate(training)
    same_format = extension(Path(trained.paths[0])) == extension(Path(options.paths[0]))

    def borrowed(names: tuple[str, ...]) -> dict[str, Any]:
        unset = (name for name in names if name not in options.model_fields_set)
        # A file of labels is about the rows of training.
        return {
            name: getattr(trained, name)
            for name in unset
            if not isinstance(training.get(name), dict)
        }

    reused = borrowed(_OF_THE_DATA + _OF_THE_FORMAT * same_format)
    optional = {"ids" if name == "id" else name for name in reused}
    optional -= {"array"} if same_format else set()

    def opened(more: dict[str, Any]) -> Dataset:
        chosen = {"columns", "exclude"} & options.model_fields_set
        merged = options.model_copy(update=reused | more)
        return open_request(
            Request(merged, None if chosen else features, frozenset(optional), once=True)
        )

    try:
        return opened({})
    except DataError:
        spelling = borrowed(_OF_ONE_FILE)
        if same_format and any(value != getattr(options, name) for name, value in spelling.items()):
            with suppress(DataError):
                return opened(spelling)
        raise
