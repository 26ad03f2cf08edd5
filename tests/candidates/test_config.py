import pytest
from ase.data import chemical_symbols
from pydantic import TypeAdapter, ValidationError

from catsieve.candidates.config import CandidatesConfig, FileConfig

ADAPTER = TypeAdapter(CandidatesConfig)


def parse_config(**keys):
    return ADAPTER.validate_python({"bulk": "Cu.cif", "miller": ["111"], "adsorbates": ["O"]} | keys)


@pytest.mark.parametrize(
    "facet", ["1-10", "1 -1 0", "(1, -1, 0)", "1−10", [1, -1, 0], [[2, -2, 0]], ["1-10"]]
)
def test_miller_notations_parse_to_same_indices(facet):
    assert parse_config(miller=facet).miller == ((1, -1, 0),)


def test_element_symbols_are_case_insensitive():
    symbols = chemical_symbols[1:97]
    assert parse_config(dopants=[symbol.lower() for symbol in symbols]).dopants == tuple(symbols)


def test_source_selects_section_and_paths_resolve_against_config_directory(tmp_path):
    config = ADAPTER.validate_python(
        {"source": "file", "path": "pool.xyz"}, context={"config_directory": tmp_path}
    )
    assert config == FileConfig(path=tmp_path / "pool.xyz")


def test_config_round_trips_through_json():
    config = parse_config(repeat=[2, 1], dopants="ni", miller=["10-10"])
    assert ADAPTER.validate_python(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dopants": ["Xx"]}, "not an element"),
        ({"miller": [[0, 0, 0]]}, "not a Miller index"),
        ({"miller": [[1, 0.5, 0]]}, "not a Miller index"),
        ({"miller": ["11"]}, "not a Miller index"),
        ({"miller": ["1111"]}, "Miller-Bravais"),
        ({"miller": []}, "candidates.max_index"),
        ({"adsorbates": []}, "name at least one"),
        ({"slabs": ["a.traj"]}, "either"),
        ({"bulk": None, "slabs": ["a.traj"]}, "candidates.miller applies"),
        ({"molecules": ["CCO"]}, 'add source = "minima-hopping"'),
        ({"layers": 3, "thickness": 6}, "not both"),
    ],
)
def test_invalid_values_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        parse_config(**keys)
