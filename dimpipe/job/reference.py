"""The JSON Schema of a job and the reference to its steps, both made from their declarations."""

import inspect
import json
import textwrap
from dataclasses import dataclass
from typing import Any

from dimpipe.catalog import STEPS, step_class
from dimpipe.declare import Section
from dimpipe.errors import JobError, suggestion
from dimpipe.job.config import Job

_WIDTH = 100


def job_schema() -> dict[str, Any]:
    schema = Job.model_json_schema()
    choices: list[dict[str, Any]] = [{"enum": list(STEPS)}]
    for name in STEPS:
        parameters = step_class(name).parameters().model_json_schema()
        schema["$defs"] |= parameters.pop("$defs", {})
        parameters["type"] = ["object", "null"]
        choice = {"properties": {name: parameters}, "additionalProperties": False}
        choices.append({"type": "object", "required": [name], **choice})
    schema["properties"]["steps"]["items"] = {"anyOf": choices}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


@dataclass(frozen=True)
class Parameter:
    name: str
    default: str
    meaning: str


def parameters_of(section: type[Section]) -> list[Parameter]:
    described = []
    for name, schema in section.model_json_schema().get("properties", {}).items():
        default = schema.get("default", "required")
        shown = default if isinstance(default, str) else json.dumps(default)
        options = [schema, *schema.get("anyOf", [])]
        choices = [str(choice) for option in options for choice in option.get("enum", [])]
        among = f" One of {', '.join(choices)}." if choices else ""
        described.append(Parameter(name, shown, schema["description"] + among))
    return described


def steps_as_text(names: list[str]) -> str:
    lines = []
    for name in names or STEPS:
        if name not in STEPS:
            raise JobError(f'There is no step "{name}". {suggestion(name, STEPS)}')
        kind = step_class(name)
        lines += [name, textwrap.indent(inspect.cleandoc(kind.__doc__), "  "), ""]
        for parameter in parameters_of(kind.parameters()):
            lines.append(f"  {parameter.name}: {parameter.default}")
            lines.append(textwrap.indent(textwrap.fill(parameter.meaning, _WIDTH - 6), " " * 6))
        lines.append("")
    return "\n".join(lines).rstrip()


def steps_as_markdown() -> str:
    lines = ["# Steps", "", "Written by `dimpipe steps --markdown` from the steps' declarations."]
    for name in STEPS:
        kind = step_class(name)
        lines += ["", f"## {name}", "", inspect.cleandoc(kind.__doc__), ""]
        lines.append(f"In Python: `dimpipe.{kind.__name__}`.")
        if parameters := parameters_of(kind.parameters()):
            lines += ["", "| Parameter | Default | Meaning |", "|---|---|---|"]
            lines += [f"| `{one.name}` | `{one.default}` | {one.meaning} |" for one in parameters]
    return "\n".join(lines)
