"""The two spaces of `force_calls.py`, and CHGNet as their stand-in for DFT.

Both are on Pb, whose long bonds make CHGNet cheapest. This module imports catsieve only inside functions,
so that an earlier release can run campaigns on the files that it has written.
"""

import hashlib
import io
import os
import pickle
import time
import uuid
import warnings
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import ase.io
import networkx
import numpy as np
from ase import Atoms
from ase.build import bulk, fcc100, fcc111
from ase.calculators.calculator import Calculator
from ase.constraints import FixAtoms
from ase.data import covalent_radii
from scipy.spatial.transform import Rotation

HOST = "Pb"
DOPANTS = ["Na", "Mg", "Ca", "Zn", "Ga", "Ag", "Cd", "In", "Sn", "Sb", "Au", "Tl", "Bi"]
LATTICE_CONSTANT_ANGSTROM = 5.03
SPECIES = ["*OCC", "*OCCO", "*OCCC", "*OC(C)C", "*OCCCO", "*OCC=O", "*OC(=O)CC", "*CCO", "*C(C)O", "*C(=O)CO"]
STARTS_PER_GROUP = 16
MIN_NONBONDED_DISTANCE_ANGSTROM = 2.0
CANDIDATE_KEYS = {
    "doped": """
bulk = "{directory}/bulk.cif"
miller = ["111", "100"]
dopants = {dopants}
adsorbates = ["OH"]
layers = 3
fixed_layers = 1
repeat = [3, 3]
""",
    "molecules": """
source = "file"
path = "{directory}/molecules.extxyz"
""",
}
CALLS_VARIABLE = "FORCE_CALLS_MEMO"  # names the directory of memoized force calls


def format_candidates_section(space: str, directory: Path) -> str:
    """Return the config's [candidates] section for `space`, whose files are in `directory`."""
    return "[candidates]" + CANDIDATE_KEYS[space].format(directory=directory, dopants=DOPANTS)


def write_space_files(directory: Path) -> None:
    """Write the structure files that `CANDIDATE_KEYS` names into `directory`, unless they exist."""
    if (directory / "molecules.extxyz").exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    bulk(HOST, a=LATTICE_CONSTANT_ANGSTROM, cubic=True).write(directory / "bulk.cif")
    rng = np.random.default_rng(0)
    frames = []
    for facet, build_slab in {"111": fcc111, "100": fcc100}.items():
        slab = build_slab(HOST, (3, 3, 3), a=LATTICE_CONSTANT_ANGSTROM, vacuum=9, periodic=True)
        slab.positions[:, 2] -= 6
        slab.set_constraint(FixAtoms(mask=slab.get_tags() == 3))
        slab.set_tags(slab.get_tags() < 3)
        for species_index, smiles in enumerate(SPECIES):
            group = f"{HOST}{facet}_species{species_index}"
            for start_index in range(STARTS_PER_GROUP):
                frame = build_random_start(slab, smiles, rng)
                frame.info = {"name": f"{group}_{start_index}", "group": group, "adsorbate": smiles}
                frames.append(frame)
    ase.io.write(directory / "molecules.extxyz", frames)


def build_random_start(slab: Atoms, smiles: str, rng: np.random.Generator) -> Atoms:
    """Return `slab` with a conformer of `smiles`, bonded at a random point and with a random orientation."""
    from catsieve.candidates.placement import MAX_ANCHOR_BOND_RATIO, AdsorbatePlacer
    from catsieve.structures.molecules import build_adsorbate, compute_adjacency_matrix

    adsorbate = build_adsorbate(smiles)
    graph = networkx.Graph(compute_adjacency_matrix(adsorbate.atoms))
    is_nonbonded = networkx.floyd_warshall_numpy(graph) > 2
    bond_length = covalent_radii[[slab.numbers[0], adsorbate.atoms.numbers[adsorbate.anchor]]].sum()
    while True:
        molecule = Atoms(adsorbate.atoms.numbers, adsorbate.atoms.positions)
        for first, second in graph.edges:
            side = list(networkx.descendants(networkx.restricted_view(graph, [first], []), second))
            axis = molecule.get_distance(first, second, vector=True)
            torsion = Rotation.from_rotvec(rng.uniform(0, 2 * np.pi) * axis / np.linalg.norm(axis))
            pivot = molecule.positions[second]
            molecule.positions[side] = torsion.apply(molecule.positions[side] - pivot) + pivot
        if molecule.get_all_distances()[is_nonbonded].min() < MIN_NONBONDED_DISTANCE_ANGSTROM:
            continue
        molecule.positions = Rotation.random(rng=rng).apply(molecule.positions)
        center = rng.uniform(1 / 3, 2 / 3, 2) @ slab.cell[:2] + [0, 0, slab.positions[:, 2].max()]
        site = SimpleNamespace(center=center, normal=np.array([0.0, 0.0, 1.0]))
        placer = AdsorbatePlacer(slab, adsorbate._replace(atoms=molecule), HOST)
        molecule.positions = placer.place([site], slab.numbers)[0]
        molecule.set_tags(2)
        frame = slab + molecule
        distances = frame.get_distances(len(slab) + adsorbate.anchor, range(len(slab)), mic=True)
        if distances.min() < MAX_ANCHOR_BOND_RATIO * bond_length:
            return frame


class MemoizedChgnet(Calculator):
    """CHGNet, loaded once in a process. Results are kept on disk by geometry, for other seeds and methods.

    Attributes:
        call_count: The force calls of all instances, whether memoized or not.
        cpu_seconds: The time that they took.
    """

    implemented_properties = ("energy", "forces")
    call_count = 0
    cpu_seconds = 0.0

    def calculate(self, atoms=None, properties=None, system_changes=None):
        super().calculate(atoms)
        start_time = time.process_time()
        coordinates = np.rint(1e6 * np.vstack([atoms.cell, atoms.positions])).astype(np.int64)
        key = hashlib.blake2b(atoms.numbers.tobytes() + coordinates.tobytes(), digest_size=12).digest()
        memo, memo_path = _load_memo()
        if key not in memo:
            chgnet = _load_chgnet()
            chgnet.calculate(Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True), task="ef")
            memo[key] = float(chgnet.results["energy"]), chgnet.results["forces"].astype(np.float32).tobytes()
            with memo_path.open("ab") as memo_file:
                pickle.dump((key, memo[key]), memo_file)
        MemoizedChgnet.call_count += 1
        MemoizedChgnet.cpu_seconds += time.process_time() - start_time
        energy, forces = memo[key]
        self.results = {
            "energy": energy,
            "forces": np.frombuffer(forces, np.float32).reshape(-1, 3).astype(float),
        }


class UselessPotential(Calculator):
    """TensorNet, with Pb read as Ca and each dopant as another: smooth and stable, but wrong."""

    implemented_properties = ("energy", "forces")

    def __init__(self) -> None:
        from catsieve.potentials.config import PotentialConfig
        from catsieve.potentials.sources import resolve_potential

        super().__init__()
        self._potential = resolve_potential(PotentialConfig(model="tensornet"), Path(), is_dft=True).load()
        shuffled_dopants = np.random.default_rng(0).permutation(DOPANTS)
        self._replacements = dict(zip(DOPANTS, shuffled_dopants, strict=True)) | {HOST: "Ca"}

    def calculate(self, atoms=None, properties=None, system_changes=None):
        super().calculate(atoms)
        replaced = atoms.copy()
        replaced.symbols = [self._replacements.get(symbol, symbol) for symbol in atoms.symbols]
        evaluation = self._potential.evaluate([replaced])
        self.results = {"energy": evaluation.energies[0], "forces": evaluation.forces[0]}


@cache
def _load_chgnet():
    from chgnet.model import CHGNetCalculator

    warnings.filterwarnings("ignore", "Converting a tensor")
    with redirect_stdout(io.StringIO()):
        chgnet = CHGNetCalculator(use_device="cpu")
    chgnet.model.requires_grad_(False)
    return chgnet


@cache
def _load_memo() -> tuple[dict, Path]:
    """Return the memoized calls, and this process's own file for new ones. Directories merge by copying."""
    directory = Path(os.environ[CALLS_VARIABLE])
    directory.mkdir(parents=True, exist_ok=True)
    memo = {}
    for path in directory.glob("*.pickle"):
        with (
            path.open("rb") as memo_file,
            suppress(EOFError, pickle.UnpicklingError),
        ):  # a truncated last entry
            while True:
                memo.update([pickle.load(memo_file)])
    return memo, directory / f"{uuid.uuid4().hex}.pickle"
