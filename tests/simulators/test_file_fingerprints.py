import json
import shutil

import pytest

from catsieve.core.errors import InputError
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.file_fingerprints import find_changed_file, pin_file_fingerprints

FILES = {
    "fitted.py": '''"""A calculator."""
import json
from pathlib import Path

import numpy
from terms.pair import strength


def make(**keywords):
    import lazy_terms

    print(1, file=open(Path(__file__).with_name("calls.log"), "a"))
    return json.loads(Path(__file__).with_name("fit.json").read_text())


CONFIG = "config.toml"
if __name__ == "__main__":
    print("first")
''',
    "terms/__init__.py": "",
    "terms/pair.py": "from .nested.units import EV\nstrength = 1.0 * EV\n",
    "terms/nested/units.py": "EV = 1.0\n",
    "lazy_terms.py": "import importlib\nimportlib.import_module('dynamic_terms')\n",
    "dynamic_terms.py": "CUTOFF = 1.0\n",
    "unused.py": "CUTOFF = 1.0\n",
    "fit.json": "[1.0]",
    "calls.log": "1.0",
    "progress.dat": "1.0",
    "config.toml": "[candidates]\nvacuum = 1.0",
    "first.pt": "1.0",
    "second.pt": "1.0",
    "saved/weights.bin": "1.0",
    "restart.pt": "1.0",
}


def make_config(directory, **options):
    parameters = {
        "ensemble": [str(directory / "first.pt"), "second.pt"],
        "model": str(directory / "saved"),
        "weights": "restart.pt",
        "logfile": str(directory / "progress.dat"),
        "xc": "PBE" * 200,  # too long for a file name
    }
    options = options or {"code": "ase", "calculator": "fitted:make"}
    return SimulatorConfig(modules=directory, parameters=parameters, **options)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def directory(tmp_path):
    for name, text in FILES.items():
        path = tmp_path / "study" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "study"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("terms/pair.py", "simulator.calculator: the module terms.pair has changed"),
        ("terms/nested/units.py", "simulator.calculator: the module terms.nested.units has changed"),
        ("dynamic_terms.py", "simulator.calculator: the module dynamic_terms has changed"),
        ("fit.json", "simulator.calculator: the file fit.json of fitted has changed"),
        ("first.pt", "simulator.parameters.ensemble: the content of"),
        ("second.pt", "simulator.parameters.ensemble: the content of"),
        ("saved/weights.bin", "simulator.parameters.model: the content of"),
        ("restart.pt", "simulator.parameters.weights: the content of"),
        ("unused.py", None),
        ("calls.log", None),
        ("progress.dat", None),
        ("config.toml", None),
    ],
)
def test_only_change_to_calculator_input_is_reported(directory, name, expected):
    config = pin_file_fingerprints(make_config(directory), {})
    assert find_changed_file(config) is None
    replace_text(directory / name, "1.0", "2.0")
    reason = find_changed_file(config)
    assert reason.startswith(expected) if expected else reason is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import json", "import json  # for the fit"),
        ("A calculator.", "A fitted calculator."),
        ("(**keywords):", '(\n    **keywords,\n):\n    """Make it."""'),
        ('"fit.json"', "'fit.json'"),
        ('print("first")', 'print("second")'),
        ("\n", "\r\n"),
    ],
)
def test_comments_docstrings_and_layout_are_not_fingerprinted(directory, old, new):
    config = pin_file_fingerprints(make_config(directory), {})
    replace_text(directory / "fitted.py", old, new)
    assert find_changed_file(config) is None


def test_edited_plugin_is_rejected_under_simulator_code(directory):
    config = make_config(directory, code="fitted.make")
    stored = pin_file_fingerprints(config, {}).file_fingerprints
    replace_text(directory / "fitted.py", "return json", "return 2 * json")
    with pytest.raises(InputError, match=r"simulator\.code: the module fitted has changed"):
        pin_file_fingerprints(config, stored)


def test_moved_model_files_change_no_setting(directory, tmp_path):
    first = pin_file_fingerprints(make_config(directory), {})
    moved_directory = shutil.move(directory, tmp_path / "moved")
    moved = pin_file_fingerprints(
        make_config(moved_directory), json.loads(json.dumps(first.file_fingerprints))
    )
    for key in ("simulator.parameters.model", "simulator.gas_parameters.ensemble"):
        assert make_simulator(moved).settings()[key] == make_simulator(first).settings()[key]
    assert moved.parameters["model"] == str(moved_directory / "saved")


def test_installed_calculators_have_no_fingerprint(tmp_path):
    config = SimulatorConfig(code="ase", calculator="ase.calculators.emt.EMT", modules=tmp_path)
    assert pin_file_fingerprints(config, {}).file_fingerprints == {}
