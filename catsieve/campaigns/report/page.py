"""Writing the report as one HTML file, with its scripts, styles and data embedded."""

import base64
import hashlib
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from catsieve.campaigns.config import Config
from catsieve.campaigns.exports.destination import stage_output
from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import ReportSection
from catsieve.campaigns.report.data_grid import build_data_grid_section
from catsieve.campaigns.report.dopants import build_dopant_section
from catsieve.campaigns.report.feature_map import build_feature_map_section
from catsieve.campaigns.report.methods import build_methods_section
from catsieve.campaigns.report.model_quality import build_quality_section
from catsieve.campaigns.report.molecules import build_molecule_section
from catsieve.campaigns.report.potential import build_potential_section
from catsieve.campaigns.report.progress import build_progress_section
from catsieve.campaigns.report.reactions import build_reaction_section
from catsieve.campaigns.report.report_data import ReportData, open_report_data
from catsieve.campaigns.report.structure_view import build_structure_section
from catsieve.campaigns.report.summary import build_summary_section
from catsieve.core.errors import InputError

SCRIPT_FILES = ["common.js", "feature_map.js", "structure_view.js", "data_grid.js", "page.js"]
MAX_TITLE_ADSORBATE_COUNT = 3


def write_report(config: Config, output_path: Path, force: bool = False) -> Path:
    """Write the report of a campaign, which may be running, and return its path.

    Args:
        config: The campaign's config.
        output_path: An .html file. An earlier report there is replaced atomically.
        force: Whether to replace a file that catsieve did not write.

    Raises:
        InputError: `output_path` is not an HTML file, or cannot or may not be written.
    """
    output_path = output_path.expanduser()
    if output_path.suffix.lower() not in (".html", ".htm") or output_path.is_dir():
        raise InputError(f"--out: {output_path} is not an HTML file; name one such as report.html")
    with open_report_data(config) as data:
        page = render_page(_format_title(data), build_sections(data))
    with stage_output(output_path, "html", force) as temporary_path:
        temporary_path.write_bytes(page.encode(errors="replace"))
    return output_path


def build_sections(data: ReportData) -> list[ReportSection]:
    """Return the non-empty sections for the campaign in `data`, in page order."""
    feature_map = build_feature_map_section(data)
    figure_methods = []
    if feature_map:
        figure_methods.append("t-SNE")
    if len(data.steps):
        figure_methods.append("Mol2Vec")
    sections = [
        build_summary_section(data),
        build_progress_section(data),
        build_molecule_section(data),
        build_reaction_section(data),
        build_dopant_section(data),
        build_potential_section(data),
        build_quality_section(data),
        feature_map,
        build_structure_section(data),
        build_data_grid_section(data),
        build_methods_section(data, figure_methods),
    ]
    return [section for section in sections if section]


def render_page(title: str, sections: list[ReportSection]) -> str:
    """Return the HTML of a page with `title` and `sections`."""
    assets = files(__package__).joinpath("assets")
    page_script = "\n".join(assets.joinpath(name).read_text("utf-8") for name in SCRIPT_FILES)
    scripts = [get_plotlyjs(), page_script]
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        timestamp=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        plot_template=plots.TEMPLATE,
        style=Markup(assets.joinpath("page.css").read_text("utf-8")),
        scripts=map(Markup, scripts),
        # The content security policy allows only these scripts, whatever a user's text contains.
        digests=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _format_title(data: ReportData) -> str:
    adsorbates = data.pool.table["adsorbate"].unique()
    surfaces = data.pool.table["surface"].unique()
    if not len(adsorbates):
        return "Campaign report"
    is_listed = len(adsorbates) <= MAX_TITLE_ADSORBATE_COUNT
    adsorbate_text = ", ".join(adsorbates) if is_listed else f"{len(adsorbates):,} adsorbates"
    surface_text = surfaces[0] if len(surfaces) == 1 else f"{len(surfaces):,} surfaces"
    return f"{adsorbate_text} on {surface_text}"
