import pytest

from catsieve import Campaign, InputError
from catsieve.campaigns.config import load_config

VALID_CONFIG = """
[candidates]
bulk = "Cu.cif"
miller = [[1, 1, 1]]
adsorbates = ["O"]

[simulator]
code = "gpaw"
"""


def test_paths_and_the_default_directory_are_relative_to_the_config_file(tmp_path):
    (tmp_path / "my study.toml").write_text(VALID_CONFIG)
    config = load_config(tmp_path / "my study.toml")
    assert config.directory == tmp_path / "my study"
    assert config.candidates.bulk == tmp_path / "Cu.cif"


def test_byte_order_mark_and_crlf_line_endings_are_accepted(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(VALID_CONFIG)
    expected = load_config(path)
    path.write_text(VALID_CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert load_config(path) == expected


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (
            VALID_CONFIG.replace("adsorbates", "adsorbate"),
            r"candidates\.adsorbate is not .* did you mean adsorbates\?",
        ),
        (VALID_CONFIG + "[budgt]", r"budgt is not a known key; did you mean budget\?"),
        (VALID_CONFIG + "[budget]\nworkers = 2", r"budget\.workers .* move it to \[cluster\]"),
        (
            VALID_CONFIG + "[cluster]\nworker = 2",
            r"cluster\.worker is not a known key; did you mean workers\?",
        ),
        (VALID_CONFIG + "seed = 2", r"simulator\.seed .* top level"),
        (
            VALID_CONFIG.replace("miller", "path = 'a'\nmiller"),
            r"candidates\.path .* does not apply to 'doped-sites'",
        ),
        (
            VALID_CONFIG + "[objective]\ngoal = 'higest'",
            r"objective\.goal: 'higest' .* did you mean highest\?",
        ),
        (VALID_CONFIG + "[objective]\ngoal = 'target'", r"objective: .*range"),
        (VALID_CONFIG + "[budget]\ncalculations = -1", r"budget\.calculations: must be greater .* not -1"),
        (VALID_CONFIG + "[references]\nO = [1]", r"references\.O: "),
        (
            VALID_CONFIG.replace("bulk", "source = 'files'\nbulk"),
            r"candidates\.source: .* did you mean file\?",
        ),
        (VALID_CONFIG.replace('"gpaw"', '"gpwa"'), r"simulator\.code: .* did you mean gpaw\?"),
        (
            VALID_CONFIG.replace("[1, 1, 1]", "[1, 1, 1], [0, 0, 0]"),
            r"candidates\.miller\[1\]: .*Miller index",
        ),
        (VALID_CONFIG.replace('adsorbates = ["O"]', ""), r"candidates\.adsorbates is missing"),
        (VALID_CONFIG.replace("Cu.cif", "~no-such-user/Cu.cif"), r"candidates\.bulk: .*for yours, write ~/"),
        ("budget = 3" + VALID_CONFIG, r"budget must be a table"),
        (VALID_CONFIG + "xc = PBE", r"not valid TOML.*line 9"),
    ],
)
def test_error_names_the_key_and_the_fix(tmp_path, text, pattern):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=pattern):
        load_config(tmp_path / "config.toml")


@pytest.mark.parametrize("command", ["check", "start"])
def test_check_and_start_require_a_simulator(tmp_path, command):
    (tmp_path / "config.toml").write_text(VALID_CONFIG.partition("[simulator]")[0])
    with pytest.raises(InputError, match=r"simulator is missing; add a \[simulator\] section"):
        getattr(Campaign(tmp_path / "config.toml"), command)()
