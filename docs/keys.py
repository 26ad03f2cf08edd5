"""Prints keys.md, the config reference, from the schema. `make docs` runs it."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from catsieve.campaigns.config import Config, iter_section_types

HEADER = """# Config keys

Every key of a campaign's [TOML file](config.md), generated from the schema by `make docs`.
Units are eV and Å.
"""


def list_choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in list_choices(argument)]


def format_default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, (), [], {}) or isinstance(value, BaseModel | Path):
        return ""
    return f"`{json.dumps(value)}`"


def iter_tables(section, path, listed_sections):
    """Yield the table of `section`, then those of its subsections. Each class is listed once."""
    source = section.model_fields.get("source")
    title = f"`[{path}]`" if path else "Top level"
    if source:
        title += " from your own source" if source.is_required() else f" from {source.default}"
    if section in listed_sections:
        yield f"## {title}\n\nThe keys of `[{listed_sections[section]}]`.\n"
        return
    listed_sections[section] = path
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    subsections = []
    for key, field in section.model_fields.items():
        if section_types := list(dict.fromkeys(iter_section_types(field.annotation))):
            dotted_path = f"{path}.{key}" + (".ELEMENT" if get_origin(field.annotation) is dict else "")
            subsections += [(section_type, dotted_path.lstrip(".")) for section_type in section_types]
            continue
        assert field.description, f"{path}.{key} has no description"
        choices = ", ".join(f"`{json.dumps(choice)}`" for choice in list_choices(field.annotation))
        meaning = f"{field.description}: {choices}" if "," in choices else field.description
        default = "" if (path, key) == ("", "directory") else format_default(field)
        rows.append(f"| `{key}` | {default} | {meaning.replace('|', '&#124;')} |")
    yield "\n".join([f"## {title}\n", *rows, ""])
    for section_type, name in subsections:
        yield from iter_tables(section_type, name, listed_sections)


if __name__ == "__main__":
    print(HEADER, *iter_tables(Config, "", {}), sep="\n", end="")
