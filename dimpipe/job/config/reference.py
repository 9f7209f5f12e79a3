"""The JSON Schema of a job and the reference to its steps, both made from their declarations."""

import inspect
import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dimpipe.errors import JobError, suggestion
from dimpipe.job.cluster.config import CLUSTERS
from dimpipe.job.config.job import Job
from dimpipe.params import Section, choice_schema
from dimpipe.registry import STEPS, step_class

_WIDTH = 100


def job_schema() -> dict[str, Any]:
    schema = Job.model_json_schema()
    steps = {name: step_class(name).parameters().model_json_schema() for name in STEPS}
    for parameters in steps.values():
        schema["$defs"] |= parameters.pop("$defs", {})
    schema["properties"]["steps"]["items"] = choices = choice_schema(steps)
    schema["properties"]["compare"]["additionalProperties"] = {"$ref": "#/properties/steps"}
    schema["anyOf"] = [{"required": ["steps"]}, {"required": ["compare"]}]
    clusters = {kind: section.model_json_schema() for kind, section in CLUSTERS.items()}
    schema["properties"]["cluster"] |= choice_schema(clusters)
    schema["properties"]["cluster"]["anyOf"].append({"type": "null"})
    for name, choice in zip(steps, choices["anyOf"][1:], strict=True):
        if step_class(name).shorthand:
            choice["properties"][name]["type"] += ["string", "array"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


@dataclass(frozen=True)
class Parameter:
    name: str
    default: str
    meaning: str


def parameters_of(section: type[Section]) -> list[Parameter]:
    """Every parameter of a section, and those nested in its choices, by `--set` address."""
    return _parameters(section.model_json_schema(), "")


def _parameters(section: dict[str, Any], prefix: str) -> list[Parameter]:
    described = []
    for name, schema in section.get("properties", {}).items():
        default = schema.get("default", "required")
        shown = default if isinstance(default, str) else json.dumps(default)
        options = list(_options(schema))
        choices = [str(choice) for option in options for choice in option.get("enum", [])]
        among = f" One of {', '.join(choices)}." if len(choices) > 1 else ""
        described.append(Parameter(prefix + name, shown, schema["description"] + among))
        for option in options:
            for choice in set(option.get("required", [])) & set(choices):
                inner, address = option["properties"][choice], f"{prefix}{name}.{choice}"
                described.append(Parameter(address, "", " ".join(inner["description"].split())))
                described += _parameters(inner, f"{address}.")
    return described


def _options(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield schema
    for option in schema.get("anyOf", []):
        yield from _options(option)


def steps_as_text(names: list[str]) -> str:
    lines = []
    for name in names or STEPS:
        if name not in STEPS:
            raise JobError(f'There is no step "{name}". {suggestion(name, STEPS)}')
        kind = step_class(name)
        lines += [name, textwrap.indent(inspect.cleandoc(kind.__doc__), "  "), ""]
        for parameter in parameters_of(kind.parameters()):
            lines.append(f"  {parameter.name}: {parameter.default}".rstrip(": "))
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
            for one in parameters:
                default = f"`{one.default}`" if one.default else ""
                lines.append(f"| `{one.name}` | {default} | {one.meaning} |")
    return "\n".join(lines)
