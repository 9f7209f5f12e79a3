"""The `input` section of a job, which is also the keywords of `dimpipe.read`."""

import codecs
from contextlib import suppress
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WithJsonSchema,
    WrapValidator,
    field_serializer,
    model_validator,
)

from dimpipe.data.conditions import Where
from dimpipe.params import Count, Location, Natural, PathSection, Section, doc, expecting


def _as_text(value: Any) -> Any:
    """A number as its text, since YAML reads a column named 2020 as a number."""
    return str(value) if isinstance(value, Real) and not isinstance(value, bool) else value


def _listed(value: Any) -> Any:
    """Several values as a list, and a single one as a list of one."""
    several = hasattr(value, "__iter__") and not isinstance(value, str | dict | Section)
    return list(value) if several else [value]


def _known_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("should name an encoding, such as cp1252, latin-1 or utf-16") from None
    return codecs.lookup(name).name


def _or_section(section: type[Section]) -> WrapValidator:
    """Accept a name or a `section`. A faulty mapping gets only the section's errors."""

    def validate(value: Any, handler: Any) -> Any:
        if isinstance(value, dict):
            return section.model_validate(value)
        if not isinstance(value := _as_text(value), str | section):
            raise ValueError("should be a name or a mapping")
        return handler(value)

    return WrapValidator(validate)


def _one_or_several(value: Any, handler: Any) -> Any:
    """Accept a label, or a list of names. A list of one is that label."""
    if isinstance(value, list | tuple):
        names = [_as_text(name) for name in value]
        if len(names) > 1 and all(isinstance(name, str) for name in names):
            if len(set(names)) < len(names):
                raise ValueError("should name each column once")
            return handler(names)
        if len(names) != 1:
            raise ValueError("should be a name, a mapping or several names")
        [value] = names
    return _or_section(LabelFile).func(value, handler)  # type: ignore[call-arg]


Name = Annotated[str, BeforeValidator(_as_text), WithJsonSchema({"type": ["string", "number"]})]


class Span(Section, title="a range of columns", serialize_by_alias=True):
    first: Annotated[Name, Field(alias="from")]
    last: Annotated[Name, Field(alias="to")]


class LabelFile(Section, title="a file of labels"):
    path: Annotated[Location, doc("A table, or a container of arrays.")]
    column: Annotated[Name | None, doc("Its column or array, if there is a choice.")] = None
    id: Annotated[Name | None, doc("Its column of row ids.")] = None


_Selector = Annotated[Name | Span, _or_section(Span)]
Selectors = Annotated[
    list[_Selector], BeforeValidator(_listed, json_schema_input_type=list[_Selector] | _Selector)
]
Label = Annotated[Name | LabelFile, _or_section(LabelFile)]
Names = Annotated[list[Name], BeforeValidator(_listed, json_schema_input_type=list[Name] | Name)]
Targets = Annotated[Name | LabelFile | list[Name], WrapValidator(_one_or_several)]
Paths = Annotated[
    list[Location],
    Field(min_length=1),
    BeforeValidator(_listed, json_schema_input_type=list[str] | str),
]


class Input(PathSection, title="input", serialize_by_alias=True):
    """Where the data is and how to read it."""

    paths: Annotated[
        Paths,
        Field(alias="path"),
        doc("A file, a folder, a glob, a list of those, or example:digits."),
    ]
    array: Annotated[
        Name | Annotated[list[Name], Field(min_length=1)] | None,
        doc("A container's array, a workbook's sheet, or a list column. Several lie side by side."),
    ] = None
    columns: Annotated[
        Selectors | None, doc("The features: names, patterns, positions, ranges or a stored mask.")
    ] = None
    exclude: Annotated[
        Selectors, doc("Columns that are not features, written as for columns.")
    ] = []
    target: Annotated[
        Targets | None, doc("Labels or a response: a column, array or file. pls takes a list too.")
    ] = None
    groups: Annotated[Label | None, doc("Rows of one group share a fold. As for target.")] = None
    id: Annotated[Label | None, doc("The rows' names. As for target.")] = None
    weights: Annotated[Name | None, doc("The column of the rows' weights.")] = None
    keep: Annotated[Names, doc("Columns to write beside the result, as they are.")] = []
    categorical: Annotated[
        Literal["auto"] | Names,
        expecting('"auto" or a list of names'),
        doc("Columns whose levels become features; auto takes text, booleans and dictionaries."),
    ] = []
    max_levels: Annotated[
        Annotated[Count, Field(ge=2)], doc("Past this many, a category's rarest levels are pooled.")
    ] = 50
    where: Annotated[
        Where, doc("Conditions on columns or annotations, which pick rows and columns.")
    ] = {}
    join: Annotated[
        Literal["exact", "inner", "outer"],
        doc("If files differ in their columns: refuse, take those that all have, or take all."),
    ] = "exact"
    transpose: Annotated[bool, doc("Samples are the columns, or the last axis.")] = False
    shape: Annotated[
        dict[str, Count] | None,
        doc("The image that a flat row stands for, slowest axis first: {y: 28, x: 28}."),
    ] = None
    missing_values: Annotated[Names, doc("Codes that stand for no value, such as -99.")] = []
    drop_incomplete_rows: Annotated[
        bool, doc("Leave out rows that lack a feature, their target or their group.")
    ] = False
    encoding: Annotated[str, AfterValidator(_known_encoding), doc("Of a text file.")] = "utf-8"
    separator: Annotated[
        Literal[",", ";", "|", "tab", "space"] | None, doc("Between cells, if not the one found.")
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, doc("The decimal mark. The other may then group thousands.")
    ] = None
    skip_rows: Annotated[
        Natural | list[Count] | None,
        expecting("a count of lines, or a list of their numbers"),
        doc("Lines to pass over above a table's data: how many, or a list of their numbers."),
    ] = None
    skip_footer: Annotated[
        Annotated[Natural, Field(le=10**6)] | None,
        doc("Lines to pass over at the end of a table. Blank ones do not count."),
    ] = None
    header: Annotated[bool | None, doc("Whether a table's first row names its columns.")] = None
    accept_rare_spellings: Annotated[
        bool, doc("Read a rare class that differs from another only in case or spaces as its own.")
    ] = False
    accept_absent_rows: Annotated[
        bool, doc("Read every chunk that a Zarr store lacks as its fill value.")
    ] = False

    @model_validator(mode="before")
    @classmethod
    def _from_paths(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, list) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        handler.resolve_ref_schema(schema)["type"].append("array")
        return schema

    @field_serializer("paths", mode="wrap")
    def _one_path_alone(self, paths: list[str], handler: Any) -> Any:
        return handler(paths)[0] if len(paths) == 1 else handler(paths)

    @property
    def path(self) -> str:
        """The paths in short, for messages."""
        more = len(self.paths) - 1
        return f"{self.paths[0]} and {more:,} more" if more else self.paths[0]

    @property
    def labels(self) -> dict[str, str | LabelFile]:
        """Where to find each label that is asked for, keyed by its field in a Dataset."""
        asked = {"ids": self.id, "target": self.target, "groups": self.groups}
        return {
            label: where for label, where in asked.items() if isinstance(where, str | LabelFile)
        }

    @property
    def label_files(self) -> list[LabelFile]:
        return [where for where in self.labels.values() if isinstance(where, LabelFile)]

    @property
    def targets(self) -> list[str]:
        """The target's columns, if it has several."""
        return self.target if isinstance(self.target, list) else []

    @property
    def missing_numbers(self) -> tuple[float, ...]:
        """The `missing_values` that are numbers."""
        numbers = []
        for code in self.missing_values:
            with suppress(ValueError):
                numbers.append(float(code))
        return tuple(numbers)
