"""The report's methods section: versions, settings, job counts and citations."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from catsieve import __version__
from catsieve.campaigns.report.blocks import ReportSection, Table, format_count
from catsieve.campaigns.report.report_data import ReportData
from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB, GAS, JOB_KINDS, SEARCH
from catsieve.potentials.model_files import TENSORNET_NAME
from catsieve.potentials.sources import MATPES_CITATION, TENSORNET_CITATION

PAPERS = {
    "Screening doped sites": "Doan, Li, Ward, Zhou, Curtiss and Assary, Digital Discovery (2023), "
    "doi:10.1039/d2dd00088a",
    "Search and energy window": "Chang and Medford, J. Phys. Chem. C 125, 18210 (2021)",
    "Minima hopping": "Goedecker, J. Chem. Phys. 120, 9911 (2004), doi:10.1063/1.1724816",
    "Minima hopping of adsorbates": "Peterson, Top. Catal. 57, 40 (2014), doi:10.1007/s11244-013-0161-8",
    "VASP": "Kresse and Furthmüller, Phys. Rev. B 54, 11169 (1996), doi:10.1103/PhysRevB.54.11169",
    "Quantum ESPRESSO": "Giannozzi et al., J. Phys.: Condens. Matter 29, 465901 (2017), "
    "doi:10.1088/1361-648X/aa8f79",
    "GPAW": "Mortensen et al., J. Chem. Phys. 160, 092503 (2024), doi:10.1063/5.0182685",
    "PBE": "Perdew, Burke and Ernzerhof, Phys. Rev. Lett. 77, 3865 (1996), doi:10.1103/PhysRevLett.77.3865",
    "GFN1-xTB": "Grimme, Bannwarth and Shushkov, J. Chem. Theory Comput. 13, 1989 (2017), "
    "doi:10.1021/acs.jctc.7b00118",
    "GFN2-xTB": "Bannwarth, Ehlert and Grimme, J. Chem. Theory Comput. 15, 1652 (2019), "
    "doi:10.1021/acs.jctc.8b01176",
    "DFTB+": "Hourahine et al., J. Chem. Phys. 152, 124101 (2020), doi:10.1063/1.5143190",
    "CHGNet": "Deng et al., Nat. Mach. Intell. (2023), doi:10.1038/s42256-023-00716-3",
    "EMT": "Jacobsen, Stoltze and Nørskov, Surf. Sci. 366, 394 (1996)",
    "ASE": "Larsen et al., J. Phys.: Condens. Matter 29, 273002 (2017), doi:10.1088/1361-648X/aa680e",
    "Mol2Vec": "Jaeger, Fulle and Turk, J. Chem. Inf. Model. 58, 27 (2018), doi:10.1021/acs.jcim.7b00616",
    "GPyTorch": "Gardner, Pleiss, Bindel, Weinberger and Wilson, Adv. Neural Inf. Process. Syst. (2018)",
    "BoTorch": "Balandat et al., Adv. Neural Inf. Process. Syst. 33 (2020), arXiv:1910.06403",
    "t-SNE": "van der Maaten and Hinton, J. Mach. Learn. Res. 9, 2579 (2008)",
}
PAPERS_BY_CHOICE = {
    "doped-sites": ["Screening doped sites"],
    "lcg-mpnn": ["Screening doped sites"],
    "minima-hopping": [
        "Search and energy window",
        "Minima hopping",
        "Minima hopping of adsorbates",
    ],
    **{f"mol2vec-{fit}": ["Search and energy window", "Mol2Vec"] for fit in ("ols", "lda", "pls")},
    "espresso": ["Quantum ESPRESSO"],
    **{f"gp-{kind}": ["GPyTorch"] for kind in ("mpnn", "hybrid", "smiles", "potential")},
}
CITED_CONFIG_KEYS = [
    "candidates.source",
    "candidates.search.calculator",
    "potential.model",
    "simulator.code",
    "simulator.calculator",
]
# A report is shared with others, so it omits accounts, addresses, commands, environments and paths.
PRIVATE_KEYS = {"cluster", "simulator", "directory", "command", "modules", "options", "device"}
BOOKKEEPING_KEYS = {"explicit_keys", "crystal", "file_fingerprints", "default_cutoffs"}
JOB_KIND_LABELS = {
    SEARCH: "Searches",
    BULK: "Crystals",
    GAS: "Gas molecules",
    CLEAN_SLAB: "Clean slabs",
    ADSORBED: "Adsorbed slabs",
}
JOB_STATES = ["done", "paused", "anomalous", "failed", "stopped", "running"]


def build_methods_section(data: ReportData, figure_methods: list[str]) -> ReportSection:
    """Return the "Methods" section of the campaign in `data`.

    `figure_methods` are the keys of PAPERS for methods that only the report's figures use.
    """
    campaign_settings = _get_campaign_settings(data)
    calculation_settings = _get_calculation_settings(data)
    settings = campaign_settings | calculation_settings
    state_counts = [(state, count) for state, count in data.state.count_states().items() if count]
    citations = _list_citations(settings, data.model is not None, figure_methods)
    if settings.get("candidates.search.calculator") == TENSORNET_NAME:
        citations |= {"TensorNet": TENSORNET_CITATION, "MatPES": MATPES_CITATION}
    if data.potential:
        citations |= data.potential.credit
    reactions = [
        (name, reaction.equation.replace("->", "→")) for name, reaction in data.state.reactions.items()
    ]
    citation_caption = "Add those of any other functional, correction or parameter set in the settings."
    blocks = [
        Table("Software", ["Code", "Version"], _list_versions(data, settings), is_wide=False),
        Table("Candidates", ["State", "Count"], state_counts, is_wide=False),
        _build_job_table(data),
        _build_settings_table("Calculation settings", calculation_settings, "As the last run used them."),
        _build_settings_table("Campaign settings", campaign_settings),
        Table("Whom to cite", ["For", "Paper"], list(citations.items()), citation_caption),
        Table("Reference reactions", ["Adsorbate", "Its energy is that of"], reactions),
    ]
    return ReportSection("Methods", blocks, _describe_potential(data))


def _describe_potential(data: ReportData) -> str:
    if data.potential is None:
        return ""
    text = f"Candidates were pre-relaxed on the potential {data.potential.label}."
    if estimated_count := data.first_estimates.count():
        text += (
            f" {format_count(estimated_count, 'candidate')} and their clean slabs were screened with one"
            " force call at the pre-relaxed geometry, from which the relaxed energy was estimated."
        )
    if any(outcome.is_adopted for outcome in data.tuning_outcomes):
        text += " A version that was fine-tuned on the campaign's own forces guided the later relaxations."
    return f"{text} No energy of the potential and no estimate is reported as calculated."


def _get_campaign_settings(data: ReportData) -> dict[str, Any]:
    settings = dict(data.settings)
    if data.model:
        settings["surrogate.model"] = data.model.surrogate.config.model
    omitted_keys = PRIVATE_KEYS | BOOKKEEPING_KEYS
    if settings.get("surrogate.model") != "lcg-mpnn":
        omitted_keys |= {"lcg"}
    if "cheap_energy" not in data.candidates:
        omitted_keys |= {"cheap_window", "first_round"}
    hidden_prefix = "potential.parameters" if data.potential else "potential."
    settings = {key: value for key, value in settings.items() if not key.startswith(hidden_prefix)}
    return {key: value for key, value in settings.items() if omitted_keys.isdisjoint(key.split("."))}


def _get_calculation_settings(data: ReportData) -> dict[str, Any]:
    settings = next((session.settings for session in reversed(data.sessions) if session.settings), {})
    if any(JOB_KINDS[role] is BULK for role, _ in data.state.results):
        return settings
    return {key: value for key, value in settings.items() if ".bulk_parameters." not in key}


def _list_citations(
    settings: Mapping[str, Any], has_model: bool, figure_methods: list[str]
) -> dict[str, str]:
    """Return the entries of PAPERS that `settings`, by dotted key, and `figure_methods` call for."""
    keys = CITED_CONFIG_KEYS + [key for key in settings if key.lower().endswith(".xc")]
    if has_model:
        keys.append("surrogate.model")
    choices = [str(settings.get(key)).replace(":", ".").rpartition(".")[2].lower() for key in keys]
    topics = {"ASE", *figure_methods}
    topics.update(topic for choice in choices for topic in PAPERS_BY_CHOICE.get(choice, [choice]))
    if has_model and settings.get("acquisition.function") != "random":
        topics.add("BoTorch")
    lowercase_topics = {topic.lower() for topic in topics}
    return {topic: paper for topic, paper in PAPERS.items() if topic.lower() in lowercase_topics}


def _build_settings_table(title: str, settings: dict[str, Any], caption: str = "") -> Table:
    rows = [
        (key.removeprefix("simulator."), _format_setting(value))
        for key, value in settings.items()
        if value not in (None, [])
    ]
    return Table(title, ["Key", "Value"], rows, caption, is_wide=False)


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        items = (
            f'"{_format_setting(item)}"' if isinstance(item, str) else _format_setting(item) for item in value
        )
        return f"[{', '.join(items)}]"
    if isinstance(value, str):
        return PurePath(value).name if PurePath(value).is_absolute() else value
    return json.dumps(value, ensure_ascii=False)


def _list_versions(data: ReportData, settings: dict[str, Any]) -> list[tuple[str, str]]:
    simulator_name = settings.get("simulator.calculator") or settings.get("simulator.code") or "Added runs"
    search_name = f"{settings.get('candidates.search.calculator')}, for searches"
    rows = []
    for is_search, version, job_count in data.store.read_code_versions():
        description = f"{version or 'not recorded'} ({format_count(job_count, 'job')})"
        rows.append((search_name if is_search else simulator_name, description))
    if data.potential:
        rows.append((f"{data.potential.label}, the potential", f"fingerprint {data.potential.fingerprint}"))
    if data.sessions:
        rows.append(("catsieve", ", ".join(dict.fromkeys(session.version for session in data.sessions))))
    return [*rows, ("catsieve, for this report", __version__)]


def _build_job_table(data: ReportData) -> Table:
    results_by_role = defaultdict(list)
    for (role, _), result in data.state.results.items():
        results_by_role[role].append(result)
    imported_counts = Counter(role for role, _ in data.store.read_origins())

    columns: dict[str, list] = defaultdict(list)
    for role, kind in JOB_KINDS.items():
        if role not in results_by_role:
            continue
        state_counts = Counter(result.state if result else "running" for result in results_by_role[role])
        finished = [result for result in results_by_role[role] if result]
        columns["Kind"].append(JOB_KIND_LABELS.get(kind, role))
        for state in JOB_STATES:
            columns[state.capitalize()].append(state_counts[state])
        columns["Added from elsewhere"].append(imported_counts[role])
        columns["Force calls"].append(sum(result.force_calls for result in finished))
        columns["Core-hours"].append(round(sum(result.core_seconds for result in finished) / 3600, 4))
    return Table.from_columns("Jobs", {heading: values for heading, values in columns.items() if any(values)})
