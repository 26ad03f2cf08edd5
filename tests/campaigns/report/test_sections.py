"""The numbers in the figures, against what the campaign's own queries give."""

import base64
import gzip
import json
import sqlite3
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from ase.data import chemical_symbols
from plotly.graph_objects import Figure as PlotlyFigure

from catsieve import Campaign
from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.ranking import rank_calculated
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.report import data_grid, page, plots
from catsieve.campaigns.report.blocks import Figure
from catsieve.campaigns.report.dopants import _get_periodic_table_position
from catsieve.campaigns.report.feature_map import compute_coordination_numbers
from catsieve.campaigns.report.methods import _list_citations
from catsieve.campaigns.report.model_quality import get_checked_predictions
from catsieve.campaigns.report.progress import build_progress_section, compute_best_so_far
from catsieve.campaigns.report.report_data import open_report_data
from catsieve.campaigns.report.summary import build_summary_section
from catsieve.campaigns.running import issue_jobs
from catsieve.core.errors import InputError
from catsieve.loop.lock import DriverLock


@pytest.fixture(scope="module")
def doped_blocks(doped_campaign, build_blocks):
    return build_blocks(doped_campaign)


@pytest.fixture(scope="module")
def molecule_blocks(molecule_campaign, build_blocks):
    return build_blocks(molecule_campaign)


@pytest.fixture(scope="module")
def data(doped_campaign):
    with open_report_data(doped_campaign.config) as data:
        yield data


def get_traces(figure, label=None):
    view = figure.data[list(figure.views).index(label) if label else 0]
    return {trace.get("name", "")[:10].split(",")[0]: trace for trace in view["data"]}


def unpack_table(text):
    return {column["name"]: column for column in json.loads(gzip.decompress(base64.b64decode(text)))}


def test_every_figure_is_one_that_plotly_accepts(doped_blocks, molecule_blocks):
    figures = [
        part for part in (*doped_blocks.values(), *molecule_blocks.values()) if isinstance(part, Figure)
    ]
    assert len(figures) > 15
    for figure in figures:
        if figure.kind != "structure":
            PlotlyFigure(figure.data[0]["data"], figure.data[0]["layout"])


def test_summary_matches_query_and_separates_calculated_from_predicted(doped_campaign, doped_blocks):
    groups = doped_campaign.query()
    plotted = get_traces(doped_blocks["Ranking"])
    assert doped_blocks["Answer"].introduction.startswith(groups["group"][0])
    assert doped_blocks["Answer"].notes["Why it stopped"] == doped_campaign.status()["stop_reason"]
    assert doped_blocks["Answer"].notes["Reference reaction"] == "* + H2O → O* + H2"
    calculated = plotted["Calculated"]
    predicted = plotted["Predicted"]
    assert calculated["x"] == pytest.approx(list(groups["energy"].dropna()), abs=1e-4)
    assert predicted["x"] == pytest.approx(list(groups["predicted"][predicted["y"]]), abs=1e-4)
    assert predicted["error_x"]["array"] == pytest.approx(
        list(1.645 * groups["sigma"][predicted["y"]]), abs=1e-3
    )
    assert "Molecules" not in doped_blocks and "Reactions" not in doped_blocks


@pytest.mark.parametrize(
    "keys",
    [
        {"goal": "highest"},
        {"goal": "highest", "rank": "candidate"},
        {"goal": "target", "range": (-9.0, 10.0)},
        {"quantity": "shift"},
        {"descriptor": {"O": -2.0}, "corrections": {"O": 0.1}},
    ],
)
def test_best_so_far_follows_any_objective(doped_campaign, keys):
    objective = ObjectiveConfig(**keys)
    with open_report_data(doped_campaign.config.model_copy(update={"objective": objective})) as data:
        best_values = compute_best_so_far(data, data.calculated)
        energy = np.full(len(data.pool), np.nan)
        for count in (3, 9, len(data.calculated)):
            energy[data.calculated.index[:count]] = data.calculated["energy"][:count]
            best = rank_calculated(objective, data.pool.table, energy)["value"].head(1).mean()
            assert best_values[count - 1] == pytest.approx(best, nan_ok=True)
        assert (
            "nan"
            not in page.render_page(
                "", [build_summary_section(data), build_progress_section(data)]
            ).partition("<script type")[0][-3000:]
        )


def test_heatmaps_show_median_shift_of_each_dopant(doped_campaign, doped_blocks):
    groups = doped_campaign.query()
    label = "O: shift, with predictions"
    nickel = groups[groups["dopant"] == "Ni"].set_index("facet")["predicted_shift"]
    assert get_traces(doped_blocks["Periodic table"], label)[""]["z"][3][9] == pytest.approx(
        nickel.median(), abs=1e-4
    )
    cells = get_traces(doped_blocks["Dopant × facet"], label)[""]
    assert cells["z"][cells["y"].index("111")][cells["x"].index("Ni")] == pytest.approx(
        nickel["111"], abs=1e-4
    )
    done = doped_campaign.query(state="done", where={"dopant": "Pt", "dopant_shell": 1})
    boxes = get_traces(
        doped_blocks["Energies by the dopant's shell around the adsorbate"], "O: calculated only"
    )["In the sit"]
    assert boxes["median"][boxes["x"].index("Pt")] == pytest.approx(done["energy"].median(), abs=1e-4)


def test_every_element_has_a_distinct_position_in_the_periodic_table():
    assert len({_get_periodic_table_position(symbol) for symbol in chemical_symbols[1:]}) == 118
    known = {
        "He": (0, 17),
        "Al": (2, 12),
        "Sc": (3, 2),
        "Mo": (4, 5),
        "La": (7, 2),
        "Hf": (5, 3),
        "Au": (5, 10),
    }
    assert {symbol: _get_periodic_table_position(symbol) for symbol in known} == known


def test_model_quality_uses_predictions_made_before_each_calculation(data, doped_blocks):
    picks = [
        pick
        for pick in data.state.picks
        if pick.predicted_energy is not None and pick.row in data.calculated.index
    ]
    assert 8 <= len(picks) < len(data.calculated)
    assert get_traces(doped_blocks["Parity"])[""]["y"] == pytest.approx(
        [pick.predicted_energy for pick in picks], abs=1e-4
    )

    before = get_checked_predictions(data)

    done = data.calculated.copy()
    done.loc[picks[0].row, "energy"] += 5
    after = get_checked_predictions(SimpleNamespace(calculated=done, state=data.state))
    same_round = [pick.row for pick in picks if pick.label_count == picks[0].label_count]
    assert after["sigma"][same_round].equals(before["sigma"][same_round])
    assert after["sigma"].iloc[-1] > before["sigma"].iloc[-1]


def test_coordination_counts_the_atoms_of_the_site(data):
    sites = data.pool.metadata.query("dopant == ''")["site"]
    counts = {"top": 1, "bridge": 2, "threefold": 3, "fourfold": 4}
    assert list(compute_coordination_numbers(data.pool.take(sites.index))) == list(sites.map(counts))


def test_structures_keep_their_bond_lengths_and_saliency(doped_campaign, data, doped_blocks):
    best = data.calculated["energy"].idxmin()
    start, relaxed = doped_blocks["Best structures"].data[0]["frames"]
    atoms = data.store.read_result(("adsorbed", data.calculated.at[best, "name"])).atoms
    distances = np.linalg.norm(np.array(relaxed["positions"][:-1]) - relaxed["positions"][-1], axis=1)
    assert distances.min() == pytest.approx(
        atoms.get_distances(-1, range(len(atoms) - 1), mic=True).min(), abs=0.02
    )
    assert start["symbols"] == relaxed["symbols"] and start["positions"] != relaxed["positions"]
    saliency = data.model.saliency(data.pool.take([best]))[0].arrays["saliency"]
    assert start["saliency"] == pytest.approx(list(saliency[start["atoms"]]), abs=1e-4)


def test_molecules_have_energy_levels_and_reaction_energies(molecule_campaign, molecule_blocks):
    group = molecule_campaign.query(by="group")["group"][0]
    geometries, ladder = (
        molecule_campaign.query(by="candidate", where={"group": group}),
        molecule_blocks["Ladder of geometries"],
    )
    for name, column in (("Search", "cheap_energy"), ("Calculated", "energy")):
        levels = geometries[column].dropna() - geometries["predicted" if column == "energy" else column].min()
        assert sorted(get_traces(ladder, group)[name]["y"][::4]) == pytest.approx(sorted(levels), abs=1e-4)
    assert [shape["y1"] for shape in ladder.data[0]["layout"]["shapes"]] == [1.0, 0.45]
    steps = molecule_campaign.query(by="step")
    plotted = [x for trace in get_traces(molecule_blocks["Reaction energies"]).values() for x in trace["x"]]
    assert sorted(plotted) == pytest.approx(
        sorted(steps["energy"].fillna(steps["predicted"]).dropna()), abs=1e-4
    )
    assert list(molecule_blocks["grid"].packed_tables) == ["Groups", "Candidates", "Steps"]
    assert "Dopants" not in molecule_blocks


def test_report_without_results_has_no_figures(pending_campaign, build_blocks):
    campaign, _ = pending_campaign
    blocks = build_blocks(campaign)
    assert blocks["Answer"].introduction == "No adsorption energy has been calculated yet."
    assert not any(isinstance(part, Figure) for part in blocks.values())


def test_failures_are_grouped_by_cause_without_paths(pending_campaign, build_blocks):
    campaign, jobs = pending_campaign
    causes = [f"no SCF (see {campaign.directory}/jobs/a)", "no SCF: 90 steps", "node 7 died"]
    for job, cause in zip(jobs[-3:], causes, strict=True):
        campaign.tell(job, failed=cause)
    blocks = build_blocks(campaign)
    figure = blocks["Failures and anomalies"]
    reasons = unpack_table(blocks["grid"].packed_tables["Candidates"])["reason"]
    assert (
        "no SCF (see jobs/a)" in reasons["levels"]
        and "(see jobs/a)" in blocks["One of each cause"].rows[0][1]
    )
    assert figure.data[0]["layout"]["yaxis"]["ticktext"] == ["no SCF", "node # died"]
    assert get_traces(figure)["Failed"]["x"] == [2, 1]


def test_searches_that_have_given_no_candidate_yet_are_reported(molecule_campaign, build_blocks, tmp_path):
    config = molecule_campaign.config.model_copy(update={"directory": tmp_path / "run"})
    issue_jobs(CampaignInputs(config), 1, fresh=True)
    blocks = build_blocks(SimpleNamespace(config=config))
    assert blocks["Answer"].statistics["candidates"] == "0" and "Ladder of geometries" not in blocks
    assert {("Search running", 1), ("Search waiting", 3)} < set(blocks["Searches and their outcome"].rows)


def test_report_reads_a_snapshot_and_does_not_lock_the_store(pending_campaign):
    campaign, _ = pending_campaign
    with DriverLock(campaign.directory), open_report_data(campaign.config) as data:
        db = sqlite3.connect(campaign.directory / "campaign.sqlite", timeout=0)
        db.executescript("BEGIN EXCLUSIVE; INSERT INTO history VALUES (1, 0.5); COMMIT;")
        db.close()
        assert (
            data.store.read_confidence_history() == []
            and "Still running" in build_summary_section(data).notes
        )


def test_truncated_table_keeps_every_result_and_states_its_size(monkeypatch):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"name": [random.bytes(20).hex() for _ in range(5000)], "energy": np.nan})
    table.loc[4990:, "energy"] = -1.2346
    monkeypatch.setitem(data_grid.MAX_PACKED_BYTES, "Candidates", 20_000)
    data = SimpleNamespace(
        groups=table[:0], candidates=table, steps=table[:0], objective=create_objective(ObjectiveConfig())
    )
    (grid,) = data_grid.build_data_grid_section(data).blocks
    energies = unpack_table(grid.packed_tables["Candidates"])["energy"]["values"]
    assert len(grid.packed_tables["Candidates"]) <= 20_000 and energies[-11:] == [None] + [-1235] * 10
    assert f"Of 5,000 candidates, this page holds {len(energies)}" in grid.caption
    assert "4,000 of 5,000" in plots.subsample_rows(table)[1]


def test_methods_name_what_was_used_and_nothing_private(doped_campaign, doped_blocks, tmp_path):
    assert [name for name, _ in doped_blocks["Software"].rows][:2] == ["ase.calculators.emt.EMT", "catsieve"]
    assert ("objective.goal", "explore") in doped_blocks[
        "Campaign settings"
    ].rows  # as it ran, not as edited since
    assert {"EMT", "ASE", "t-SNE"} < dict(doped_blocks["Whom to cite"].rows).keys()
    assert str(doped_campaign.path.parent) not in json.dumps(
        [doped_blocks[key].rows for key in ("Campaign settings", "Software")]
    )
    used = {
        "simulator.code": "espresso",
        "candidates.search.calculator": "dftb+",
        "surrogate.model": "gp-mpnn",
    }
    assert list(_list_citations(used, False, [])) == ["Quantum ESPRESSO", "DFTB+", "ASE"]


def test_the_command_writes_one_whole_file_or_nothing(pending_campaign, cli, tmp_path, monkeypatch):
    campaign = pending_campaign[0]
    out = tmp_path / "new folder" / "my report.html"
    assert cli("report", campaign.path, "--out", out)[0] == 0
    written = out.read_bytes()
    status, _, message = cli("report", campaign.path, "--out", campaign.path)
    assert status == 2 and "report.html" in message and Campaign(campaign.path).config == campaign.config
    with pytest.raises(InputError, match="cannot write"):
        campaign.report(out / "inside a file.html")
    monkeypatch.setattr(page, "get_plotlyjs", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        campaign.report(out)
    assert out.read_bytes() == written and list(out.parent.iterdir()) == [out]


def test_answer_gives_final_sites_and_lists_nothing_out_of_range(doped_campaign):
    with open_report_data(doped_campaign.config) as data:
        table = build_summary_section(data).blocks[1]
        expected = data.get_top_rows(10)["final_site"].fillna("").tolist()
    assert [row[table.header.index("Final site")] for row in table.rows] == expected and any(expected)
    objective = ObjectiveConfig(goal="target", range=(-9, -8))
    with open_report_data(doped_campaign.config.model_copy(update={"objective": objective})) as data:
        section = build_summary_section(data)
    assert section.introduction == "No group has its adsorption energy in the range -9 to -8 eV."
    assert not section.blocks
