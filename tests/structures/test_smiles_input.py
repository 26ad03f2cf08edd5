import pytest

from catsieve.core.errors import InputError
from catsieve.structures.smiles_input import read_smiles_file, validate_smiles


@pytest.mark.parametrize(
    "text",
    [
        "CCO\nC#N",
        "\ufeff# mine\r\n\r\n  OCC  ethyl alcohol \r\nN#C\thydrogen cyanide # toxic\r\n",
        "SMILES Name\nCCO ethanol\nC#N\n",
        'name;canonical_smiles\n"ethanol; dry";CCO\nhydrogen cyanide;"C#N"\n;\n',
        "CCO,ethanol\rC#N,HCN\r",
        "CCO;ethanol\nC#N;HCN\n",
    ],
)
def test_smi_file_variants_give_same_species(tmp_path, text):
    path = tmp_path / "a b.smi"
    path.write_bytes(text.encode())
    assert read_smiles_file(path) == ["CCO", "[CH][N]"]


@pytest.mark.parametrize(
    ("smiles", "message"),
    [
        ("C(C", "not a valid SMILES"),
        ("C(C)(C)(C)(C)C", "valences"),
        ("CO2", r"for CO2, write \[O\]\[C\]\[O\]"),
        ("CC–O", "not a valid SMILES"),
        ("CC(=O)[O-]", "is an ion"),
        ("CC(=O)[O-].[Na+]", "salt"),
        ("[NH3+]CC(=O)[O-]", "zwitterion"),
        ("*OCC", "bare radical"),
        ("CO[Rh]", "holds Rh"),
        ("C/C=C/C", "stereoisomer.*write CC=CC"),
        ("O=C[C@H](O)[C@H](O)CO", "stereoisomer"),
        ("C |^1:0|", "CXSMILES"),
        ("C" * 31, "limit of 30"),
        ("C" * 5000, "has length 5,000, above the limit of 1,000"),
    ],
)
def test_error_names_line_of_invalid_smiles(tmp_path, smiles, message):
    path = tmp_path / "bad.smi"
    path.write_text(f"# molecules\nCCO\n\n{smiles} mine\n")
    with pytest.raises(InputError, match=rf"bad\.smi, line 4: .*{message}"):
        read_smiles_file(path)


def test_padded_smiles_with_one_stereocenter_is_accepted():
    assert validate_smiles(" C[C@H](O)C=O ") == "CC(O)[CH][O]"


def test_smiles_with_inner_space_is_refused():
    with pytest.raises(InputError, match="not a valid SMILES"):
        validate_smiles("CC O")
