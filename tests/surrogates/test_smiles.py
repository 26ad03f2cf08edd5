"""The models that read SMILES: their features, the API and the commands."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

import catsieve
from catsieve import InputError, Model
from catsieve.structures.reaction_network import build_reaction_network
from catsieve.surrogates.smiles.corpus import build_corpus
from catsieve.surrogates.smiles.groups import count_groups
from catsieve.surrogates.smiles.mol2vec import (
    Embedding,
    build_sentence,
    classify_reactions,
    compute_reaction_vectors,
    get_reaction_class,
)
from catsieve.surrogates.smiles.regression import fit_regression

MAX_ERRORS_EV = {"gp-smiles": 0.05, "mol2vec-pls": 0.3, "mol2vec-lda": 0.3}


@pytest.fixture
def labels_path(intermediates, tmp_path):
    path = tmp_path / "labels.csv"
    intermediates.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def held_out_table(intermediates):
    """Every binding mode of one species in five."""
    return intermediates[intermediates["group"].isin(intermediates["group"].unique()[4::5])]


@pytest.fixture(scope="module", params=[None, "mol2vec-pls", "mol2vec-lda"])
def trained_model(request, intermediates, held_out_table, tmp_path_factory):
    path = tmp_path_factory.mktemp("smiles") / "labels.csv"
    intermediates.drop(held_out_table.index).to_csv(path, index=False)
    return Model.train(intermediates, path, model=request.param)


def make_smiles_table(*smiles):
    return pd.DataFrame({"name": range(len(smiles)), "smiles": smiles})


def test_identifiers_count_hydrogens_and_ignore_metal_and_bond_order():
    assert build_sentence("CO[Rh]", radius=0) == ["CH3X1", "OX2", "MX1"]
    assert build_sentence("CO[Rh]") == build_sentence("CO[Pt]") == build_sentence("CO[O:1]")
    assert build_sentence("[H][Rh]") == ["HX1", "HX1(MX1)", "MX1", "MX1(HX1)"]
    assert sorted(build_sentence("C=O")) == sorted(build_sentence("[O][CH2]"))


def test_adjacent_free_valences_are_paired():
    aldehyde = count_groups("[O][CH]C[Rh]").counts
    diradical = count_groups("[O]C([Rh])[CH2]").counts
    assert aldehyde["free"] == diradical["free"]
    assert aldehyde["unpaired"].total() == 0
    assert diradical["unpaired"].total() == 2


def test_metal_rings_distinguish_one_surface_atom_from_two():
    assert count_groups("C1O[Rh]1").counts["metal rings"] != count_groups("[Rh]CO[Rh]").counts["metal rings"]


def test_embedding_depends_on_seed_and_not_on_corpus_order():
    structures = [f"{'C' * length}O[Rh]" for length in range(1, 6)]
    vectors = Embedding.train(structures, seed=1).vectors
    assert (Embedding.train(structures[::-1], seed=1).vectors == vectors).all()
    assert (Embedding.train(structures, seed=2).vectors != vectors).any()


def test_reaction_classes_partition_steps_by_radius_0_vector():
    structures, steps = build_corpus(["C1O[Rh]1"])
    assert {"C-C", "C-H", "C-O", "O-H", "C-M", "O-M"} <= {step.bond for step in steps}
    vectors = pd.DataFrame(compute_reaction_vectors(Embedding.train(structures), steps, radius=0))
    by_class = vectors.groupby([get_reaction_class(step) for step in steps])
    assert (by_class.max() - by_class.min()).to_numpy().max() < 1e-6
    assert pdist(by_class.mean()).min() > 0.05


def test_classify_reactions_returns_one_row_for_each_step_in_order():
    steps = build_reaction_network(["CCO"], 1).steps
    table = classify_reactions(steps)
    assert [name.partition(":")[0] for name in table["reaction_class"]] == [step.bond for step in steps]
    assert "O-H: OH1X1 > HX0 + OX1" in set(table["reaction_class"])
    assert table["pc1"].var() >= table["pc2"].var() > 0
    assert list(classify_reactions([])) == list(table)


@pytest.mark.parametrize("axes", [None, np.eye(12)], ids=["pls", "ols"])
def test_regression_interval_has_90_percent_coverage(axes):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(2150, 12))
    energies = vectors[:, :4].sum(axis=1) + rng.normal(0, 0.3, 2150)
    predicted, sigma = fit_regression(vectors[:150], energies[:150], axes, 12).predict(vectors[150:])
    assert np.mean(np.abs(predicted - energies[150:]) < 1.645 * sigma) == pytest.approx(0.9, abs=0.05)
    assert sigma.mean() == pytest.approx(0.3, rel=0.25)


def test_model_predicts_unseen_species(trained_model, held_out_table):
    predicted = trained_model.predict(held_out_table)["predicted"]
    error = np.abs(predicted - held_out_table["adsorption_energy"].to_numpy()).mean()
    assert error < MAX_ERRORS_EV[trained_model.surrogate.config.model]


def test_loaded_model_gives_same_predictions(trained_model, held_out_table, tmp_path):
    trained_model.save(tmp_path)
    expected = trained_model.predict(held_out_table)
    pd.testing.assert_frame_equal(Model.load(tmp_path).predict(held_out_table), expected)


def test_features_have_one_row_for_each_smiles(trained_model, held_out_table):
    assert len(trained_model.features(held_out_table)) == len(held_out_table)


def test_unseen_elements_have_larger_sigma(trained_model):
    seen_sigma, unseen_sigma = trained_model.predict(make_smiles_table("CO[Rh]", "NC(N)(S[Rh])C(N)S"))[
        "sigma"
    ]
    assert seen_sigma < unseen_sigma


@pytest.mark.parametrize("model", ["gp-smiles", "mol2vec-pls"])
def test_two_identical_labels_give_finite_predictions(tmp_path, model):
    path = tmp_path / "labels.csv"
    path.write_text("name,smiles,adsorption_energy\na,O[Rh],1\nb,O[Rh],1\n")
    predictions = Model.train(path, path, model=model).predict(make_smiles_table("O[Rh]", "[H][H]"))
    assert predictions["predicted"][0] == pytest.approx(1)
    assert np.isfinite(predictions["predicted"][1])
    assert (predictions["sigma"] > 0.05).all()


def test_commands_accept_spreadsheet_export_with_equivalent_smiles(cli, labels_path, tmp_path):
    status, _, stderr = cli("train", labels_path, "--labels", labels_path, "--out", tmp_path / "model")
    assert status == 0
    assert "gp-smiles" in stderr
    (tmp_path / "new.CSV").write_text("SMILES;Name\r\n [Rh]OC ;a\r\n\r\nC(O[Rh]);b\r\n", "utf-8-sig")
    _, stdout, _ = cli("predict", tmp_path / "model", tmp_path / "new.CSV", "--format", "json")
    first, second = json.loads(stdout)
    assert first == second | {"name": "a"}
    assert first["predicted"] == pytest.approx(1.8, abs=0.1)


def test_evaluate_splits_by_named_column(intermediates, tmp_path):
    path = tmp_path / "labels.csv"
    intermediates.assign(custom=np.where(intermediates.index % 4, "train", "test")).to_csv(path, index=False)
    metrics = catsieve.evaluate(path, path, split="custom")
    assert metrics["tested"][0] == len(intermediates[::4])
    assert metrics["mae"][0] < 0.05


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,C(O,1", r"line 3: 'C\(O' is not"),
        ("b,CC O,1", "line 3: 'CC O' is not"),
        ("b,,1", "line 3: '' is not"),
        ("b,[Rh],1", "line 3"),
        ("a,CC,1", "line 3: a is CO in an earlier row"),
        (f"b,{'C' * 501},1", "line 3: smiles has length 501; the maximum is 500"),
    ],
)
def test_invalid_smiles_is_reported_with_its_line(tmp_path, row, message):
    path = tmp_path / "labels.csv"
    path.write_text(f"name,smiles,adsorption_energy\na,CO,1\n{row}\n")
    with pytest.raises(InputError, match=message):
        Model.train(path, path, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_smiles_model_identifies_geometries(labels_path, build_frame):
    model = Model.train(labels_path, labels_path)
    dissociated = build_frame("Cu", "hcp", "OH")
    dissociated.positions[-1] += [2, 0, -0.9]
    intact_energy, dissociated_energy = model.predict([build_frame("Cu", "fcc", "OH"), dissociated])[
        "predicted"
    ]
    assert intact_energy == pytest.approx(model.predict(make_smiles_table("O[Cu]"))["predicted"][0])
    assert np.isfinite(dissociated_energy)
    assert dissociated_energy != pytest.approx(intact_energy)


def test_smiles_model_rejects_saliency(trained_model, build_frame):
    with pytest.raises(InputError, match="no saliency"):
        trained_model.saliency([build_frame("Cu", "fcc", "OH")])


@pytest.mark.parametrize("model", ["gp-mpnn", "gp-hybrid"])
def test_geometric_model_rejects_smiles_table(labels_path, model):
    with pytest.raises(InputError, match=f"{model} needs the atoms' positions"):
        Model.train(labels_path, labels_path, model=model)


def test_write_graphs_rejects_smiles_table(tmp_path):
    with pytest.raises(InputError, match="write_graphs needs the atoms' positions"):
        catsieve.write_graphs(make_smiles_table("CO[Rh]"), tmp_path / "graphs")


@pytest.mark.slow
def test_accuracy_on_published_intermediates(shared):
    path = shared / "rh111-biomass" / "labels.csv"
    default_metrics = catsieve.evaluate(path, path, "split1")
    pls_metrics = catsieve.evaluate(path, path, "split1", model="mol2vec-pls")
    assert default_metrics["mae"][0] < 0.243 < pls_metrics["mae"][0] < 0.44
    assert min(default_metrics["inside_90"][0], pls_metrics["inside_90"][0]) > 0.8
