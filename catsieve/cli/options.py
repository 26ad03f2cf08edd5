"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class OutputFormat(StrEnum):
    """The values of `--format`."""

    table = "table"
    csv = "csv"
    json = "json"


ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="The campaign's TOML file.")]
FormatOption = Annotated[
    OutputFormat, typer.Option("--format", case_sensitive=False, help="How to print the result.")
]
ForceOption = Annotated[
    bool,
    typer.Option("--force", help="Replace a file that catsieve did not write, or that has changed since."),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="CONDITION",
        help="Such as dopant=Ni or, in quotes, 'energy<-1.5'. Can be repeated.",
    ),
]
