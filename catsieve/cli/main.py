"""The `campaign` entry point, its error handling, and the commands that create, run and stop a campaign."""

import atexit
import gc
import shlex
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import catsieve
from catsieve.cli import control_commands, external_commands, model_commands, result_commands
from catsieve.cli.options import ConfigArgument, ForceOption, FormatOption, OutputFormat
from catsieve.cli.printing import print_note, print_object
from catsieve.cli.result_display import print_query_result
from catsieve.core.errors import InputError

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
LOG_TABLE_WIDTH = 100  # characters of the final ranking if stdout is a file or a pipe
EXAMPLE_NAMES = ["quickstart", "small-molecules", "mo2c-oxygen", "rh111-biomass"]

app = typer.Typer(
    help="Find the best catalyst surfaces with as few DFT calculations as possible.",
    epilog="Begin with: campaign init quickstart && campaign start quickstart/config.toml",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
)
for command_module in (result_commands, control_commands, external_commands, model_commands):
    app.add_typer(command_module.app)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    atexit.register(_skip_final_collection)
    try:
        app(prog_name="campaign")
    except InputError as error:
        print_note(f"error: {error}")
        sys.exit(EXIT_BAD_INPUT)
    except Exception as error:
        _report_unexpected_error(error)
        sys.exit(EXIT_FAILURE)


@app.command("init", epilog="Example: campaign init quickstart study")
def init_campaign(
    example: Annotated[
        str, typer.Argument(help=f"{', '.join(EXAMPLE_NAMES)}.", autocompletion=lambda: EXAMPLE_NAMES)
    ],
    directory: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Default: the example's name.")
    ] = None,
) -> None:
    """Write an example's commented config.toml and its structures."""
    config_path = catsieve.Campaign.init(example, directory).path
    print_note(f"Wrote {config_path}. Run it with: campaign start {shlex.quote(str(config_path))}")


@app.command("check", epilog="Example: campaign check config.toml")
def check_campaign(config_path: ConfigArgument, output_format: FormatOption = OutputFormat.table) -> None:
    """Check the input and describe the work, without calculating anything."""
    print_object(catsieve.Campaign(config_path).check(), output_format)


@app.command("prerelax", epilog="Example: campaign prerelax config.toml")
def prerelax_candidates(
    config_path: ConfigArgument, output_format: FormatOption = OutputFormat.table
) -> None:
    """Rank the candidates with the potential alone, and spend no DFT. Optional: start does this too."""
    campaign = catsieve.Campaign(config_path)
    _run_and_print_ranking(campaign, campaign.prerelax, output_format, "prerelax")


@app.command("start", epilog="Example: campaign start config.toml")
def start_campaign(config_path: ConfigArgument, output_format: FormatOption = OutputFormat.table) -> None:
    """Run a new campaign, and print its ranking. Never overwrites one."""
    campaign = catsieve.Campaign(config_path)
    _run_and_print_ranking(campaign, campaign.start, output_format)


@app.command("resume", epilog="Example: campaign resume config.toml")
def resume_campaign(config_path: ConfigArgument, output_format: FormatOption = OutputFormat.table) -> None:
    """Continue a campaign, also with a larger budget, another objective or more candidates."""
    campaign = catsieve.Campaign(config_path)
    _run_and_print_ranking(campaign, campaign.resume, output_format)


@app.command("rebuild", epilog="Example: campaign rebuild config.toml")
def rebuild_store(config_path: ConfigArgument) -> None:
    """Rebuild a damaged or missing campaign.sqlite from the job directories. Calculates nothing."""
    for line in catsieve.Campaign(config_path).rebuild():
        print_note(line)


@app.command("stop", epilog="Example: campaign stop config.toml")
def stop_campaign(config_path: ConfigArgument) -> None:
    """Stop the driver. Running calculations continue, and resume collects them."""
    if catsieve.Campaign(config_path).stop():
        print_note(f"No driver is running now. {_format_resume_hint(config_path)}")
    else:
        print_note("The driver is busy, and will exit when it next reads its inbox.")


@app.command("status", epilog="Example: campaign status config.toml --format table")
def show_status(config_path: ConfigArgument, output_format: FormatOption = OutputFormat.json) -> None:
    """Show the counts, whether a driver is alive, and why the campaign stopped."""
    print_object(catsieve.Campaign(config_path).status(), output_format)


@app.command("report", epilog="Example: campaign report config.toml --out report.html")
def write_report(
    config_path: ConfigArgument,
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The HTML file to write.")
    ] = Path("report.html"),
    force: ForceOption = False,
) -> None:
    """Write the results as one HTML page that works offline. The campaign may be running."""
    print_note(f"Wrote {catsieve.Campaign(config_path).report(output_path, force)}")


def _skip_final_collection() -> None:
    """Exclude all objects from the garbage collection at exit, which would only delay it."""
    if "triton" not in sys.modules:  # torch imports it, and it prints each uncollected binding as a leak
        gc.freeze()


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"catsieve {catsieve.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _run_and_print_ranking(
    campaign: catsieve.Campaign,
    run_driver: Callable[..., str],
    output_format: OutputFormat,
    resume_command: str = "resume",
) -> None:
    # These import pydantic and Rich, which --help avoids.
    from catsieve.acquisition.objectives.base import DEFAULT_TOP_COUNT
    from catsieve.cli.progress_display import display_progress

    for signal_number in (
        signal.SIGINT,
        signal.SIGTERM,
    ):  # a shell starts background jobs with SIGINT ignored
        signal.signal(signal_number, signal.default_int_handler)
    try:
        with display_progress(campaign.config.budget) as watch:
            run_driver(watch)
    except KeyboardInterrupt:
        resume_hint = _format_resume_hint(campaign.path, resume_command)
        print_note(f"Interrupted. Running calculations continue. {resume_hint}")
        raise typer.Exit(EXIT_FAILURE) from None
    rows = campaign.query(top=campaign.config.objective.top or DEFAULT_TOP_COUNT)
    print_query_result(campaign, rows, output_format, log_width=LOG_TABLE_WIDTH)
    if resume_command == "resume" and not campaign.status()["states"]["done"]:
        print_note("No candidate has an energy; `campaign query --by candidate` gives each one's reason")


def _format_resume_hint(config_path: Path, command: str = "resume") -> str:
    return f"Continue with: campaign {command} {shlex.quote(str(config_path))}"


def _report_unexpected_error(error: Exception) -> None:
    """Print one line for `error`, and save its traceback to a temporary file."""
    type_prefix = "" if isinstance(error, RuntimeError) else f"{type(error).__name__}: "
    print_note(f"error: {type_prefix}{error}")
    try:
        with tempfile.NamedTemporaryFile("w", prefix="catsieve-error-", suffix=".txt", delete=False) as file:
            traceback.print_exception(error, file=file)
    except OSError:  # the error itself may be a full disk
        traceback.print_exception(error)
    else:
        print_note(f"The traceback is in {file.name}")
