"""The commands for calculations that run outside catsieve: inspect, add and suggest."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import catsieve
from catsieve.cli.options import ConfigArgument, FormatOption, OutputFormat
from catsieve.cli.printing import print_log_notes, print_note, print_rows

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()

RunPathsArgument = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...",
        help="VASP directories, pw.x or GPAW output, ASE databases, trajectories or extxyz,"
        " or directories of them.",
    ),
]


@app.command("inspect", epilog="Example: campaign inspect old-runs --format csv")
def inspect_runs(paths: RunPathsArgument, output_format: FormatOption = OutputFormat.table) -> None:
    """Show whether each DFT run converged, and its energy if it did. Needs no config."""
    print_rows(catsieve.inspect(paths), output_format)


@app.command("add", epilog="Example: campaign add config.toml old-runs results.db")
def add_runs(
    config_path: ConfigArgument,
    paths: RunPathsArgument,
    same_settings: Annotated[
        bool,
        typer.Option("--same-settings", help="The settings that the files do not record are the campaign's."),
    ] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Import external calculations: as results if they match the campaign, or else as training data."""
    rows = catsieve.Campaign(config_path).add(paths, same_settings)
    _print_rows_with_notes(rows, output_format)
    print_note(
        ", ".join(f"{category}: {count}" for category, count in rows["taken_as"].value_counts().items())
    )
    unconfirmed_count = rows["reason"].astype(str).str.contains("--same-settings").sum()
    if unconfirmed_count:
        print_note(
            f"{unconfirmed_count} runs are the campaign's own structures,"
            " but are not ranked without --same-settings"
        )


@app.command("suggest", epilog="Example: campaign suggest config.toml --count 10 --out next")
def suggest_jobs(
    config_path: ConfigArgument,
    count: Annotated[
        int | None,
        typer.Option(
            "--count",
            "--top",
            "-n",
            min=1,
            help="The number of pending candidates. Default: acquisition.batch.",
        ),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="Where to write. Default: suggested/ in the campaign's directory."
        ),
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Write the next batch as job directories, without running it. `add` imports their results."""
    with print_log_notes():  # pre-relaxing a pool takes minutes
        rows = catsieve.Campaign(config_path).suggest(count, output_directory)
    _print_rows_with_notes(rows, output_format, ["name", "role", "task"])


def _print_rows_with_notes(
    rows: pd.DataFrame, output_format: OutputFormat, priority_columns: Sequence[str] = ()
) -> None:
    print_rows(rows, output_format, priority_columns)
    for message in rows.attrs["notes"]:
        print_note(message)
