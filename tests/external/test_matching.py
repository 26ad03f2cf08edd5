"""Matching runs to candidates by their structure."""

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.db import connect
from ase.io import write

from catsieve.external.slab_alignment import SlabGeometry, find_slab_alignments


def attach_zero_forces(atoms, energy):
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=np.zeros((len(atoms), 3)))
    return atoms


@pytest.mark.parametrize("seed", range(2))
def test_every_candidate_is_matched_after_a_random_transformation(
    make_campaign, transform_randomly, tmp_path, seed
):
    def edit_config(text):
        text = text.replace('["O"]', '["CO", "NH2"]').replace('["Ag", "Pt"]', '["Pt"]')
        return text.replace("[[1, 1, 1]]", "[[1, 1, 1]]" if seed else "[[1, 1, 0]]")

    campaign, pool = make_campaign(edit=edit_config)
    rng = np.random.default_rng(seed)
    with connect(tmp_path / "runs.db") as database:
        for row in range(len(pool)):
            atoms = pool.build_atoms(row)
            atoms.set_positions(atoms.positions + rng.uniform(-0.03, 0.03, (len(atoms), 3)))
            if row % 2:
                atoms.positions[:, 0] *= -1  # its mirror image has the same energy
                atoms.cell[:, 0] *= -1
            database.write(attach_zero_forces(transform_randomly(atoms, rng), -row))
    assert campaign.add(tmp_path / "runs.db")["name"].tolist() == pool.table["name"].tolist()


def test_adsorbate_between_sites_or_upside_down_matches_no_candidate(make_campaign, tmp_path):
    campaign, pool = make_campaign(edit=lambda text: text.replace('["O"]', '["CO"]'))
    names = pool.table["name"].tolist()
    top, bridge = (pool.build_atoms(names.index(f"Cu_111_t1_CO_{site}1")) for site in ("top", "bridge"))
    between = top.copy()
    flipped = bridge.copy()
    between.positions[-2:] += [0.63, 0, 0]
    flipped.positions[-2:] = flipped.positions[[-1, -2]]
    with connect(tmp_path / "runs.db") as database:
        for energy, atoms in enumerate([between, flipped, top]):
            database.write(attach_zero_forces(atoms, energy))
    assert campaign.add(tmp_path / "runs.db")["name"].notna().tolist() == [False, False, True]


def test_slab_does_not_align_with_stacking_fault_or_other_dopant_layer(make_campaign):
    _, pool = make_campaign()
    slab = pool.build_clean_slab(len(pool) - 1)
    heights = slab.positions[:, 2]
    dopant = slab.symbols.search("Pt")[0]
    faulted = slab.copy()
    buried = slab.copy()
    diagonal = max(slab.cell[0] + slab.cell[1], slab.cell[0] - slab.cell[1], key=np.linalg.norm)
    faulted.positions[heights > heights.max() - 0.1] += diagonal / 6
    buried.numbers[[dopant, heights.argmin()]] = buried.numbers[[heights.argmin(), dopant]]
    is_aligned = [
        bool(find_slab_alignments(SlabGeometry.from_surface(slab), SlabGeometry.from_atoms(run)))
        for run in (slab, faulted, buried)
    ]
    assert is_aligned == [True, False, False]


@pytest.fixture
def ferrimagnet(make_campaign, tmp_path):
    """A campaign of O on Pt-doped Cu(100), whose two spin sublattices differ only in their moments."""
    crystal = bulk("Cu", a=3.59, cubic=True)
    crystal.set_initial_magnetic_moments([2, -1, 2, -1])
    write(tmp_path / "ordered.extxyz", crystal)

    def edit_config(text):
        text = text.replace("Cu.cif", "ordered.extxyz").replace("[[1, 1, 1]]", "[[0, 0, 1]]")
        return text.replace('"Ag", ', "").replace("[2, 2]", "[1, 1]")

    return make_campaign(edit=edit_config)


def add_with_moments(campaign, atoms, moments, path):
    attach_zero_forces(atoms, -1.0).calc.results["magmoms"] = moments
    atoms.set_initial_magnetic_moments(None)
    write(path, atoms)
    return campaign.add(path, same_settings=True).iloc[0]


def test_site_on_spin_sublattice_is_matched_only_by_moments(ferrimagnet, tmp_path):
    campaign, pool = ferrimagnet
    row = pool.table["name"].str.contains("top").to_numpy().nonzero()[0][-1]
    atoms = pool.build_atoms(row)
    moments = atoms.get_initial_magnetic_moments()
    unknown = add_with_moments(campaign, atoms.copy(), 0 * moments, tmp_path / "unknown.extxyz")
    assert unknown["taken_as"] != "result"
    assert "spin sublattice" in unknown["reason"]
    atoms.positions[-1, 2] += 0.05
    spin_reversed = add_with_moments(campaign, atoms, -moments, tmp_path / "reversed.extxyz")
    assert spin_reversed["name"] == pool.table["name"][row]
    assert spin_reversed["taken_as"] == "result"


def test_ferromagnetic_slab_is_no_result_of_ferrimagnetic_one(ferrimagnet, tmp_path):
    campaign, pool = ferrimagnet
    slab = pool.build_clean_slab(0)
    row = add_with_moments(campaign, slab, abs(slab.get_initial_magnetic_moments()), tmp_path / "slab.extxyz")
    assert row["taken_as"] == "kept"
    assert "magnetic order" in row["reason"]


def test_doped_spin_sublattice_is_matched_only_by_moments(ferrimagnet, tmp_path):
    campaign, pool = ferrimagnet
    slab = pool.build_clean_slab(len(pool) - 1)
    moments = slab.get_initial_magnetic_moments()
    unknown = add_with_moments(campaign, slab.copy(), 0 * moments, tmp_path / "unknown.extxyz")
    assert "several surfaces" in unknown["reason"]
    slab.positions[-1, 2] += 0.05
    row = add_with_moments(campaign, slab, -moments, tmp_path / "slab.extxyz")
    assert row["name"] == pool.table["surface"].iat[-1]
