"""The vocabulary in which parameters are declared, and the wording of their mistakes.

One declaration serves Python values and YAML text alike: a YAML scalar arrives as a string and
the declared type decides what it means.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from dimpipe.errors import suggestion
from dimpipe.units import MB, parse_size

EXAMPLE = "example:"
ABSOLUTE_PATHS = {"paths": "absolute"}
"""A context for `model_dump` under which paths do not depend on the working directory."""

SECRET_IN_URL = re.compile(r"://([^/]*:[^@]*@|.*\?.*=)|https?://[^/]*@")
NO_SECRETS = (
    "a URL here may not hold a password or a query, since it is shown and recorded. Give "
    "credentials by the store's environment variables or files."
)

KeyPath = tuple[str | int, ...]


class Scalar(str):
    """Text from YAML, with what its type may need to know to interpret it."""

    folder = ""
    """The folder of the YAML file, against which a relative path is resolved."""
    quoted = False


def doc(text: str) -> Any:
    """Describe a parameter, for `dimpipe steps`, the schema and the reference page."""
    return Field(description=text)


def expecting(wanted: str) -> WrapValidator:
    """Give a union of types one plain complaint instead of one for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            for details in error.errors():
                if details["type"] == "worded":
                    raise mistake_at(details["ctx"]["place"], details["ctx"]["message"]) from None
            raise ValueError(f"should be {wanted}") from None

    return WrapValidator(validate)


def _whole(value: Any) -> Any:
    # Left alone, Pydantic would read 1.0 and true as 1.
    if isinstance(value, str) and "." not in value:
        return value
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise ValueError("should be a whole number")


def _has_unit(size: int) -> int:
    if size < MB:
        raise ValueError("should be a size of at least 1MB, with its unit, such as 4GB")
    return size


def is_local(path: str) -> bool:
    return bool(path) and not path.startswith(EXAMPLE) and "://" not in path


def _serialized_path(path: str, info: SerializationInfo) -> str:
    return os.path.realpath(path) if info.context == ABSOLUTE_PATHS and is_local(path) else path


def _resolved_path(value: Any) -> Any:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(path, str) and SECRET_IN_URL.search(path):
        raise mistake_at((), NO_SECRETS)
    if not isinstance(path, str) or not is_local(path):
        return path
    folder, path = getattr(value, "folder", ""), os.path.expanduser(path)
    joined = os.path.join(folder, path)
    # "configs/../results" reads better as "results", unless a link makes them differ.
    short = os.path.normpath(joined)
    return short if os.path.realpath(short) == os.path.realpath(joined) else joined


Location = Annotated[
    str, Field(min_length=1), BeforeValidator(_resolved_path), PlainSerializer(_serialized_path)
]
"""A path. One that was written in a file is relative to that file."""
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[Natural | None, doc("Seeds random draws. By default the job's seed, or 0.")]
Size = Annotated[
    int,
    BeforeValidator(parse_size),
    AfterValidator(_has_unit),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["4GB", "512 MiB"]}),
]


def mistake_at(place: KeyPath, message: str) -> PydanticCustomError:
    """An error with a finished message. `place` is the keys from the validated value to it."""
    return PydanticCustomError("worded", "{message}", {"message": message, "place": place})


class Section(BaseModel):
    """A mapping with a fixed set of keys. Its title names it in messages."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
        validate_default=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value if isinstance(value, dict) else ():
            if key not in valid:
                owner = cls.model_config.get("title") or cls.__name__
                hint = suggestion(str(key), valid)
                raise mistake_at((key,), f'{owner} has no parameter "{key}". {hint}')
        return value


class PathSection(Section):
    """A section that may be written as its path alone."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, declared: Any, handler: Any) -> Any:
        schema = handler(declared)
        handler.resolve_ref_schema(schema)["type"] = ["string", "object"]
        return schema


class Range(Section, title="a range"):
    """Whole numbers, with both ends included."""

    first: Annotated[Natural, Field(alias="from"), doc("The smallest.")]
    last: Annotated[Natural, Field(alias="to"), doc("The largest.")]

    @model_validator(mode="after")
    def _in_order(self) -> "Range":
        if self.first > self.last:
            raise mistake_at((), f"a range cannot run from {self.first} to {self.last}. Swap them.")
        return self


@dataclass(frozen=True)
class Mistake:
    """The first thing wrong with a section, and where in it."""

    place: KeyPath
    message: str

    @classmethod
    def of(cls, error: ValidationError, owner: str = "") -> "Mistake":
        details = error.errors()[0]
        place = details["loc"]
        if details["type"] == "worded":
            context = details["ctx"]
            return cls(place + context["place"], context["message"])
        name = ".".join(part for part in (owner, *place) if part and isinstance(part, str))
        return cls(place, _sentence(name, details))


def _sentence(name: str, details: ErrorDetails) -> str:
    kind, found = details["type"], details["input"]
    if kind == "missing":
        return f'"{name}" is missing. Add it.'
    if kind == "literal_error":
        choices = details["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{name} cannot be {_shown(found)}. {suggestion(str(found), choices)}"
    complaint = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if kind.endswith(("_type", "_parsing")):
        complaint = _PLAIN_WORDS.get(kind.split("_")[0], complaint)
    return f"{name} {complaint}, not {_shown(found)}."


_PLAIN_WORDS = {
    "bool": "should be true or false",
    "int": "should be a whole number",
    "float": "should be a number",
    "string": "should be text",
    "list": "should be a list",
    "model": "should be a mapping of names to values",
    "dict": "should be a mapping of names to values",
}


def _shown(value: Any) -> str:
    if value is None:
        return "empty"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a mapping"
    return f'"{value[:60]}"' if isinstance(value, str) else repr(value)


def split_choice(value: Any, names: list[str], noun: str) -> tuple[str, Any]:
    """The name and parameters of a choice written as `name` or `{name: {parameter: value}}`."""
    if isinstance(value, str):
        value = {value: {}}
    if not isinstance(value, dict) or len(value) != 1:
        example = "name: {parameter: value}"
        raise mistake_at((), f'write each {noun} as "name" or "{example}"; check the indentation.')
    [(name, parameters)] = value.items()
    if name not in names:
        raise mistake_at((name,), f'there is no {noun} "{name}". {suggestion(name, names)}')
    return name, {} if parameters is None else parameters


def validated_choice(name: str, parameters: Any, validate: Callable[[Any], Any]) -> Any:
    """Validate a choice's parameters, keeping the place of a mistake among them."""
    try:
        return validate(parameters)
    except ValidationError as error:
        mistake = Mistake.of(error, name)
        raise mistake_at((name, *mistake.place), mistake.message) from None


class Choice(Section):
    """One of the options of a parameter, with parameters of its own. Its title is its name."""

    name: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.name = cls.model_config.get("title") or cls.__name__

    def as_written(self) -> dict[str, Any]:
        return {self.name: self.model_dump(mode="json", by_alias=True)}


class OneOf:
    """`Annotated[Base, OneOf("noun", *kinds)]` is a choice among these kinds of `Choice`.

    `shorthand` may rewrite a value first, such as a caller's object. `bare` is the JSON type of
    any shorthand that a job may use.
    """

    def __init__(
        self,
        noun: str,
        *kinds: type[Choice],
        shorthand: Callable[[Any], Any] | None = None,
        bare: str = "",
    ) -> None:
        self.noun, self.shorthand, self.bare = noun, shorthand, bare
        self.kinds = {kind.name: kind for kind in kinds}

    def _validate(self, value: Any) -> Choice:
        if self.shorthand and not isinstance(value, Choice):
            value = self.shorthand(value)
        if isinstance(value, Choice):
            return value
        name, parameters = split_choice(value, list(self.kinds), self.noun)
        return validated_choice(name, parameters, self.kinds[name].model_validate)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        written = core_schema.plain_serializer_function_ser_schema(Choice.as_written)
        return core_schema.no_info_plain_validator_function(self._validate, serialization=written)

    def __get_pydantic_json_schema__(self, declared: Any, handler: Any) -> Any:
        schema = choice_schema({name: one.model_json_schema() for name, one in self.kinds.items()})
        return {"anyOf": [*schema["anyOf"], {"type": self.bare}]} if self.bare else schema


def choice_schema(parameters: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The JSON Schema of a choice, from that of each option's parameters."""
    options: list[dict[str, Any]] = [{"enum": list(parameters)}]
    for name, schema in parameters.items():
        properties = {name: schema | {"type": ["object", "null"]}}
        only = {"required": [name], "additionalProperties": False}
        options.append({"type": "object", "properties": properties, **only})
    return {"anyOf": options}


def with_parameter(choice: Any, path: list[str], value: Any) -> dict[str, Any]:
    """A choice with one parameter changed. The path may start with the choice's name or omit it."""
    written = choice.as_written() if isinstance(choice, Choice) else choice
    [(name, parameters)] = ({written: {}} if isinstance(written, str) else written).items()
    if path[0] == name and len(path) > 1:
        path = path[1:]
    return {name: _with_value(parameters, path, value)}


def _with_value(mapping: dict[str, Any] | None, path: list[str], value: Any) -> dict[str, Any]:
    key, *rest = path
    mapping = mapping or {}
    return mapping | {key: _with_value(mapping.get(key), rest, value) if rest else value}
