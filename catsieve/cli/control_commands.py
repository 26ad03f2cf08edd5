"""The commands that change what a campaign calculates, while it runs or between runs: pin, veto and retry."""

from typing import Annotated

import typer

import catsieve
from catsieve.cli.options import ConfigArgument, WhereOption
from catsieve.cli.printing import print_note

MAX_LISTED_NAMES = 5

app = typer.Typer()

UndoOption = Annotated[bool, typer.Option("--undo", help="Remove it again.")]


@app.command("pin", epilog="Example: campaign pin config.toml --where dopant=Ni --where facet=111")
def pin_candidates(
    config_path: ConfigArgument,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Candidates or groups.")
    ] = None,
    where: WhereOption = None,
    undo: UndoOption = False,
) -> None:
    """Calculate these next, regardless of the model. The budget still applies."""
    pinned = catsieve.Campaign(config_path).pin(*names or (), where=where, undo=undo)
    _print_affected_names("Unpinned" if undo else "Pinned", pinned, "all of them have been sent already")


@app.command("veto", epilog="Example: campaign veto config.toml --where dopant=Tc")
def veto_candidates(
    config_path: ConfigArgument,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Candidates, groups, or finished clean or stripped slabs."),
    ] = None,
    where: WhereOption = None,
    undo: UndoOption = False,
) -> None:
    """Exclude these: they are not calculated, and their results are neither ranked nor trained on."""
    vetoed = catsieve.Campaign(config_path).veto(*names or (), where=where, undo=undo)
    if undo:
        _print_affected_names("Lifted the veto on", vetoed, "none of them is vetoed")
    else:
        _print_affected_names("Vetoed", vetoed, "all of them have ended without an energy")


@app.command("retry", epilog="Example: campaign retry config.toml && campaign resume config.toml")
def retry_jobs(
    config_path: ConfigArgument,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Default: all failed and implausible jobs."),
    ] = None,
) -> None:
    """Run failed or implausible jobs again; by name, also stopped, anomalous or vetoed ones."""
    retried = catsieve.Campaign(config_path).retry(*names or ())
    _print_affected_names("To be tried again:", retried, "no job has failed")


def _print_affected_names(action: str, names: list[str], reason_if_empty: str) -> None:
    if not names:
        print_note(f"Nothing to do: {reason_if_empty}")
        return
    omitted_count = len(names) - MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    print_note(f"{action} {', '.join(names[:MAX_LISTED_NAMES])}{suffix}")
