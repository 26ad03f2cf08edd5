"""The commands that read a campaign's results, also while it runs: query, explain and export."""

from enum import StrEnum
from typing import Annotated

import typer

import catsieve
from catsieve.cli.options import ConfigArgument, ForceOption, FormatOption, OutputFormat, WhereOption
from catsieve.cli.printing import print_log_notes, print_object
from catsieve.cli.result_display import print_explanation, print_query_result

app = typer.Typer()

RowUnit = StrEnum("RowUnit", ["candidate", "group", "step"])
SortKey = StrEnum(
    "SortKey", "rank uncertainty priority energy order potential_energy estimated_energy force_calls"
)
ExportFormat = StrEnum("ExportFormat", ["csv", "json", "extxyz", "db", "poscar", "cif", "graphml"])

ByOption = Annotated[
    RowUnit | None, typer.Option(help="Default: what the objective ranks; with --state, candidate.")
]
SortOption = Annotated[
    SortKey,
    typer.Option(
        metavar="KEY",
        help="rank (the objective's best first); lowest first: energy, potential_energy, estimated_energy,"
        " order; highest first: uncertainty, priority, force_calls.",
    ),
]
StateOption = Annotated[
    str | None, typer.Option(help="Only candidates in this state, such as open, estimated or done.")
]


@app.command(
    "query", epilog="Example: campaign query config.toml --by group --where dopant=Ni --where 'shift>0.1'"
)
def query_campaign(
    config_path: ConfigArgument,
    by: ByOption = None,
    sort: SortOption = SortKey.rank,
    state: StateOption = None,
    where: WhereOption = None,
    top: Annotated[int, typer.Option(min=1, help="The number of rows.")] = 20,
    all_rows: Annotated[bool, typer.Option("--all", help="Every row.")] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """List candidates, groups or reaction steps, with calculated and predicted energies in eV."""
    from catsieve.campaigns.queries.query import parse_conditions  # imports pandas, which --help avoids

    campaign = catsieve.Campaign(config_path)
    with print_log_notes():
        rows = campaign.query(by and by.value, sort.value, state, where, None if all_rows else top)
    requested_columns = [sort.value, *(condition.key for condition in parse_conditions(where))]
    print_query_result(campaign, rows, output_format, requested_columns)


@app.command("explain", epilog="Example: campaign explain config.toml Mo2C_101_t2_Ni@Mo1_O_bridge3")
def explain_candidate(
    config_path: ConfigArgument,
    name: Annotated[str, typer.Argument(help="A candidate, or a group for its best.")],
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show why a candidate was or was not picked, similar candidates, and the jobs behind its energy."""
    with print_log_notes():
        fields = catsieve.Campaign(config_path).explain(name)
    if output_format == OutputFormat.table:
        print_explanation(fields)
    else:
        print_object(fields, output_format)


@app.command(
    "export",
    epilog="Example: campaign export config.toml --state open --sort uncertainty --top 10 --out picks/"
    "\n\nThat writes the ten least certain candidates as POSCARs.",
)
def export_results(
    config_path: ConfigArgument,
    output_path: Annotated[
        str,
        typer.Option(
            "--out", metavar="PATH", help="A .csv, .json, .extxyz or .db file, or a directory (of POSCARs)."
        ),
    ],
    by: ByOption = None,
    sort: SortOption = SortKey.rank,
    state: StateOption = None,
    where: WhereOption = None,
    top: Annotated[int | None, typer.Option(min=1, help="The number of rows. Default: all.")] = None,
    all_rows: Annotated[bool, typer.Option("--all", help="Every row, which is the default.")] = False,
    export_format: Annotated[
        ExportFormat | None,
        typer.Option("--format", case_sensitive=False, help="Default: inferred from --out."),
    ] = None,
    start: Annotated[bool, typer.Option("--start", help="Starting geometries, even where relaxed.")] = False,
    prerelaxed: Annotated[
        bool, typer.Option("--prerelaxed", help="The potential's geometries, instead of DFT's.")
    ] = False,
    trajectories: Annotated[
        bool, typer.Option("--trajectories", help="Every DFT step's energy and forces, as extxyz or db.")
    ] = False,
    force: ForceOption = False,
) -> None:
    """Write a query's rows or structures: CSV, JSON, extxyz, an ASE database, POSCARs, CIFs or GraphML."""
    campaign = catsieve.Campaign(config_path)
    with print_log_notes():
        campaign.export(
            output_path,
            by=by and by.value,
            sort=sort.value,
            state=state,
            where=where,
            top=None if all_rows else top,
            format=export_format and export_format.value,
            start=start,
            force=force,
            prerelaxed=prerelaxed,
            trajectories=trajectories,
        )
