"""Common variations in configs and structure files give the same campaign, or an error with the fix."""

import numpy as np
import pytest
from ase.build import bulk, fcc111
from ase.constraints import FixAtoms

from catsieve import Campaign, InputError
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.structures.constraints import get_fixed_mask

CONFIG = """directory = "run"
[candidates]
{source}
{surface_keys}
host = "Cu"
dopants = ["Ni"]
[references]
O = "O2"
[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
elements.Ni.moment = 0.7
"""
SOURCE_KEYS = {
    "doped": 'adsorbates = ["OH"]',
    "molecules": 'source = "minima-hopping"\nmolecules = "water.smi"\ndepth = 1',
}
BULK_KEYS = 'bulk = "Cu.cif"\nmiller = [[1, 1, 1]]\nlayers = 3\nrepeat = [2, 2]'
SLAB_KEYS = 'slabs = ["Cu.vasp"]'


def build_slab():
    atoms = fcc111("Cu", (2, 2, 3), vacuum=8, periodic=True)
    atoms.positions[atoms.get_tags() == 1, 2] -= 0.1  # relaxed, so that its faces differ
    atoms.set_constraint(FixAtoms(mask=atoms.get_tags() == 3))
    return atoms


def write_inputs(directory, source, surface_keys):
    directory.mkdir()
    bulk("Cu", cubic=True).write(directory / "Cu.cif")
    build_slab().write(directory / "Cu.vasp")
    (directory / "water.smi").write_text("O water\n")
    (directory / "config.toml").write_text(
        CONFIG.format(source=SOURCE_KEYS[source], surface_keys=surface_keys)
    )
    return directory / "config.toml"


def replace_text(config, old, new):
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def summarize_inputs(config):
    """Return the facts of `check`, the settings, and each candidate's heights and distances in Å."""
    inputs = CampaignInputs(Campaign(config).config)
    pool = inputs.preview
    lengths = []
    for atoms in map(pool.build_atoms, range(len(pool))):
        heights = atoms.positions[:, 2]
        distances = atoms.get_all_distances(mic=True)[-1]
        lengths += [*np.sort(heights), *heights[get_fixed_mask(atoms)], *np.sort(distances)]
    facts = inputs.describe() | {"directory": None, "names": list(pool.table["name"])}
    return facts, inputs.settings, lengths


@pytest.fixture(scope="module")
def expected_summaries(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    cases = [(source, surface_keys) for source in SOURCE_KEYS for surface_keys in (BULK_KEYS, SLAB_KEYS)]
    return {
        case: summarize_inputs(write_inputs(directory / str(number), *case))
        for number, case in enumerate(cases)
    }


def add_bom_and_crlf(config):
    for path in config.parent.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def lowercase_elements(config):
    for old in ('"Cu"', '"Ni"', "elements.Ni"):
        replace_text(config, old, old.lower())


def use_home_relative_paths(config):
    for path in config.parent.iterdir():
        config.write_text(config.read_text().replace(f'"{path.name}"', f'"~/my study/{path.name}"'))


def write_miller_as_digits(config):
    replace_text(config, "[[1, 1, 1]]", '["111"]')


def write_miller_with_spaces(config):
    replace_text(config, "[[1, 1, 1]]", '"1 1 1"')


def flip_slab(config):
    atoms = build_slab()
    atoms.rotate(180, "x", rotate_cell=True)
    atoms.cell[2] *= -1
    atoms.wrap()
    atoms.write(config.parent / "Cu.vasp")


def wrap_slab_across_cell(config):
    atoms = build_slab()
    atoms.positions[:, 2] = (atoms.positions[:, 2] + atoms.cell[2, 2] / 2 + 0.5) % atoms.cell[2, 2]
    atoms.write(config.parent / "Cu.vasp")


VARIANTS = [
    (apply_variant, surface_keys)
    for apply_variant in (add_bom_and_crlf, use_home_relative_paths)
    for surface_keys in (BULK_KEYS, SLAB_KEYS)
]
VARIANTS += [
    (lowercase_elements, SLAB_KEYS),
    (write_miller_as_digits, BULK_KEYS),
    (write_miller_with_spaces, BULK_KEYS),
    (flip_slab, SLAB_KEYS),
    (wrap_slab_across_cell, SLAB_KEYS),
]


@pytest.mark.parametrize("source", SOURCE_KEYS)
@pytest.mark.parametrize(
    ("apply_variant", "surface_keys"), VARIANTS, ids=[apply_variant.__name__ for apply_variant, _ in VARIANTS]
)
def test_file_variant_gives_the_same_campaign(
    tmp_path, monkeypatch, expected_summaries, source, apply_variant, surface_keys
):
    monkeypatch.setenv("HOME", str(tmp_path))
    apply_variant(write_inputs(tmp_path / "my study", source, surface_keys))
    *facts, lengths = summarize_inputs("~/my study/config.toml")
    *expected_facts, expected_lengths = expected_summaries[source, surface_keys]
    assert facts == expected_facts
    assert lengths == pytest.approx(expected_lengths, abs=1e-6)


@pytest.mark.parametrize(("key", "fix"), [("ni", "write Ni"), ("OH", 'write O = "OH"')])
def test_reference_key_that_is_not_an_element_symbol_is_refused_with_the_fix(tmp_path, key, fix):
    config = write_inputs(tmp_path / "study", "doped", SLAB_KEYS)
    replace_text(config, "[references]", f"[references]\n{key} = -5.47")
    with pytest.raises(InputError, match=f"references.{key}: .*{fix}"):
        Campaign(config).check()
