"""Each objective in a whole campaign, on a doped space whose energies follow a known rule."""

import numpy as np
import pytest
from ase.build import bulk
from ase.io import write

from catsieve import Campaign, InputError, Model
from catsieve.candidates.source_factory import make_source

CONFIG = """
[candidates]
bulk = "Cu.cif"
miller = ["111"]
dopants = ["Ti", "Cr", "Fe", "Ni", "Zn"]
adsorbates = ["O", "OH"]
layers = 2
repeat = [2, 2]

[simulator]
code = "replay"
labels = "labels.csv"

[surrogate]
epochs = 3
{surrogate}

[acquisition]
initial = 12
batch = 8

[objective]
{objective}

[budget]
calculations = {budget}
"""
DOPANT_EFFECT_EV = {"Ti": -1.5, "Cr": -1.0, "Fe": -0.6, "Ni": -0.3, "": 0.0, "Zn": 0.3}
SITE_ENERGY_EV = {"threefold": -2.0, "bridge": -1.6, "top": -0.9}


@pytest.fixture
def make_replay(tmp_path):
    """Return a factory of a replay campaign and its table of labels."""
    write(tmp_path / "Cu.cif", bulk("Cu", cubic=True))

    def make_replay(objective, name="config", budget=200, surrogate="", offset=0.0):
        path = tmp_path / f"{name}.toml"
        path.write_text(CONFIG.format(objective=objective, budget=budget, surrogate=surrogate))
        campaign = Campaign(path)
        pool = make_source(campaign.config.candidates).preview()
        labels = pool.table.join(pool.metadata.drop(columns=pool.table.columns, errors="ignore"))
        effect = labels["dopant"].map(DOPANT_EFFECT_EV) * np.where(labels["dopant_shell"] == 1, 1, 0.5)
        is_oxygen = labels["adsorbate"] == "O"
        labels["adsorption_energy"] = (
            labels["site"].map(SITE_ENERGY_EV) + np.where(is_oxygen, effect, 1 + 0.4 * effect) + offset
        )
        labels[["name", "adsorption_energy"]].to_csv(tmp_path / "labels.csv", index=False)
        return campaign, labels

    return make_replay


@pytest.mark.parametrize("rank", ["group", "candidate"])
@pytest.mark.parametrize(("goal", "sign"), [("lowest", 1), ("highest", -1)])
def test_campaign_finds_extreme_and_stops(make_replay, goal, sign, rank):
    campaign, labels = make_replay(f'goal = "{goal}"\nrank = "{rank}"\ntop = 1')
    assert campaign.start() in ("confidence reached: 0.95", "the energy window is empty")
    assert campaign.status()["calculations"] < 0.7 * len(labels)
    energies = labels.groupby("group" if rank == "group" else "name")["adsorption_energy"].min()
    assert campaign.query()["energy"][0] == pytest.approx(sign * (sign * energies).min())


def test_minima_finds_every_groups_minimum(make_replay):
    campaign, labels = make_replay('goal = "minima"')
    campaign.start()
    groups = campaign.query().set_index("group")
    assert (groups["energy"] - labels.groupby("group")["adsorption_energy"].min()).max() < 0.1
    assert groups["confidence"].mean() > 0.9
    assert campaign.status()["calculations"] < 0.7 * len(labels)


def test_target_ranks_hit_first(make_replay):
    campaign, _ = make_replay('goal = "target"\nrange = [-2.7, -2.5]')
    campaign.start()
    assert campaign.query()[["dopant", "adsorbate", "energy"]].iloc[0].tolist() == ["Fe", "O", -2.6]


def test_explore_reduces_prediction_error(make_replay):
    errors = []
    for budget in (12, 36):
        campaign, labels = make_replay('goal = "explore"\nrank = "candidate"', budget=budget)
        assert (campaign.resume if errors else campaign.start)().startswith("budget spent")
        open_rows = campaign.query(state="open").merge(labels, on="name")
        errors.append((open_rows["predicted"] - open_rows["adsorption_energy"]).abs().mean())
    assert errors[1] < 0.7 * errors[0]


def test_descriptor_with_corrections_is_ranked(make_replay):
    campaign, _ = make_replay(
        "descriptor = { O = 1, OH = -1 }\ncorrections = { O = 0.05, OH = 0.35 }\ntop = 1"
    )
    campaign.start()
    best = campaign.query().iloc[0]
    assert (best["dopant"], best["descriptor"]) == ("Ti", pytest.approx(-3.5 + 1.6 - 0.3))
    oxygen_sigma, hydroxyl_sigma = campaign.query(where={"dopant": "Ti"})["sigma"]
    assert (
        abs(oxygen_sigma - hydroxyl_sigma) - 1e-6
        <= best["descriptor_sigma"]
        <= oxygen_sigma + hydroxyl_sigma + 1e-6
    )
    assert best["descriptor_sigma"] < campaign.query()["descriptor_sigma"].max()
    assert campaign.query()["rank"].count() == len(DOPANT_EFFECT_EV)


def test_shifts_are_ranked(make_replay):
    campaign, _ = make_replay('quantity = "shift"\ntop = 2')
    campaign.start()
    best = campaign.query(top=2)
    assert best["dopant"].tolist() == ["Ti", "Cr"]
    assert best["shift"].tolist() == pytest.approx([-1.5, -1.0])


def test_descriptor_of_absent_adsorbate_raises_input_error(make_replay):
    with pytest.raises(InputError, match="descriptor: no candidate has OOH"):
        make_replay("descriptor = { O = 1, OOH = -1 }")[0].start()


def test_warm_start_corrects_for_energy_offset(make_replay):
    first, labels = make_replay('goal = "explore"', "first", budget=44)
    first.start()
    pool = make_source(first.config.candidates).preview()
    predicted = Model.load(first.directory).predict(pool)["predicted"]
    assert (predicted - labels["adsorption_energy"]).abs().mean() < 0.1

    second, labels = make_replay(
        'rank = "candidate"', "second", budget=8, surrogate='start_from = "first"', offset=1.0
    )
    second.start()
    assert second.status()["model_guided_rounds"] == 1
    result = second.query().merge(labels, on="name")
    assert result["energy"].count() == 8
    assert result["energy"].min() == labels["adsorption_energy"].min()
    assert (result["predicted"] - result["adsorption_energy"]).abs().mean() < 0.2


def test_start_from_another_kind_of_model_raises_input_error(make_replay):
    first, _ = make_replay('goal = "explore"', "first", budget=12)
    first.start()
    with pytest.raises(InputError, match=r"surrogate\.model is not that of the model"):
        make_replay("", "second", surrogate='start_from = "first"\nmodel = "ensemble"')[0].start()


@pytest.mark.parametrize("model", ["ensemble", "lcg-mpnn"])
def test_non_default_model_finds_low_energy(make_replay, model):
    campaign, labels = make_replay("top = 1", budget=28, surrogate=f'model = "{model}"')
    campaign.start()
    assert campaign.query()["energy"].min() <= labels["adsorption_energy"].quantile(0.1)


@pytest.mark.parametrize("objective", ["top = 3", 'goal = "highest"\ntop = 2', 'quantity = "shift"\ntop = 3'])
def test_winners_end_with_energies_and_true_shifts(make_replay, objective):
    campaign, labels = make_replay(objective)
    assert campaign.start() == "confidence reached: 0.95"
    winners = campaign.query(top=campaign.config.objective.top)
    minima = labels.groupby(["dopant", "adsorbate"])["adsorption_energy"].min()
    assert winners["settled"].all()
    for row in winners[winners["dopant"] != ""].itertuples():
        assert row.shift == pytest.approx(minima[row.dopant, row.adsorbate] - minima["", row.adsorbate])


def test_budget_is_reserved_for_undoped_groups(make_replay):
    campaign, _ = make_replay('goal = "lowest"\ntop = 8', budget=28)
    assert campaign.start() == "budget spent: 28 calculations"
    undoped = campaign.query(where="dopant=")
    assert undoped[["energy", "settled"]].to_numpy().tolist() == [[-2.0, True], [-1.0, True]]


def test_wider_tolerance_stops_sooner(make_replay):
    narrow, _ = make_replay('goal = "minima"\ntolerance = 0.02', "narrow")
    wide, _ = make_replay('goal = "minima"\ntolerance = 2.0', "wide")
    narrow.start()
    wide.start()
    assert wide.status()["calculations"] < narrow.status()["calculations"]


def test_narrowing_tolerance_invalidates_confidence(make_replay):
    wide, _ = make_replay('goal = "minima"\ntolerance = 2.0', "wide")
    wide.start()
    assert wide.query()["settled"].all()
    narrowed, _ = make_replay('goal = "minima"\ntolerance = 0.02', "wide")
    unfinished = narrowed.query(state="open", by="group")
    assert len(unfinished) > 0
    assert not unfinished["settled"].any()
    assert unfinished["shift"].isna().all()


@pytest.mark.parametrize("rank", ["group", "candidate"])
@pytest.mark.parametrize("limits", [(-20, -19), (-6, -5.5), (3, 4)])
def test_unreachable_target_stops_and_ranks_nothing(make_replay, cli, limits, rank):
    campaign, _ = make_replay(f'goal = "target"\nrange = {list(limits)}\nrank = "{rank}"', budget=40)
    status, _, notes = cli("start", campaign.path)
    assert status == 0
    assert "None of these rows is in the target range" in notes
    assert campaign.status()["stop_reason"] == "none is in range: {} to {} eV".format(*limits)
    assert campaign.status()["calculations"] < 40
    rows = campaign.query()
    assert rows["rank"].isna().all()
    assert (rows["predicted"] - limits[0]).abs().is_monotonic_increasing


@pytest.mark.parametrize("rank", ["group", "candidate"])
def test_rare_target_is_found_and_only_hits_are_ranked(make_replay, rank):
    campaign, labels = make_replay(f'goal = "target"\nrange = [-3.55, -3.45]\nrank = "{rank}"')
    assert not campaign.start().startswith(("none", "budget"))
    hits = campaign.query(where="rank>0")
    expected = labels[labels["adsorption_energy"] == -3.5]["group" if rank == "group" else "name"]
    assert set(hits["group" if rank == "group" else "name"]) == set(expected)
    assert hits["energy"].eq(-3.5).all()


@pytest.mark.parametrize(
    ("descriptor", "fix"),
    [
        ("descriptor = { O = 1, OH = -1 }", "uses only O, OH; remove OOH from corrections"),
        ("", "remove corrections"),
    ],
)
def test_unused_correction_error_does_not_advise_changing_the_objective(make_replay, descriptor, fix):
    with pytest.raises(InputError, match=fix):
        make_replay(f"{descriptor}\ncorrections = {{ OOH = 0.4 }}")
