"""The formats that can be written, and what a writer is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dimpipe.base.lineage import passed_columns
from dimpipe.base.step import Step
from dimpipe.data.annotations import Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.errors import JobError, suggestion
from dimpipe.io.formats import resolve
from dimpipe.io.writing import BandedTable

OF_EVALUATION = ("stability", "predictions")
TABLES = ("rows", "loadings", "variance", "features", "covariance", "correlation", *OF_EVALUATION)
RECONSTRUCTION = "reconstruction"
"""The name of the only rows of an export that holds the input, as the steps rebuild it."""
DTYPES = ("float16", "float32", "float64")
SHARDS_MARKER = ".dimpipe-shards"
"""The file that lists a folder's shards, and so shows that dimpipe may replace them."""


@dataclass(frozen=True)
class ExportOptions:
    """What a user may ask of a writer. Each is None unless it was given."""

    what: str | None = None
    step: str | None = None
    vector: str | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class Export:
    """An opened result, as a writer is given it. No rows have been read yet."""

    name: str
    """For messages."""
    rows: Mapping[str, Dataset]
    """The stored rows, by step and in the job's order. Each has its ids, `obs` and `var`.

    They have no pending edits, so `source.read` gives their values. A result may have none.
    """
    steps: Mapping[str, Step]
    """The fitted steps, by name, if the writer `uses_model`. A folder from `apply` has none."""
    options: ExportOptions = field(default_factory=ExportOptions)
    table: BandedTable | None = None
    """The table that was asked for, if it is one of `OF_EVALUATION`."""
    new_rows: bool = False
    """Whether the steps were applied to these rows, and fitted on others."""

    @property
    def var(self) -> Annotations:
        """The annotations of the input's columns that reach the first reducing step, or the end."""
        if not (steps := list(self.steps.values())):
            return self.chosen_rows().var
        return steps[0].features.var.select(passed_columns(steps))

    def chosen_steps(self) -> dict[str, Step]:
        """The steps up to the one that was asked for, or else all."""
        step = self.options.step
        if step is not None and step not in self.steps:
            raise JobError(f'The result has no step "{step}". {suggestion(step, self.steps)}')
        return dict(self.steps) if step is None else up_to(step, self.steps)

    def chosen_rows(self) -> Dataset:
        """The rows of the step that was asked for, or else of the last."""
        step = self.options.step
        if not self.rows:
            raise JobError(
                f"{self.name} holds a model and no rows. Choose another --what, or apply it."
            )
        if step is not None and step not in self.rows:
            raise JobError(
                f'{self.name} holds no rows of "{step}". {suggestion(step, self.rows)} To keep '
                'the rows of an earlier step, list it in the job\'s "output: {rows: [...]}".'
            )
        return self.rows[step or list(self.rows)[-1]]


def up_to(end: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """The rows or the steps of a result, as far as the one so named."""
    names = list(named)
    return {name: named[name] for name in names[: names.index(end) + 1]} if names else {}


@dataclass(frozen=True)
class Writer:
    """A format. Its function is given by name, and imported when a file needs it."""

    function: str
    """Takes an `Export` and a new path, and returns the shape of what it wrote."""
    options: tuple[str, ...] = ()
    """Those of `ExportOptions` that it follows."""
    uses_model: bool = False
    """Whether it writes what the steps learned beside the rows."""
    writes_earlier_rows: bool = False
    """Whether it writes the kept rows of earlier steps beside the last one's."""
    writes_folder: bool = False
    checker: str = ""
    """Takes a name, a table with no values and any `vector`, and refuses what would not fit."""

    def check(self, name: str, options: ExportOptions, shape: tuple[int, int]) -> None:
        """Refuse rows that could not be written inside the budget, before they are computed."""
        if self.checker:
            table = BandedTable({}, [""] * shape[1], shape[0], lambda start, stop: None)
            resolve(self.checker)(name, table, options.vector)

    def write(self, export: Export, path: Path) -> tuple[int, int]:
        return resolve(self.function)(export, path)


_OF_TABLES = ("what", "step", "dtype")
_TEXT = Writer("csv.writer:write_csv", _OF_TABLES)
WRITERS = {
    ".csv": _TEXT,
    ".tsv": _TEXT,
    ".csv.gz": _TEXT,
    ".tsv.gz": _TEXT,
    ".parquet": Writer(
        "parquet.writer:write_parquet", (*_OF_TABLES, "vector"), checker="parquet.writer:check_file"
    ),
    ".parquet/": Writer(
        "parquet.writer:write_shards",
        (*_OF_TABLES, "vector"),
        writes_folder=True,
        checker="parquet.writer:check_shards",
    ),
    ".npy": Writer("arrays.numpy_writer:write_npy", _OF_TABLES),
    ".h5ad": Writer(
        "arrays.anndata_writer:write_h5ad", ("step",), uses_model=True, writes_earlier_rows=True
    ),
    ".npz": Writer("arrays.numpy_writer:write_npz", ("step",)),
    ".nc": Writer("arrays.netcdf_writer:write_netcdf", ("step",), uses_model=True),
    ".eigenvec": Writer("genotypes.eigenvec:write_eigenvec", ("step",), uses_model=True),
    ".eigenval": Writer("genotypes.eigenvec:write_eigenval", ("step",), uses_model=True),
}
"""By the ending of a name. One with a slash is a folder."""
_PROJECTION = Writer("arrays.numpy_writer:write_projection", ("what", "step"))


def ending_of(name: str) -> str | None:
    """The ending of a name, if it is that of a format which can be written."""
    name = name.lower().replace("\\", "/")
    return next((ending for ending in WRITERS if name.endswith(ending)), None)


def find_writer(name: str, options: ExportOptions) -> Writer:
    """The writer for a name. Refuses the options that it would not follow."""
    if (ending := ending_of(name)) is None:
        raise JobError(f"{name}: end the name with one of {', '.join(WRITERS)}.")
    if options.what == "projection":
        if ending != ".npz" or options.vector or options.dtype:
            raise JobError(
                f"{name}: --what projection writes float64 arrays to an .npz. End the name so, "
                "and give no --vector or --dtype."
            )
        return _PROJECTION
    if options.what not in (None, *TABLES):
        what, known = str(options.what), [*TABLES, "projection", RECONSTRUCTION]
        raise JobError(f'There is no table "{what}" to export. {suggestion(what, known)}')
    if options.what in OF_EVALUATION and options.step is not None:
        raise JobError(f"--what {options.what} is of all the steps together. Leave out --step.")
    if options.dtype not in (None, *DTYPES):
        raise JobError(f'--dtype is one of {", ".join(DTYPES)}, not "{options.dtype}".')
    for option, value in vars(options).items():
        if value is not None and option not in WRITERS[ending].options:
            able = ", ".join(other for other in WRITERS if option in WRITERS[other].options)
            given = f"--what {value}" if option == "what" else f"--{option}"
            raise JobError(f"{name}: {given} is only for {able}. Rename it, or leave that out.")
    return WRITERS[ending]
