"""The human-readable output of `campaign query` and `campaign explain`."""

import math
import shutil
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from catsieve.cli.options import OutputFormat
from catsieve.cli.printing import escape_control_characters, print_note, print_rows, print_table

if TYPE_CHECKING:
    from pandas import DataFrame

    from catsieve import Campaign
    from catsieve.acquisition.objectives.base import Objective

MAX_LISTED_REACTIONS = 5
MAX_PARAGRAPH_WIDTH = 100
START_COLUMNS = ("site", "dopant_shell")  # each has a `final_` counterpart
SECONDARY_COLUMNS = [
    *("state", "estimated_energy", "potential_energy", "final_site", "shift", "confidence"),
    *("final_dopant_shell", "settled", "smiles", "cheap_energy", "reason", "search", "pinned"),
]
LOWEST_PRIORITY_COLUMNS = ("group", "surface", "priority", "why")


def print_query_result(
    campaign: Campaign,
    rows: DataFrame,
    output_format: OutputFormat,
    requested_columns: Sequence[str] = (),
    log_width: float = math.inf,
) -> None:
    """Print a query's rows to stdout, and their reference reactions and caveats to stderr.

    Args:
        campaign: The queried campaign.
        rows: The result of `Campaign.query`.
        output_format: The format of the rows.
        requested_columns: The columns that the query sorts or filters by. A narrow table keeps them.
        log_width: A table's maximum width in characters if stdout is not a terminal.
    """
    from catsieve.acquisition.objectives import create_objective  # imports NumPy, which --help avoids

    objective = create_objective(campaign.config.objective)
    if "group" in rows:
        _print_reference_reactions(campaign.reactions(), rows)
        _print_missing_value_notes(objective, rows)
        for column in START_COLUMNS:
            if column in requested_columns and rows[f"final_{column}"].notna().any():
                print_note(
                    f"`{column}` describes the start;"
                    f" filter on `final_{column}` for where the adsorbate ended"
                )
                requested_columns = [*requested_columns, f"final_{column}"]
    else:
        print_note("Energies in eV: the products' less the reactant's, each adsorbed alone")
    matching_count = rows.attrs["matching"]
    if matching_count > len(rows):
        print_note(f"The first {len(rows)} of {matching_count} rows; `campaign query --all` gives them all")
    if output_format == OutputFormat.table and "pinned" in rows and not rows["pinned"].any():
        rows = rows.drop(columns="pinned")
    print_rows(rows, output_format, _rank_columns(objective, rows, requested_columns), log_width)


def print_explanation(fields: dict[str, Any]) -> None:
    """Print `fields`, the result of `Campaign.explain`, as text."""
    summary = [fields["state"]]
    if fields["energy"] is not None:
        summary.append(f"{fields['energy']:.3f} eV calculated")
    elif fields["estimated_energy"] is not None:
        summary.append(f"{fields['estimated_energy']:.3f} ± {fields['estimated_sigma']:.3f} eV if relaxed")
    elif fields["predicted"] is not None:
        summary.append(f"{fields['predicted']:.3f} ± {fields['sigma']:.3f} eV predicted")
    if fields["rank"]:
        summary.append(f"rank {fields['rank']} among candidates")
    print(escape_control_characters(f"{fields['name']}: {', '.join(summary)}"))
    _print_paragraph(fields["explanation"] + (f" Notes: {fields['notes']}." if fields["notes"] else ""))
    _print_records(
        "Nearest calculated candidates, by distance in the model's features:", fields["neighbours"]
    )
    _print_records("Atoms that the prediction depends on most, with Å from the adsorbate:", fields["atoms"])

    if fields["reference_reaction"] is None:
        _print_paragraph(
            "No job directories: energies are read from the replayed table, on its own reference."
        )
        return
    _print_paragraph(f"Jobs for {fields['reference_reaction']}:")
    for job in fields["jobs"]:  # not a table, which would wrap the paths that users copy
        energy = "" if job["total_energy"] is None else f", {job['total_energy']:.4f} eV"
        if job["estimated_total_energy"] is not None:
            energy = f", about {job['estimated_total_energy']:.4f} eV when relaxed"
        usage = "" if job["coefficient"] else ", not used"
        print(escape_control_characters(f"  {job['role']} {job['name']}: {job['state']}{energy}{usage}"))
        if job["folder"]:
            print(escape_control_characters(f"    {job['folder']}"))
    if fields["arithmetic"]:
        print(f"\nEnergy = {fields['arithmetic']}")


def _print_paragraph(text: str) -> None:
    width = min(shutil.get_terminal_size().columns, MAX_PARAGRAPH_WIDTH)
    print()
    print(
        textwrap.fill(escape_control_characters(text), width, break_long_words=False, break_on_hyphens=False)
    )


def _print_records(title: str, records: list[dict[str, Any]]) -> None:
    if records:
        _print_paragraph(title)
        print_table([list(records[0]), *(list(record.values()) for record in records)])


def _print_reference_reactions(equation_by_adsorbate: dict[str, str], rows: DataFrame) -> None:
    from catsieve.campaigns.exports.frames import REPLAY_REFERENCE_LABEL  # imports pandas

    adsorbates = rows["adsorbate"].unique() if "adsorbate" in rows else ()
    equations = [equation_by_adsorbate[name] for name in adsorbates if name in equation_by_adsorbate]
    equations = equations or list(equation_by_adsorbate.values())
    for equation in equations[:MAX_LISTED_REACTIONS] or [REPLAY_REFERENCE_LABEL]:
        print_note(f"Energies in eV, for {equation}")
    omitted_count = len(equations) - MAX_LISTED_REACTIONS
    if omitted_count > 0:
        print_note(f"and likewise for {omitted_count} more adsorbates; `campaign status` lists them")


def _print_missing_value_notes(objective: Objective, rows: DataFrame) -> None:
    """Explain why a rank, or a calculated shift or descriptor, is missing."""
    if objective.rank_condition and len(rows) and rows["rank"].isna().any():
        subject = "Rows without a rank are not" if rows["rank"].count() else "None of these rows is"
        print_note(f"{subject} {objective.rank_condition}")
    if rows["predicted"].count() and not rows["energy"].count():
        print_note("None of these rows has a calculated `energy`: they are ranked by `predicted`")
    if "name" in rows:  # only groups have these columns
        return
    column = objective.config.derived_column or "shift"
    has_estimates = rows[[f"predicted_{column}", "energy"]].notna().all(axis=1)
    if (rows[column].isna() & has_estimates).any():
        print_note(
            f"`{column}` is empty until all the minima that it compares are settled; see `predicted_{column}`"
        )


def _rank_columns(objective: Objective, rows: DataFrame, requested_columns: Sequence[str]) -> list[str]:
    """Return column names in the order in which a narrow table keeps them."""
    if "group" not in rows:  # reaction steps
        return ["reaction", "energy", "predicted", "sigma", *requested_columns, "bond", "surface"]
    columns = ["name" if "name" in rows else "group", "rank"]
    derived_column = objective.config.derived_column
    if "name" not in rows and derived_column:
        columns += [derived_column, f"predicted_{derived_column}", f"{derived_column}_sigma"]
    columns += ["energy", "predicted", "sigma", *requested_columns]
    if objective.requires_all_minima:
        columns += ["confidence", "improved", "smiles"]
    columns += SECONDARY_COLUMNS
    return columns + [column for column in rows.columns if column not in LOWEST_PRIORITY_COLUMNS]
