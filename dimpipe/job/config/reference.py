"""The JSON Schema of a job and the reference to its steps, both made from their declarations."""

import inspect
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dimpipe.errors import JobError, suggestion
from dimpipe.job.config.job import Job
from dimpipe.params import choice_schema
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
    for name, choice in zip(steps, choices["anyOf"][1:], strict=True):
        if step_class(name).shorthand:
            choice["properties"][name]["type"] += ["string", "array"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


@dataclass(frozen=True)
class Parameter:
    """A parameter, or one of its `choices` that has parameters of its own, such as a learner."""

    name: str
    default: str
    meaning: str
    values: tuple[str, ...] = ()
    choices: tuple["Parameter", ...] = ()
    parameters: tuple["Parameter", ...] = ()

    @property
    def meaning_with_values(self) -> str:
        among = f" One of {', '.join(self.values)}." if len(self.values) > 1 else ""
        return self.meaning + among


def _parameters(section: dict[str, Any]) -> tuple[Parameter, ...]:
    described = []
    for name, schema in section.get("properties", {}).items():
        default = schema.get("default", "required")
        shown = default if isinstance(default, str) else json.dumps(default)
        options = list(_options(schema))
        values = tuple(str(value) for option in options for value in option.get("enum", []))
        choices = tuple(
            _choice(value, option["properties"][value])
            for option in options
            for value in option.get("required", [])
            if value in values
        )
        described.append(Parameter(name, shown, schema["description"], values, choices))
    return tuple(described)


def _choice(name: str, section: dict[str, Any]) -> Parameter:
    meaning = " ".join(section["description"].split())
    return Parameter(name, "", meaning, parameters=_parameters(section))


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
        lines += [*_addressed(_parameters(kind.parameters().model_json_schema())), ""]
    return "\n".join(lines).rstrip()


def _addressed(parameters: tuple[Parameter, ...], prefix: str = "") -> Iterator[str]:
    """Each parameter, and those nested in its choices, under its `--set` address."""
    for one in parameters:
        yield f"  {prefix}{one.name}: {one.default}".rstrip(": ")
        yield textwrap.indent(textwrap.fill(one.meaning_with_values, _WIDTH - 6), " " * 6)
        yield from _addressed(one.choices + one.parameters, f"{prefix}{one.name}.")


def steps_as_markdown() -> str:
    """The reference page, which describes what several steps share only at the first of them."""
    lines = ["# Steps", "", "Written by `dimpipe steps --markdown` from the steps' declarations."]
    first_step: dict[object, str] = {}
    for name in STEPS:
        kind = step_class(name)
        lines += ["", f"## {name}", "", inspect.cleandoc(kind.__doc__)]
        lines.append(f"In Python: `{kind.__name__}`.")
        rows, tables, shared = [], [], defaultdict(list)
        for one in _parameters(kind.parameters().model_json_schema()):
            if (earlier := first_step.setdefault(one, name)) != name:
                shared[earlier].append(f"`{one.name}`")
                continue
            meaning = one.meaning if one.choices else one.meaning_with_values
            rows.append(f"| `{one.name}` | `{one.default}` | {meaning} |")
            if one.choices and (earlier := first_step.setdefault(one.choices, name)) != name:
                shared[earlier].append(f"the choices of `{one.name}`")
            elif one.choices:
                tables += ["", f"| `{one.name}` | Meaning |", "|---|---|", *_choice_rows(one)]
        if rows:
            lines += ["", "| Parameter | Default | Meaning |", "|---|---|---|", *rows]
        if shared:
            lines.append("")
        lines += [f"As for [`{step}`](#{step}): {', '.join(its)}." for step, its in shared.items()]
        lines += tables
    return "\n".join(lines)


def _choice_rows(parameter: Parameter) -> Iterator[str]:
    first_choice: dict[Parameter, str] = {}
    for choice in parameter.choices:
        parts = [choice.meaning]
        for one in choice.parameters:
            earlier = first_choice.setdefault(one, choice.name)
            if earlier == choice.name:
                parts.append(f"`{one.name}` (`{one.default}`): {one.meaning_with_values}")
            else:
                parts.append(f"`{one.name}`: As for `{earlier}`.")
        yield f"| `{choice.name}` | {'<br> '.join(parts)} |"
