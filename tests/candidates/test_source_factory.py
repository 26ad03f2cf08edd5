import sys

import pytest
from ase.build import fcc111

from catsieve import Campaign, InputError
from catsieve.candidates.source_factory import make_source

PLUGIN_MODULE = """
from ase.build import add_adsorbate, fcc111
from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.doped_sites import DopedSitesSource

def generate_sites(metals, adsorbate="O"):
    for metal in metals:
        for site in ("ontop", "fcc"):
            atoms = fcc111(metal, (2, 2, 3), vacuum=8)
            add_adsorbate(atoms, adsorbate, 1.6, site)
            atoms.info = {"name": f"{metal}-{site}", "metal": metal, "cheap_energy": 0.5}
            yield atoms

class MutatingFrames:
    def __iter__(self):
        atoms = next(generate_sites(["Cu"]))
        del atoms.info["name"]
        for _ in range(3):
            atoms.positions[-1, 2] += 0.1
            yield atoms

def make_full_source(path):
    return DopedSitesSource(DopedSitesConfig(slabs=[path], adsorbates=["H"]))

def generate_untagged():
    yield fcc111("Cu", (2, 2, 3), vacuum=8)

def return_strings():
    return ["Cu"]

def return_none():
    pass
"""


@pytest.fixture
def make_campaign(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "user_sources.py").write_text(PLUGIN_MODULE)

    def make(name, options="{}"):
        (tmp_path / "config.toml").write_text(
            f'[candidates]\nsource = "user_sources:{name}"\noptions = {options}\n'
            '[simulator]\ncode = "ase"\ncalculator = "ase.calculators.emt.EMT"\n'
        )
        return Campaign(tmp_path / "config.toml")

    yield make
    sys.modules.pop("user_sources", None)


def test_generator_of_atoms_is_a_source(make_campaign):
    campaign = make_campaign("generate_sites", '{ metals = ["Cu", "Pt"] }')
    pool = make_source(campaign.config.candidates).candidates({})
    assert list(pool.table["name"]) == ["Cu-ontop", "Cu-fcc", "Pt-ontop", "Pt-fcc"]
    assert pool.metadata.iloc[2].to_dict() == {"metal": "Pt", "cheap_energy": 0.5}
    assert campaign.check()["groups"] == 2


def test_mutated_atoms_object_gives_distinct_candidates(make_campaign):
    pool = make_source(make_campaign("MutatingFrames").config.candidates).preview()
    assert len({pool.get_placement(row).positions[0, 2] for row in range(3)}) == 3


def test_source_object_is_used_unchanged(make_campaign, tmp_path):
    fcc111("Cu", (2, 2, 3), vacuum=8).write(tmp_path / "Cu.traj")
    assert (
        make_campaign("make_full_source", f"{{ path = '{tmp_path / 'Cu.traj'}' }}").check()["candidates"] == 4
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", "{}", "cannot import"),
        ("generate_sites", '{ metal = "Cu" }', r"unexpected keyword argument 'metal'.*candidates\.options"),
        ("generate_sites", '{ metals = ["Xx"] }', "it raised KeyError"),
        ("generate_untagged", "{}", "frame 1: its tags mark no adsorbate"),
        ("return_strings", "{}", "frame 1 is a str; yield"),
        ("return_none", "{}", "NoneType; yield"),
    ],
)
def test_plugin_error_names_source_key(make_campaign, name, options, message):
    with pytest.raises(InputError, match=rf"candidates\.source.*{message}"):
        make_campaign(name, options).check()
