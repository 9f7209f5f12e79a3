"""Faults that the user can mend. Each message says where, what, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches


class DimpipeError(ValueError):
    """The job or its data is at fault; the command line exits with status 2."""


class JobError(DimpipeError):
    """A job, a parameter or an output folder cannot be used."""


class DataError(DimpipeError):
    """The input cannot be read, or holds values that a step cannot use."""


class ClusterError(JobError):
    """A cluster cannot be started, reached or used."""


class BudgetError(DimpipeError):
    """The work cannot be done inside the memory budget."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class LeftOut(str):
    """A notice of columns that were not read. It keeps all their names, for the report."""

    columns: list[str]
    why: str


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote the first few names and count the rest."""
    quoted = [f'"{name}"' for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def needs_extra(subject: str, extra: str) -> str:
    return f'{subject} needs the "{extra}" extra. Run: pip install "dimpipe[{extra}]"'


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Offer the nearest valid name, or the valid names if none is near."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f'Did you mean "{by_lower_case[nearest[0]]}"?'
    if not by_lower_case:
        return "Remove it."
    return f"Choose from {listing(by_lower_case.values(), most=24)}."
