"""The released formats of model.safetensors: their keys, and the predictions of stored models."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from scipy.sparse import csr_array

from catsieve import InputError, Model
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.surrogates.config import MODEL_FILE
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import Prior

FORMAT_1 = Path(__file__).with_name("format-1")
FORMAT_2 = Path(__file__).with_name("format-2")


def read_model_file(directory):
    with safe_open(directory / MODEL_FILE, "pt") as file:
        return json.loads(file.metadata()["catsieve"]), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize(
    ("name", "expected"), [("gp-mpnn", [-2.0603, -2.8071]), ("lcg-mpnn", [-2.1559, -2.2875])]
)
def test_format_1_network_model_keeps_its_predictions(build_frame, name, expected):
    """Each was fitted on the O sites of the Cu, Ni and Ti surfaces in `dataset`."""
    frames = [build_frame("Pt", "bridge"), build_frame("Ti", "fcc", "OH")]
    predictions = Model.load(FORMAT_1 / name).predict(frames)
    assert predictions["predicted"].tolist() == pytest.approx(expected, abs=1e-3)
    assert predictions["sigma"].tolist() == pytest.approx([0.7703, 0.9734], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "energies", "sigmas"),
    [("gp-smiles", [3.7026, 2.7547], [0.1957, 0.2551]), ("mol2vec-pls", [3.8721, 2.7445], [0.7817, 0.7459])],
)
def test_format_2_smiles_model_keeps_its_predictions(name, energies, sigmas):
    """Each was fitted on twelve additive energies. The embedding has 8 dimensions, to keep the file small."""
    table = pd.DataFrame({"name": ["a", "b"], "smiles": ["OCCO[Rh]", "C[CH][Rh]"]})
    predictions = Model.load(FORMAT_2 / name).predict(table)
    assert predictions["predicted"].tolist() == pytest.approx(energies, abs=1e-3)
    assert predictions["sigma"].tolist() == pytest.approx(sigmas, abs=1e-3)


def test_format_2_hybrid_model_keeps_its_predictions(build_frame):
    pool = build_pool_from_frames([build_frame("Pt", "bridge"), build_frame("Ti", "fcc", "OH")])
    pool.metadata["cheap_energy"] = [-123.2, -124.0]
    predictions = Model.load(FORMAT_2 / "gp-hybrid").predict(pool)
    assert predictions["predicted"].tolist() == pytest.approx([-2.3986, -2.9836], abs=1e-3)
    assert predictions["sigma"].tolist() == pytest.approx([0.7203, 2.0705], abs=1e-3)


@pytest.mark.parametrize(
    "directory", [*sorted(FORMAT_1.iterdir()), *sorted(FORMAT_2.iterdir())], ids=lambda path: path.name
)
def test_saving_a_stored_model_preserves_its_keys_and_values(directory, tmp_path):
    Model.load(directory).save(tmp_path)
    stored_header, stored_tensors = read_model_file(directory)
    header, tensors = read_model_file(tmp_path)
    torch.testing.assert_close(
        {name: tensors[name] for name in stored_tensors}, stored_tensors, rtol=0, atol=0
    )
    assert header["prior"].items() >= stored_header["prior"].items()
    for key in stored_header.keys() - {"format", "checksum", "config", "prior"}:
        assert header[key] == stored_header[key]


def test_label_counts_and_sigma_scale_have_fixed_stored_keys(tmp_path):
    fields = {
        "training_label_count": 9,
        "sigma_scale": 1.5,
        "imported_label_count": 2,
        "new_imported_label_count": 3,
    }
    Model(replace(Model.load(FORMAT_2 / "gp-smiles").surrogate, **fields)).save(tmp_path)
    header, _ = read_model_file(tmp_path)
    assert header.items() >= {"trained_on": 9, "sigma_scale": 1.5, "added": 2, "added_since": 3}.items()
    loaded_model = Model.load(tmp_path).surrogate
    assert {field: getattr(loaded_model, field) for field in fields} == fields


def test_prior_has_fixed_stored_keys():
    prior = Prior(
        network_weight=0.1,
        signal_variance=0.2,
        noise_variance=0.3,
        smoothness=1.5,
        sigma_exponents=[1, 2, 3, 4],
        noise_degrees_of_freedom=3,
        block_sizes=[5, 6],
        slope_std=0.4,
    )
    record = {
        "trust": 0.1,
        "signal": 0.2,
        "noise": 0.3,
        "smoothness": 1.5,
        "exponents": [1, 2, 3, 4],
        "freedom": 3,
        "blocks": [5, 6],
        "slope": 0.4,
    }
    assert prior.to_record() == record
    assert Prior.from_record(record) == prior


def test_pool_features_have_fixed_stored_keys():
    features = PoolFeatures(
        kernel_inputs=torch.tensor([[1.0]]),
        member_energies=torch.tensor([[2.0]]),
        log_scales=torch.tensor([3.0]),
        fingerprints=torch.tensor([[4.0]]),
        linear_terms=csr_array(np.array([[0.0, 5.0]])),
    )
    expected = {
        "features": [[1.0]],
        "members": [[2.0]],
        "noise": [3.0],
        "fingerprint": [[4.0]],
        "data": [5.0],
        "indices": [1],
        "indptr": [0, 1],
    }
    for candidate in (features, PoolFeatures.from_arrays(features.to_arrays())):
        assert {key: tensor.tolist() for key, tensor in candidate.to_arrays().items()} == expected


def test_newer_format_is_rejected(tmp_path):
    save_file({}, tmp_path / MODEL_FILE, {"catsieve": json.dumps({"format": 3})})
    with pytest.raises(InputError, match="upgrade catsieve"):
        Model.load(tmp_path)


def test_model_with_overwritten_array_is_rejected(tmp_path):
    Model.load(FORMAT_1 / "gp-mpnn").save(tmp_path)
    path = tmp_path / MODEL_FILE
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"damaged.*checksum"):
        Model.load(tmp_path)
