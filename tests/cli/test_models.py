"""The commands train, predict and evaluate, and the Python API behind them."""

import json

import numpy as np
import pandas as pd
import pytest
from ase.calculators.emt import EMT
from ase.io import read, write

import catsieve
from catsieve.candidates.frame_pool import read_pool

FAST_FIT_OPTIONS = "--members", "1", "--epochs", "3"


@pytest.fixture
def pool_path(write_replay, tmp_path):
    return write_replay(tmp_path).with_name("pool.extxyz")


@pytest.fixture
def labels_path(pool_path):
    return pool_path.with_name("labels.csv")


@pytest.fixture
def train_and_predict(cli, pool_path):
    """A function that trains on a label file, and returns the predictions for the whole pool."""

    def train_and_predict(labels_path):
        directory = labels_path.with_suffix("")
        assert cli("train", pool_path, "--labels", labels_path, "--out", directory, *FAST_FIT_OPTIONS)[0] == 0
        return run_table_command(cli, "predict", directory, pool_path)

    return train_and_predict


@pytest.fixture
def learning_curve_command(pool_path, labels_path):
    table = pd.read_csv(labels_path).assign(split=["train", "Test", "valid"] * 10 + ["train"] * 2)
    table.to_csv(labels_path, index=False)
    return "evaluate", pool_path, "--labels", labels_path, "--size", "3", "--size", "22", *FAST_FIT_OPTIONS


def run_table_command(cli, *arguments):
    status, stdout, stderr = cli(*arguments, "--format", "json")
    assert status == 0, stderr
    return pd.DataFrame(json.loads(stdout))


def test_label_order_and_spreadsheet_format_do_not_change_model(train_and_predict, labels_path, tmp_path):
    lines = labels_path.read_text().splitlines()[1:25]
    labels_path.write_text("\n".join(["name,adsorption_energy", *lines]))
    spreadsheet_lines = [line.replace(",", ";").replace(".", ",") for line in reversed(lines)]
    spreadsheet_path = tmp_path / "spreadsheet.csv"
    spreadsheet_path.write_text(
        "\r\n".join(["Name;Adsorption_Energy", "", *spreadsheet_lines, ";"]), "utf-8-sig"
    )
    pd.testing.assert_frame_equal(train_and_predict(spreadsheet_path), train_and_predict(labels_path))


def test_predict_returns_labels_with_small_sigma_for_labeled_rows(train_and_predict, labels_path):
    labels = pd.read_csv(labels_path)[:24]
    labels.to_csv(labels_path, index=False)
    predictions = train_and_predict(labels_path)
    assert list(predictions) == ["name", "predicted", "sigma"]
    assert predictions["predicted"][:24].tolist() == pytest.approx(labels["adsorption_energy"].tolist())
    assert predictions["sigma"][24:].min() > predictions["sigma"][:24].max()


def test_train_does_not_overwrite_model(cli, pool_path, labels_path, tmp_path):
    command = "train", pool_path, "--labels", labels_path, "--out", tmp_path / "model", *FAST_FIT_OPTIONS
    assert cli(*command)[0] == 0
    status, _, stderr = cli(*command)
    assert status == 2
    assert "already holds a model" in stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cu-fcc,-1.0", "no structure is named 'cu-fcc'; did you mean Cu-fcc?"),
        ("Ni-fcc,NaN", "Ni-fcc is 'NaN'"),
    ],
)
def test_invalid_label_is_reported_by_name(cli, pool_path, labels_path, tmp_path, line, message):
    labels_path.write_text(f"{labels_path.read_text()}\n{line}\n")
    status, _, stderr = cli("train", pool_path, "--labels", labels_path, "--out", tmp_path / "model")
    assert status == 2
    assert message in stderr
    assert not (tmp_path / "model").exists()


def test_frame_without_adsorbate_is_reported_by_name(cli, pool_path, labels_path, tmp_path):
    frames = read(pool_path, ":")
    del frames[5][-1]
    write(pool_path, frames)
    status, _, stderr = cli("train", pool_path, "--labels", labels_path, "--out", tmp_path / "model")
    assert status == 2
    assert "Ni-hcp" in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "gp-mpn"], "did you mean gp-mpnn"),
        (["--variant", "three-shells"], 'model = "lcg-mpnn"'),
        (["--split", "given"], "no split or fold column"),
        (["--split", "leave-facet-out"], "two values of facet"),
        (["--size", "500"], "labels to fit on"),
        (["--by", "dopan"], "did you mean dopant"),
        (["--fold", "9"], "use one of 0, 1"),
    ],
)
def test_evaluate_rejects_invalid_option(cli, pool_path, labels_path, options, message):
    status, _, stderr = cli("evaluate", pool_path, "--labels", labels_path, *options)
    assert status == 2
    assert message in stderr


def test_predict_reports_missing_model(cli, pool_path, tmp_path):
    _, _, stderr = cli("predict", tmp_path, pool_path)
    assert "holds no model.safetensors" in stderr


def test_predict_reports_damaged_model(cli, pool_path, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    status, _, stderr = cli("predict", tmp_path, pool_path)
    assert status == 2
    assert "is damaged" in stderr


@pytest.mark.parametrize(
    ("split", "keeps_dopants_together"), [("random", False), ("group", True), ("leave-dopant-out", True)]
)
def test_evaluate_tests_every_label_once(cli, pool_path, labels_path, split, keeps_dopants_together):
    options = "--split", split, "--folds", "2", "--each", *FAST_FIT_OPTIONS
    predictions = run_table_command(cli, "evaluate", pool_path, "--labels", labels_path, *options)
    assert predictions["name"].is_unique
    assert len(predictions) == 32
    assert (predictions.groupby("dopant")["fold"].nunique().max() == 1) == keeps_dopants_together


def test_learning_curve_summarizes_predictions_for_each_size(cli, learning_curve_command):
    curve = run_table_command(cli, *learning_curve_command)
    predictions = run_table_command(cli, *learning_curve_command, "--each")
    errors = (predictions["energy"] - predictions["predicted"]).abs()
    assert curve[["size", "tested"]].to_numpy().tolist() == [[3, 10], [22, 10]]
    assert curve["mae"][1] < curve["mae"][0]
    assert curve["mae"][1] == pytest.approx(errors[10:].mean())


def test_predictions_do_not_depend_on_test_labels(cli, learning_curve_command, labels_path):
    expected = run_table_command(cli, *learning_curve_command, "--each")["predicted"].tolist()
    table = pd.read_csv(labels_path)
    table.loc[table["split"] == "Test", "adsorption_energy"] += 5
    table.to_csv(labels_path, index=False)
    assert run_table_command(cli, *learning_curve_command, "--each")["predicted"].tolist() == expected


def test_model_returns_features_and_saliency_for_atoms(pool_path, labels_path):
    frames = read(pool_path, ":")
    model = catsieve.Model.train(frames, labels_path, members=2, epochs=2)
    assert model.features(frames[:3]).shape == (3, 128)
    (atoms,) = model.saliency(frames[4:5])
    assert atoms.info["name"] == "Ni-fcc"
    assert atoms.arrays["saliency"].sum() == pytest.approx(1)


def test_tune_returns_distinct_trials_sorted_by_error(pool_path, labels_path):
    trials = catsieve.tune(pool_path, labels_path, trials=2, folds=2, epochs=1)
    assert trials["mae"].is_monotonic_increasing
    assert np.isfinite(trials["mae"]).all()
    assert len(trials.drop_duplicates("learning_rate")) == 2


def test_campaign_does_not_overwrite_trained_model(cli, pool_path, labels_path, tmp_path):
    cli("train", pool_path, "--labels", labels_path, "--out", tmp_path / "config", *FAST_FIT_OPTIONS)
    model_path = tmp_path / "config" / "model.safetensors"
    expected = model_path.read_bytes()
    for command in ("start", "resume"):
        assert cli(command, tmp_path / "config.toml")[0] == 2
    assert model_path.read_bytes() == expected


def test_write_graphs_keeps_files_inside_output_directory(pool_path, tmp_path):
    frames = read(pool_path, ":")
    frames[0].info["name"] = "../outside"
    paths = catsieve.write_graphs(frames, tmp_path / "graphs")
    assert {path.parent for path in paths} == {tmp_path / "graphs"}


def test_predict_graphs_matches_network_energies(pool_path, labels_path, tmp_path):
    model = catsieve.Model.train(pool_path, labels_path, model="lcg-mpnn", epochs=2)
    paths = catsieve.write_graphs(pool_path, tmp_path / "graphs")
    expected = model.surrogate.compute_pool_features(read_pool(pool_path)).mean_energy.numpy()
    assert model.predict_graphs(paths) == pytest.approx(expected, abs=1e-5)


def test_model_prerelaxes_with_its_potential_and_reports_a_missing_one(
    cli, pool_path, labels_path, tmp_path, monkeypatch
):
    module_path = tmp_path / "my_potential.py"
    module_path.write_text("from ase.calculators.emt import EMT\nclass Soft(EMT): pass\n")
    monkeypatch.chdir(tmp_path)
    write(pool_path, read(pool_path, ":8"))
    pd.read_csv(labels_path)[:6].to_csv(labels_path, index=False)
    arguments = pool_path, "--labels", labels_path, "--potential", "my_potential:Soft"
    assert "does not use one" in cli("evaluate", *arguments, "--split", "random", "--model", "ensemble")[2]
    assert cli("train", *arguments, "--out", "model")[0] == 0

    monkeypatch.chdir(tmp_path / "model")
    rows = run_table_command(cli, "predict", ".", pool_path)
    assert rows[["predicted", "sigma", "potential_energy"]].notna().all(axis=None)
    module_path.write_text(module_path.read_text().replace("pass", "nolabel = True"))
    status, _, stderr = cli("predict", ".", pool_path)
    assert status == 2
    assert "trained with the potential my_potential:Soft" in stderr


def test_load_calculator_gives_a_named_potential(pool_path):
    atoms = read(pool_path, 0)
    calculator = catsieve.load_calculator("ase.calculators.emt.EMT")
    assert calculator.get_potential_energy(atoms) == EMT().get_potential_energy(atoms)
    with pytest.raises(catsieve.InputError, match="there is no directory"):
        catsieve.load_calculator(pool_path.with_name("missing"))
